"""The cards' memory, as a folder that all processes share. plugin/pool.c is the servers' side of it.

`sizes` has each card's bytes, and whoever allocates locks that file. `clients/PID` has the bytes that a process holds
on each card. A client's file counts only while it is locked, so the kernel frees the memory of a killed process.
"""

import fcntl
import os
import struct
import subprocess
from contextlib import contextmanager, suppress

from vrammon.values.text import MIB

MOST_CARDS = 4
RECORD = struct.Struct(f"{MOST_CARDS}Q")


def pack(sizes):
    return RECORD.pack(*sizes, *[0] * (MOST_CARDS - len(sizes)))


class Pool:
    def __init__(self, folder):
        self.folder = folder
        self.sizes = [size for size in RECORD.unpack((folder / "sizes").read_bytes()) if size]

    @classmethod
    def create(cls, folder, sizes):
        (folder / "clients").mkdir(parents=True)
        (folder / "sizes").write_bytes(pack(sizes))
        return cls(folder)

    def holders(self):
        """Returns the bytes that each process holds on each card, by its pid."""
        holders = {}
        for path in (self.folder / "clients").iterdir():
            # A new client's file is empty for a moment.
            with suppress(struct.error), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    holders[int(path.name)] = RECORD.unpack(file.read())[: len(self.sizes)]
        return holders

    def used(self):
        """Returns the bytes in use on each card."""
        held = self.holders().values()
        return [sum(sizes[card] for sizes in held) for card in range(len(self.sizes))]

    @contextmanager
    def locked(self):
        with (self.folder / "sizes").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


class Client:
    """The memory that one process holds in a pool."""

    def __init__(self, pool, pid):
        self._pool = pool
        self._pid = pid
        self._file = (pool.folder / f"clients/{pid}").open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def hold(self, *mib):
        """Holds this much on each card from now on. Raises MemoryError, and changes nothing, if that does not fit."""
        wanted = [each * MIB for each in mib]
        with self._pool.locked():
            others = [sizes for pid, sizes in self._pool.holders().items() if pid != self._pid]
            for card, size in enumerate(wanted):
                if size + sum(sizes[card] for sizes in others) > self._pool.sizes[card]:
                    raise MemoryError(f"card {card} has no room for {size // MIB} MiB")
            os.pwrite(self._file.fileno(), pack(wanted), 0)

    def close(self):
        self._file.close()


class Game:
    """A process that holds memory, and that no server lists."""

    def __init__(self, pool, on_change):
        self._on_change = on_change
        # It waits for its input, so it cannot outlive the tests.
        self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        self._client = Client(pool, self.process.pid)

    def hold(self, *mib):
        self._client.hold(*mib)
        self._on_change()

    def stop(self):
        self._client.close()
        self.process.stdin.close()
        self.process.wait()
        self._on_change()
