"""The one door to the machine. A snapshot stands in for it by answering the same six questions."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_FILE_BYTES = 2**20
NVIDIA_SMI_TIMEOUT_S = 10.0  # one run can take 6 s on a server with many cards
COUNTER = re.compile(r"[0-9]{1,19}")


class Printed(NamedTuple):
    status: int | None  # None: it did not start or did not finish, and `problem` says which
    output: str
    problem: str | None = None


class Files:
    """Paths are relative to the root. `read`, `names` and `link` raise OSError; the rest never do."""

    is_live = True  # False for a snapshot, which no daemon watches and no server runs on

    def __init__(self, root: str | os.PathLike[str] = "/") -> None:
        self.root = os.path.realpath(root)
        self._prefix = self.root.rstrip("/") + "/"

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

    def nvidia_smi(self, arguments: Sequence[str]) -> Printed:
        from vrammon.machine.nvidia_once import run_nvidia_smi

        return run_nvidia_smi(arguments, NVIDIA_SMI_TIMEOUT_S)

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


def whole_number(text: str | None) -> int | None:
    return int(text) if text and COUNTER.fullmatch(text) else None
