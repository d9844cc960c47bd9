"""Mounts a FUSE view of a folder whose files can fail or hang, and then becomes the given command.

faulty_files.py SOURCE MOUNTPOINT FAULT_FILE COMMAND...

FAULT_FILE holds "ENDING FAULT", where FAULT is an errno's name or `hang`. Run it in a private mount namespace.
"""

import errno
import os
import sys
import threading
import time
from pathlib import Path

import fuse


class Faulty(fuse.Operations):
    use_ns = True

    def __init__(self, source, fault_file):
        self.source, self.fault_file = source, Path(fault_file)

    def getattr(self, path, fh=None):
        stat = os.lstat(self.source + path)
        return {"st_mode": stat.st_mode, "st_nlink": 1, "st_size": stat.st_size}

    def readdir(self, path, fh):
        return os.listdir(self.source + path)

    def readlink(self, path):
        return os.readlink(self.source + path)

    def read(self, path, size, offset, fh):
        while (fault := self._fault_of(path)) == "hang":
            time.sleep(0.05)
        if fault:
            raise fuse.FuseOSError(getattr(errno, fault))
        return Path(self.source + path).read_bytes()[offset : offset + size]

    def _fault_of(self, path):
        ending, _, fault = self.fault_file.read_text().partition(" ")
        return fault if ending and path.endswith(ending) else None


def exit_with(parent):
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    source, mountpoint, fault_file, *command = sys.argv[1:]
    parent = os.getpid()
    if os.fork() == 0:
        threading.Thread(target=exit_with, args=(parent,), daemon=True).start()
        fuse.FUSE(
            Faulty(source, fault_file), mountpoint, foreground=True, direct_io=True, attr_timeout=0, entry_timeout=0
        )
        os._exit(0)
    while not os.path.ismount(mountpoint):
        time.sleep(0.02)
    os.execv(command[0], command)
