"""The port of the metrics and the page, which no client can hog."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from vrammon.plumbing.log import Fault, log
from vrammon.plumbing.ports import Port
from vrammon.values.addresses import Address

MAX_CONNECTIONS = 64  # one more pushes out the one that has been quiet for longest
FIRST_REQUEST_S, NEXT_REQUEST_S = 10.0, 75.0
MAX_LINE_BYTES, MAX_HEADERS = 8190, 64

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

QUIET = logging.Logger("vrammon.http", logging.CRITICAL)  # a stranger's bad request is not worth a line


class _BoundedServer(web.Server):
    def __init__(self, handler: Handler) -> None:
        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            response = await handler(request)
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
            if request.transport:
                self._allow(request.protocol, request.transport, NEXT_REQUEST_S)
            await asyncio.sleep(0)  # a client that pipelines requests must let the loop turn
            return response

        super().__init__(
            handle,
            access_log=None,
            logger=QUIET,
            lingering_time=0,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            max_headers=MAX_HEADERS,
        )
        self._open: dict[object, tuple[asyncio.Transport, asyncio.TimerHandle]] = {}

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._allow(handler, transport, FIRST_REQUEST_S)
        if len(self._open) > MAX_CONNECTIONS:
            self._drop(next(iter(self._open)))

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        self._drop(handler)
        super().connection_lost(handler, exc)

    def drop_all(self) -> None:
        for handler in list(self._open):
            self._drop(handler)

    def _allow(self, handler: object, transport: asyncio.Transport, seconds: float) -> None:
        if earlier := self._open.pop(handler, None):
            earlier[1].cancel()
        self._open[handler] = transport, asyncio.get_running_loop().call_later(seconds, self._drop, handler)

    def _drop(self, handler: object) -> None:
        if entry := self._open.pop(handler, None):
            entry[1].cancel()
            if not entry[0].is_closing() or entry[0].get_write_buffer_size():
                entry[0].abort()


class Listener:
    def __init__(self, handler: Handler) -> None:
        self._http = _BoundedServer(handler)
        self._address: Address | None = None
        fault = Fault("cannot listen; still watching, and trying again", "the port is free now")
        self.port = Port(self._http, fault, self._announce)

    async def move_to(self, address: Address | None) -> None:
        if address != self._address:
            self._address = address
            self.port.close()
            self._http.drop_all()
            if address:
                await self.port.open(address)

    def _announce(self) -> None:
        if url := self.port.url:
            log.info("listening", page=f"{url}/", metrics=f"{url}/metrics")
