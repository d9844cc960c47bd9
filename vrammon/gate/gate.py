"""The HTTP server at one address of a gate."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from aiohttp import web

from vrammon.gate import forwarding, hosts
from vrammon.gate.bodies import CHUNK_BYTES
from vrammon.gate.connections import Connection, OpenConnections
from vrammon.gate.handler import RequestHandler, Shared, Upstream
from vrammon.plumbing.log import Fault, log
from vrammon.plumbing.ports import Port

MAX_REQUESTS = 1024  # In progress at one gate. Each takes memory, and a connection to the server.
LINGER_S = 2.0  # A refused upload is read for this long, so that its sender gets to see the refusal.

QUIET = logging.Logger("vrammon.gate", logging.CRITICAL)  # aiohttp's errors quote the request.


class Gate(web.Server):
    """The HTTP server at one address, in front of one inference server."""

    def __init__(self, shared: Shared, upstream: Upstream, on_port_change: Callable[[], None]) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self._shared = shared
        self._on_port_change = on_port_change
        self._has_warned_of_host = False
        self.upstream = upstream
        self.running: dict[asyncio.Task[Any], RequestHandler] = {}
        self.on_request_end: Callable[[], None] = lambda: None
        self.open_connections = OpenConnections()
        fault = Fault(
            "cannot open a gate; still watching, and trying again", "the gate's port is free now", server=self.name
        )
        self.port = Port(self, fault, self._announce)

    def __call__(self) -> Connection:
        """Makes the protocol for a new connection."""
        return Connection(
            self,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            logger=QUIET,
            lingering_time=LINGER_S,
            max_line_size=forwarding.MAX_HEADER_BYTES,
            max_field_size=forwarding.MAX_HEADER_BYTES,
            read_bufsize=CHUNK_BYTES // 4,
        )

    @property
    def name(self) -> str:
        return self.upstream.adapter.traits.name

    @property
    def unanswered(self) -> int:
        """The number of requests that are being answered, or that wait for their turn."""
        return sum(handler.is_answering for handler in self.running.values())

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        transport.max_size = CHUNK_BYTES  # type: ignore[attr-defined]
        self.open_connections.add(handler, transport)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        self.open_connections.remove(handler)
        super().connection_lost(handler, exc)

    def _announce(self) -> None:
        if self.port.url:
            log.info("gate is open", server=self.name, gate=self.port.url)
        self._on_port_change()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        connection = request.protocol
        assert task and isinstance(connection, Connection)
        handler = RequestHandler(self._shared, self.upstream, request)
        self.running[task] = handler
        self.open_connections.mark_busy(connection)
        try:
            if len(self.running) > MAX_REQUESTS:
                return handler.turn_away(f"{MAX_REQUESTS} requests are in progress at this gate already")
            response = await handler.handle(on_loopback=self.port.on_loopback)
            self._warn_of_refused_host(request, response)
            return response
        except Exception as error:  # Its text may quote the request.
            log.error("internal error at a gate", server=self.name, error=type(error).__name__)
            raise
        finally:
            del self.running[task]
            self.open_connections.mark_idle(connection)
            self.on_request_end()

    def _warn_of_refused_host(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        """Explains the first empty 403. The name comes from a request, so it is not logged."""
        settings = self.upstream.adapter.settings
        if not self._has_warned_of_host and hosts.is_refused_for_its_host(settings, request, response):
            self._has_warned_of_host = True
            log.warning(
                "the server refused a client that calls it by a host name; add that name to its `hosts`",
                server=self.name,
                client=request.remote,
            )
