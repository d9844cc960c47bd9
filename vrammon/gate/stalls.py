"""Ends an answer that its client has stopped reading, because that answer keeps its model busy."""

import asyncio
import fcntl
import re
import struct
import termios
import time
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from vrammon.machine.files import THIS_MACHINE
from vrammon.plumbing.log import log

STALL_S = 60.0  # A quarter of the default `max_wait`, so whoever waits for the model is still served.
CHECK_S = 5.0  # A check of a blocked client reads the kernel's table of sockets, which takes milliseconds.


class Progress(NamedTuple):
    """Where the bytes of an answer are. Any change shows that it is moving."""

    written: int
    undelivered: int
    unread: int | None  # In the client's own socket, if that is on this machine.


class StallWatch:
    """While it is entered, drops a client that has read nothing for `STALL_S`, if anyone waits for a GPU."""

    def __init__(self, request: web.BaseRequest, server_name: str, is_anyone_waiting: Callable[[], bool]) -> None:
        self._request = request
        self._server_name = server_name
        self._is_anyone_waiting = is_anyone_waiting
        self._progress: Progress | None = None
        self._moved_at = time.monotonic()

    def __enter__(self) -> None:
        self._schedule_check()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _schedule_check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_S, self._check)

    def _check(self) -> None:
        transport = self._request.transport
        if transport is None:
            return
        progress = self._blocked_progress(transport)
        if progress is None or progress != self._progress:
            self._progress = progress
            self._moved_at = time.monotonic()
        elif time.monotonic() - self._moved_at >= STALL_S and self._is_anyone_waiting():
            log.warning("ended an answer that its client had stopped reading", server=self._server_name)
            transport.abort()  # This cancels the request's handler, which hangs up on the server.
            return
        self._schedule_check()

    def _blocked_progress(self, transport: asyncio.Transport) -> Progress | None:
        """Returns how far the answer has come, or None if the socket takes all that it gets."""
        buffered = transport.get_write_buffer_size()
        if not buffered:
            return None
        # The kernel accepts more only when a third of its megabytes are free, so a slow reader shows only in its queue.
        reply = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, struct.pack("i", 0))
        (in_kernel,) = struct.unpack("i", reply)
        return Progress(self._request.writer.output_size, buffered + in_kernel, _unread_by_local_client(transport))


def _unread_by_local_client(transport: asyncio.Transport) -> int | None:
    """Returns the bytes in the receive queue of the client's socket, or None if that socket is elsewhere."""
    # On loopback, TCP tells the sender of a read only after 64 KiB or more, which takes a slow client minutes.
    client_port = transport.get_extra_info("peername")[1]
    gate_port = transport.get_extra_info("sockname")[1]
    # A row has the local address, the remote address, the state, and tx_queue:rx_queue (proc_net_tcp.rst).
    row = re.compile(rf":{client_port:04X} \w+:{gate_port:04X} \w+ \w+:(\w+)")
    for table in ("proc/self/net/tcp", "proc/self/net/tcp6"):
        if found := row.search(THIS_MACHINE.text(table) or ""):
            return int(found[1], 16)
    return None
