"""Finds a server's process on this machine, for the settings that its API does not show.

Only root and the process's own user may read its environment and its folder. An environment may hold keys, so only
the variables that are asked for are kept.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class ServerProcess(NamedTuple):
    pid: int
    argv: list[str]
    environment: dict[str, str]

    def locate(self, path: str) -> str:
        """Returns a path to the file that this process means, whatever its working folder and its mounts are."""
        return f"/proc/{self.pid}/root{path}" if os.path.isabs(path) else f"/proc/{self.pid}/cwd/{path}"


def find(program: str, variables: re.Pattern[str], is_it: Callable[[ServerProcess], bool]) -> ServerProcess | None:
    """Returns the one readable process that passes the test, or None if there is not exactly one. This blocks."""
    found = list(filter(is_it, _running(program, variables)))
    return found[0] if len(found) == 1 else None


def _running(program: str, variables: re.Pattern[str]) -> Iterator[ServerProcess]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.fsdecode((folder / "comm").read_bytes()).strip() == program:
                pairs = (word.partition("=") for word in _words(folder / "environ"))
                environment = {name: value for name, _, value in pairs if variables.fullmatch(name)}
                yield ServerProcess(int(folder.name), _words(folder / "cmdline"), environment)


def _words(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).split("\0")
