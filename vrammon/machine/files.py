"""The one door to the machine. A snapshot stands in for it by answering the same questions."""

import os
import re
import time
from collections.abc import Callable, Sequence

from vrammon.machine.runs import Child, Run

MAX_FILE_BYTES = 2**20
COUNTER = re.compile(r"[0-9]{1,19}")


class Files:
    """Paths are relative to the root. `read`, `names` and `link` raise OSError; the rest never do."""

    is_live = True  # False for a snapshot, which no daemon watches and no server runs on

    def __init__(self, root: str | os.PathLike[str] = "/") -> None:
        self.root = os.path.realpath(root)
        self._prefix = self.root.rstrip("/") + "/"
        self._looked_up: dict[str, str | None] = {}

    def read(self, path: str) -> str:
        # Opened anew each time: after an unplug, a kept descriptor gives ENODEV for good (fs/kernfs/file.c).
        descriptor = os.open(self._prefix + path, os.O_RDONLY)
        try:
            data = b""
            while len(data) < MAX_FILE_BYTES and (chunk := os.read(descriptor, 16384)):
                data += chunk
        finally:
            os.close(descriptor)
        return data.decode(errors="replace")

    def names(self, path: str) -> list[str]:
        return os.listdir(self._prefix + path)

    def link(self, path: str) -> str:
        return os.readlink(self._prefix + path)

    def exists(self, path: str) -> bool:
        return os.path.exists(self._prefix + path)

    def permitted(self, path: str) -> bool:
        return os.access(self._prefix + path, os.R_OK | os.W_OK)

    def run(self, argv: Sequence[str]) -> Run:
        return Child(argv)

    def look_up(self, question: str, answer: Callable[[], str | None]) -> str | None:
        """A name from one of the system's long lists, of which a snapshot keeps only this."""
        if question not in self._looked_up:
            self._looked_up[question] = answer()
        return self._looked_up[question]

    def text(self, path: str) -> str | None:
        try:
            return self.read(path).strip()
        except OSError:
            return None

    def number(self, path: str) -> int | None:
        return whole_number(self.text(path))

    def listing(self, path: str) -> list[str]:
        try:
            return self.names(path)
        except OSError:
            return []

    def link_name(self, path: str) -> str | None:
        try:
            return self.link(path).rpartition("/")[2]
        except OSError:
            return None


THIS_MACHINE = Files()  # where vrammon and its callers run, whatever root is watched


def boot_id(files: Files) -> str | None:
    path = "proc/sys/kernel/random/boot_id"
    return files.text(path) or THIS_MACHINE.text(path)


def uptime() -> float:
    """Unlike the monotonic clock, it counts time spent suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def whole_number(text: str | None) -> int | None:
    return int(text) if text and COUNTER.fullmatch(text) else None
