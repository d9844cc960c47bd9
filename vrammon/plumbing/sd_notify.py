"""Sends messages to the service manager (sd_notify(3))."""

import os
import re
import socket
from collections.abc import Sequence

SEND_DESCRIPTORS_S = 1.0  # systemd's queue is short, and descriptors, unlike a status, are not sent again.


def notify(message: str, descriptors: Sequence[int] = ()) -> bool:
    """Returns whether there is a service manager, and it has got the message."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(SEND_DESCRIPTORS_S if message.startswith("FDSTORE") else 0)
        try:
            sender.connect(re.sub("^@", "\0", address))
            if descriptors:
                socket.send_fds(sender, [message.encode()], descriptors)
            else:
                sender.send(message.encode(errors="replace"))
        except OSError:
            return False
    return True
