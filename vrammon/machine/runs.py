"""A program whose lines are read as they come. Everything here blocks."""

import os
import select
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Self

MAX_LINE_BYTES = 4096
MAX_LINES_PER_S = 5000  # far above any real answer; a flood counts as garbage


class Run(ABC):
    REAP_S = 1.0  # a process stuck in the driver outlives SIGKILL

    began = is_over = True
    status: int | None = None  # once its lines have ended, if it has too
    problem: str | None = None  # it did not start, or printed garbage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @abstractmethod
    def lines(self, patience_s: Callable[[], float]) -> Iterator[str]:
        """They end early if none comes for that long."""

    def kill(self) -> None:  # noqa: B027
        """From any thread."""


class Child(Run):
    def __init__(self, argv: Sequence[str]) -> None:
        from subprocess import DEVNULL, PIPE, STDOUT, Popen

        from vrammon.plumbing.environment import child_options

        self._name = argv[0]
        try:
            self._process = Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, **child_options())
            self.is_over = False
        except OSError as error:
            self.began, self.problem = False, f"cannot start {self._name}: {error.strerror}"

    def __exit__(self, *_: object) -> None:
        if self.began and self._process.stdout:
            self.kill()
            self._process.stdout.close()
            self._wait(self.REAP_S)
            self.is_over = True

    def lines(self, patience_s: Callable[[], float]) -> Iterator[str]:
        if not self.began or not (output := self._process.stdout):
            return
        rest, second, count, pipe = b"", 0, 0, select.poll()  # select() fails from descriptor 1024 on
        pipe.register(output, select.POLLIN)
        while patience_s() > 0 and pipe.poll(1000 * max(0, patience_s())):
            chunk = os.read(output.fileno(), 65536)
            *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
            now = int(time.monotonic())
            second, count = now, len(lines) + count * (now == second)
            if len(rest) > MAX_LINE_BYTES or count > MAX_LINES_PER_S:
                self.problem = f"{self._name} gave no answer, and printed something other than its rows"
                return
            yield from (line.decode(errors="replace") for line in lines if line)
            if not chunk:
                self.status = self._wait(patience_s())
                return

    def kill(self) -> None:
        if self.began and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _wait(self, seconds: float) -> int | None:
        from subprocess import TimeoutExpired

        with suppress(TimeoutExpired):
            return self._process.wait(max(0, seconds))
        return None
