"""systemd's store of descriptors, in which sockets outlive a restart or a crash (systemd.service(5))."""

import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Self

from vrammon.plumbing.sd_notify import notify

FIRST_DESCRIPTOR = 3  # sd_listen_fds(3) passes them from here on.
PER_MESSAGE = 250  # The kernel passes at most 253 descriptors in one message.
PREFIX = "vrammon-"  # Descriptors with other names come from a socket unit, and are not this store's.


class DescriptorStore:
    """Keeps sockets by name. Without systemd it keeps nothing. A name is short ASCII text with no colon."""

    def __init__(self) -> None:
        self._inherited: dict[str, list[socket.socket]] = {}
        self.is_in_use = False  # Whether systemd has been given any socket.

    @classmethod
    def inherit(cls) -> Self:
        """Returns the store with what the last process left in it. Call this once."""
        store = cls()
        if os.environ.get("LISTEN_PID") != str(os.getpid()):
            return store
        names = os.environ.get("LISTEN_FDNAMES", "").split(":")
        for descriptor, name in enumerate(names, FIRST_DESCRIPTOR):
            if name.startswith(PREFIX):
                os.set_inheritable(descriptor, False)
                store._inherited.setdefault(name.removeprefix(PREFIX), []).append(socket.socket(fileno=descriptor))
        return store

    def take(self, name: str) -> list[socket.socket]:
        """Returns the inherited sockets of that name. They also stay in the store until `remove`."""
        return self._inherited.pop(name, [])

    def put(self, name: str, descriptors: Sequence[int]) -> None:
        """Stores copies of the descriptors. systemd ignores one that it has already."""
        for start in range(0, len(descriptors), PER_MESSAGE):
            if notify(f"FDSTORE=1\nFDNAME={PREFIX}{name}", descriptors[start : start + PER_MESSAGE]):
                self.is_in_use = True

    def remove(self, name: str) -> None:
        notify(f"FDSTOREREMOVE=1\nFDNAME={PREFIX}{name}")

    def drop_inherited(self, *, keep: Collection[str] = ()) -> None:
        """Closes the inherited sockets that the configuration no longer names."""
        for name in self._inherited.keys() - set(keep):
            self.remove(name)
            for stale in self.take(name):
                shut_down(stale.fileno())
                stale.close()


def shut_down(descriptor: int) -> None:
    """Ends a socket for all who hold it. systemd closes its copy only later, and a new bind would fail until then."""
    with socket.socket(fileno=os.dup(descriptor)) as copy, suppress(OSError):
        copy.shutdown(socket.SHUT_RDWR)
