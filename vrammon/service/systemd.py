"""What systemd gives the daemon: a watchdog to feed, and capabilities to keep from its children."""

import os
import re
from pathlib import Path

CAPABILITY_VERSION_3 = 0x20080522


def watchdog_period_s() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 3e6 if is_ours and microseconds.isdecimal() and int(microseconds) else None


def keep_capabilities_from_children() -> None:
    """Emptying the inheritable set also empties the ambient one. It acts on one thread, so call it before any other."""
    if re.search(r"^CapInh:\s*0+$", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE):
        return
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if libc.capget(header, sets) == 0:
        sets[2] = sets[5] = 0  # effective, permitted and inheritable, in two halves
        if libc.capset(header, sets) == 0:
            return
    raise OSError(ctypes.get_errno(), "cannot keep capabilities from hooks")
