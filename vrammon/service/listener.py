"""The TCP port: it is bound as soon as it is free, and no client can hog it."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from aiohttp import web

from vrammon.plumbing.log import Trouble, log

RETRY_S = 2.0
MAX_CONNECTIONS = 64  # one more pushes out the one that has been quiet for longest
FIRST_REQUEST_S, NEXT_REQUEST_S = 10.0, 75.0
MAX_LINE_BYTES, MAX_HEADERS = 8190, 64

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

QUIET = logging.Logger("vrammon.http", logging.CRITICAL)  # a stranger's bad request is not worth a line


class _BoundedServer(web.Server):
    def __init__(self, handler: Handler) -> None:
        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            if request.transport:
                self._allow(request.protocol, request.transport, NEXT_REQUEST_S)
            await asyncio.sleep(0)  # a client that pipelines requests must let the loop turn
            return await handler(request)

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
        self._address: tuple[str, int] | None = None
        self._server: asyncio.Server | None = None
        self._retrying: asyncio.Task[None] | None = None
        self._trouble = Trouble("cannot listen; still watching, and trying again", "the port is free now")
        self.url: str | None = None
        self.on_loopback = False

    async def move_to(self, address: tuple[str, int] | None) -> None:
        if address == self._address:
            return
        if self._retrying:
            self._retrying.cancel()
        if self._server:
            self._server.close()
            self._http.drop_all()
        self._address, self._server, self._retrying, self.url = address, None, None, None
        if address and not await self._bind(*address):
            self._retrying = asyncio.create_task(self._retry(*address))

    async def _retry(self, host: str, port: int) -> None:
        while not await self._bind(host, port):
            await asyncio.sleep(RETRY_S)

    async def _bind(self, host: str, port: int) -> bool:
        try:
            self._server = await asyncio.get_running_loop().create_server(self._http, host, port)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            self._trouble.report(f"{host}:{port}: {cause}")
            return False
        self._trouble.report(None)
        bound = [socket.getsockname()[:2] for socket in self._server.sockets]
        self.on_loopback = all(is_loopback(address) for address, _ in bound)
        host, port = bound[0]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("listening", page=f"{self.url}/", metrics=f"{self.url}/metrics")
        return True


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower().rstrip(".") == "localhost"
