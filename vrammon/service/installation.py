"""Notices that an upgrade has replaced the daemon's files while it runs.

The daemon imports at its start all that its configuration needs. Only a reload could make it import more, and a
module of another version would not fit those that it has.
"""

import os

from vrammon.values import version

REPLACED = "vrammon has been upgraded or removed since this daemon started; restart the daemon"


class Installation:
    """The files from which this process was started."""

    def __init__(self) -> None:
        self._at_start = _identity()

    @property
    def is_replaced(self) -> bool:
        return _identity() != self._at_start


def _identity() -> tuple[int, int] | None:
    """Every installer writes this file anew, even for the same version."""
    try:
        found = os.stat(version.__file__)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
