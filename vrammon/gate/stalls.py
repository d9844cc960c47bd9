"""Ends an answer that its client has stopped reading, because that answer keeps its model busy."""

import asyncio
import fcntl
import struct
import termios
import time
from collections.abc import Callable

from aiohttp import web

from vrammon.plumbing.log import log

STALL_S = 60.0  # A quarter of the default `max_wait`, so whoever waits for the model is still served.
CHECK_S = 2.0  # Most requests end before their first check.


class StallWatch:
    """While it is entered, drops a client that has read nothing for `STALL_S`, if anyone waits for a GPU."""

    def __init__(self, request: web.BaseRequest, server_name: str, is_anyone_waiting: Callable[[], bool]) -> None:
        self._request = request
        self._server_name = server_name
        self._is_anyone_waiting = is_anyone_waiting
        self._progress: tuple[int, int] | None = None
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

    def _blocked_progress(self, transport: asyncio.Transport) -> tuple[int, int] | None:
        """Returns the bytes written and the bytes not yet delivered, or None if the socket takes all that it gets."""
        buffered = transport.get_write_buffer_size()
        if not buffered:
            return None
        # The kernel accepts more only when a third of its megabytes are free, so a slow reader shows only in its queue.
        reply = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, struct.pack("i", 0))
        (in_kernel,) = struct.unpack("i", reply)
        return self._request.writer.output_size, buffered + in_kernel
