import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import click

from vrammon.cli.common import WRONG_CALL, Here, fail, works_here
from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import AskOverview, Done
from vrammon.launch import asking
from vrammon.machine.reader import Reader

WITH_DAEMON_S, ALONE_S = 1.0, 2.0
KEPT_READINGS = 120


@click.command("top")
@works_here()
def command(here: Here) -> None:
    """Show the status live. Press q to quit."""
    from rich.console import Console

    from vrammon.cli.top_view import frame

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        fail(WRONG_CALL, "top needs a terminal; `vrammon status` prints the same once.")
    console, source = Console(highlight=False), _Source(here)
    with suppress(KeyboardInterrupt), source.held, _keys() as (keys, resizes), console.screen() as screen:
        threading.Thread(target=_interrupt_at_q, args=(keys, source.in_engine), daemon=True).start()
        due = 0.0
        while True:
            if time.monotonic() >= due:
                overview, notice = source.read()
                due = time.monotonic() + (ALONE_S if notice else WITH_DAEMON_S)
            width, height = console.size = os.get_terminal_size(keys)
            screen.update(frame(overview, notice, width or 80, height or 24, console.options.ascii_only))
            if select.select([resizes], [], [], max(0, due - time.monotonic()))[0]:
                os.read(resizes, 100)


def _interrupt_at_q(keys: int, not_during: threading.Lock) -> None:
    """By a signal, because a daemon or a driver may keep a reading waiting."""
    with suppress(OSError):  # the terminal has gone
        while (typed := os.read(keys, 100)) and b"q" not in typed.lower():
            pass
    with not_during:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class _Source:
    """The daemon while it answers, and otherwise the machine itself."""

    def __init__(self, here: Here) -> None:
        self._here, self.held = here, ExitStack()
        self.in_engine = threading.Lock()  # an event loop that is interrupted may leave a traceback
        self._reader: Reader | None = None
        self._readings: deque[tuple[float, dict[str, float | None]]] = deque(maxlen=KEPT_READINGS)

    def read(self) -> tuple[Done, str]:
        files, settings = self._here.files, self._here.settings
        try:
            if done := ask_daemon(settings, AskOverview(files.root)):
                self.held.close()
                self._reader = None
                return done, ""
            notice = "No daemon is watching, so nothing is evicted."
        except DaemonError as error:
            notice = f"Without the daemon: {error}."
        self._reader = self._reader or self.held.enter_context(Reader(files, settings, lambda: None))
        self._reader.wait_until_ready()
        with self.in_engine:
            status, now = asking.status_from(self._reader, settings), time.monotonic()
        self._readings.append((now, {gpu.id: gpu.pressure for gpu in status.gpus}))
        trends = {gpu.id: [(now - at, each.get(gpu.id)) for at, each in self._readings] for gpu in status.gpus}
        return Done(status=status, trends=trends), notice


@contextmanager
def _keys() -> Iterator[tuple[int, int]]:
    """The descriptors of single keys, and of resizes."""
    keys, (resizes, resized) = sys.stdin.fileno(), os.pipe()
    before = termios.tcgetattr(keys)
    signal.signal(signal.SIGWINCH, lambda *_: os.write(resized, b"."))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tty.setcbreak(keys, termios.TCSANOW)
    try:
        yield keys, resizes
    finally:
        with suppress(termios.error):
            termios.tcsetattr(keys, termios.TCSAFLUSH, before)
