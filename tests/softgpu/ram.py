"""Limits the real RAM of all of a machine's runners together. The kernel limits each one: see `serving`."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path


def private_ram(pid):
    """Returns the bytes that the kernel cannot reclaim from a process, or 0 if it has ended."""
    try:
        match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(match[1]) * 1024 if match else 0


def kill_above(limit, pids):
    """Kills the largest of these processes if together they take more than the limit, and returns its pid."""
    sizes = {pid: private_ram(pid) for pid in pids}
    if sum(sizes.values()) <= limit:
        return None
    largest = max(sizes, key=sizes.get)
    with suppress(ProcessLookupError):
        os.kill(largest, signal.SIGKILL)
    return largest
