"""What systemd is told (sd_notify(3)), and what is kept from children."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

CAPABILITY_VERSION_3 = 0x20080522


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender, suppress(OSError):
            sender.sendto(message.encode(errors="replace"), re.sub("^@", "\0", address))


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
