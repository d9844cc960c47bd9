"""The connections of one gate: how many it keeps, and what happens when a request's framing breaks."""

import asyncio
import time

from aiohttp import StreamReader, web
from aiohttp.http import RawRequestMessage

MAX_CONNECTIONS = 1024  # Beyond these, a new connection pushes out the one that has been idle for longest.
NEW_CONNECTION_S = 10.0  # A connection that has been idle for less may have sent a request that is not yet read.
MAX_BURST_CONNECTIONS = 4096  # Beyond these even a new one is pushed out, since each takes memory and a descriptor.


class Connection(web.RequestHandler):
    """aiohttp's protocol for one connection, which here also fails a body whose chunks are malformed."""

    _latest_body: StreamReader | None = None

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # aiohttp's C parser queues its error as the next request, and leaves the body's reader waiting for ever.
        for message, body in self._messages:
            if isinstance(message, RawRequestMessage):
                self._latest_body = body
            elif self._latest_body is not None and not self._latest_body.is_eof():
                self._fail(self._latest_body)

    def _fail(self, body: StreamReader) -> None:
        body.set_exception(web.RequestPayloadError())
        request = self._current_request
        if request is not None and request.content is body and request.writer.output_size:
            self.force_close()  # The reply has begun, so it is too late for a 400.


class OpenConnections:
    """Keeps the number of a gate's connections bounded, without closing one that has a request."""

    def __init__(self) -> None:
        self._transports: dict[object, asyncio.Transport] = {}
        self._idle_since: dict[object, float] = {}  # On the monotonic clock, and the earliest first.

    def __len__(self) -> int:
        return len(self._transports)

    def add(self, connection: object, transport: asyncio.Transport) -> None:
        self._transports[connection] = transport
        self.mark_idle(connection)
        while len(self) > MAX_CONNECTIONS and self._idle_since:
            longest_idle, since = next(iter(self._idle_since.items()))
            if time.monotonic() - since < NEW_CONNECTION_S and len(self) <= MAX_BURST_CONNECTIONS:
                break
            self._transports[longest_idle].abort()
            self.remove(longest_idle)

    def remove(self, connection: object) -> None:
        self._transports.pop(connection, None)
        self._idle_since.pop(connection, None)

    def mark_busy(self, connection: object) -> None:
        self._idle_since.pop(connection, None)

    def mark_idle(self, connection: object) -> None:
        if connection in self._transports:
            self._idle_since[connection] = time.monotonic()

    def close_all(self) -> None:
        for transport in list(self._transports.values()):
            transport.close()
