"""The connections of one gate: how many it keeps, which are between requests, and broken framing."""

import asyncio
import time

from aiohttp import StreamReader, web
from aiohttp.http import RawRequestMessage

MAX_CONNECTIONS = 1024  # Beyond these, a new connection pushes out the one that has been idle for longest.
NEW_CONNECTION_S = 10.0  # A connection that has been idle for less may have sent a request that is not yet read.
MAX_BURST_CONNECTIONS = 4096  # Beyond these even a new one is pushed out, since each takes memory and a descriptor.
ARRIVING_S = 2.0  # A stop waits for the rest of a request's headers while the last part came within this time.


class Connection(web.RequestHandler):
    """aiohttp's protocol for one connection, which here also fails a body whose chunks are malformed."""

    _latest_body: StreamReader | None = None
    _has_partial_head = False  # The parser holds the start of a request, which no other process could continue.
    _received_at = 0.0  # On the monotonic clock.

    @property
    def is_between_requests(self) -> bool:
        """Whether everything that has been read belongs to requests that were handled, or are being handled."""
        # aiohttp keeps in `_message_tail` whatever it has read behind a request for an upgrade.
        return not (self._has_partial_head or self._messages or self._is_in_a_body or self._message_tail)

    @property
    def is_at_rest(self) -> bool:
        """Whether it only waits for its next request, so that another process could take the socket over."""
        awaits_request = self._waiter is not None and not self._waiter.done()
        return awaits_request and self.is_between_requests

    @property
    def is_receiving(self) -> bool:
        """Whether a request is on its way to a handler."""
        return not self.is_at_rest and time.monotonic() - self._received_at < ARRIVING_S

    @property
    def _is_in_a_body(self) -> bool:
        return self._latest_body is not None and not self._latest_body.is_eof()

    def data_received(self, data: bytes) -> None:
        was_in_a_body = self._is_in_a_body
        requests_before = self._request_count
        super().data_received(data)
        if data:  # aiohttp also calls this with nothing, to go on parsing.
            self._received_at = time.monotonic()
            self._has_partial_head = not was_in_a_body and self._request_count == requests_before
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
        self._transports: dict[Connection, asyncio.Transport] = {}
        self._idle_since: dict[Connection, float] = {}  # On the monotonic clock, and the earliest first.
        self._is_holding = False

    def __len__(self) -> int:
        return len(self._transports)

    def add(self, connection: Connection, transport: asyncio.Transport) -> None:
        self._transports[connection] = transport
        self.mark_idle(connection)
        while len(self) > MAX_CONNECTIONS and self._idle_since:
            longest_idle, since = next(iter(self._idle_since.items()))
            if time.monotonic() - since < NEW_CONNECTION_S and len(self) <= MAX_BURST_CONNECTIONS:
                break
            self._transports[longest_idle].abort()
            self.remove(longest_idle)

    def remove(self, connection: Connection) -> None:
        self._transports.pop(connection, None)
        self._idle_since.pop(connection, None)

    def mark_busy(self, connection: Connection) -> None:
        self._idle_since.pop(connection, None)

    def mark_idle(self, connection: Connection) -> None:
        if connection in self._transports:
            self._idle_since[connection] = time.monotonic()
            if self._is_holding:
                self._hold(connection)

    @property
    def still_sending(self) -> int:
        """The number of answers whose handlers have ended, but whose last bytes a slow client has not yet taken."""
        return sum(self._transports[connection].get_write_buffer_size() > 0 for connection in self._idle_since)

    @property
    def are_settled(self) -> bool:
        """Whether no connection without a handler is sending an answer's end, or receiving a request."""
        return not self.still_sending and not any(connection.is_receiving for connection in self._idle_since)

    def hold(self) -> None:
        """Reads no further request from now on. One that a client sends stays in the kernel, for the next process."""
        self._is_holding = True
        for connection in self._idle_since:
            self._hold(connection)

    def at_rest(self) -> list[int]:
        """Returns the descriptors of the connections that another process could take over, the latest used first."""
        transports = (self._transports[each] for each in reversed(self._idle_since) if each.is_at_rest)
        usable = (each for each in transports if not each.is_closing() and not each.get_write_buffer_size())
        return [transport.get_extra_info("socket").fileno() for transport in usable]

    def close_all(self) -> None:
        for transport in list(self._transports.values()):
            transport.close()

    def _hold(self, connection: Connection) -> None:
        if connection.is_between_requests:
            self._transports[connection].pause_reading()
