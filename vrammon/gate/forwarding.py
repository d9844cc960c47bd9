"""Passes a request on and its reply back, as they come. It changes only one hop's headers, and Host for `hosts`."""

import asyncio
from collections.abc import AsyncIterable, Callable
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from vrammon.gate import hosts
from vrammon.values.models import ServerSettings

HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect")
)
CONNECT_S = 10.0  # A server whose queue of connections is full gets a few more tries from the kernel.
KEEP_ALIVE_S = 2.0  # The servers close an idle connection after 5 s, and a request must not cross that.
MAX_HEADER_BYTES = 64 * 1024  # Of one line. Cookies and tokens can exceed aiohttp's default of 8 KiB.

Payload = bytes | AsyncIterable[bytes] | None
UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, ValueError)


class RelayedResponse(web.StreamResponse):
    """A response with the status and headers of a server's reply, and without aiohttp's default headers."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        super().__init__(status=reply.status, reason=reply.reason, headers=end_to_end(reply.headers))
        self._absent = [name for name in ("Content-Type", "Server") if name not in self.headers]

    async def _write_headers(self) -> None:
        for name in self._absent:  # aiohttp has just made them up.
            self.headers.popall(name, None)
        await super()._write_headers()


class UpgradeRefused(Exception):
    """A server has answered a WebSocket handshake with an ordinary reply."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.reply = reply


async def _raise_for_refused_upgrade(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Takes a refused handshake from aiohttp, which would follow its redirect or drop its body."""
    reply = await send(request)
    if reply.status != 101 and is_websocket(request):
        raise UpgradeRefused(reply)
    return reply


class _ServerConnection(ResponseHandler):
    """aiohttp's protocol for a connection to a server, which here also fails a reply whose chunks are malformed."""

    def connection_lost(self, exc: BaseException | None) -> None:
        body = self._payload
        super().connection_lost(exc)
        # After such a chunk aiohttp's C parser closes the connection, and leaves the body's reader waiting for ever.
        if body is not None and not body.is_eof() and body.exception() is None:
            body.set_exception(aiohttp.ClientPayloadError())


def new_session() -> aiohttp.ClientSession:
    """Returns a session that keeps no cookies, adds no headers and decompresses nothing."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S)
    connector._factory = partial(_ServerConnection, loop=asyncio.get_running_loop())  # type: ignore[assignment]
    return aiohttp.ClientSession(
        middlewares=[_raise_for_refused_upgrade],
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


def end_to_end(headers: MultiMapping[str], *dropped_prefixes: str) -> CIMultiDict[str]:
    """Returns the headers that are not for one hop, less those whose names have one of the prefixes."""
    # Connection may name more headers that are for one hop (RFC 9110, 7.6.1).
    hop_by_hop = HOP_BY_HOP.union(name.lower() for name in list_items(headers, "Connection"))
    kept = CIMultiDict[str]()
    for name, value in headers.items():
        if name.lower() not in hop_by_hop and not name.lower().startswith(dropped_prefixes):
            kept.add(name, value)
    return kept


def list_items(headers: MultiMapping[str], name: str) -> list[str]:
    """Returns the items of a header that is a comma-separated list, which may be spread over several lines."""
    items = ",".join(headers.getall(name, [])).split(",")
    return [item.strip() for item in items if item.strip()]


def is_websocket(request: web.BaseRequest | aiohttp.ClientRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def invite_body(request: web.BaseRequest) -> None:
    """Sends 100 Continue to a client that waits for it."""
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def target_of(server_url: str, request: web.BaseRequest) -> URL:
    """Returns the request's URL at its server, with the path and query exactly as the client encoded them."""
    return URL(server_url + request.raw_path, encoded=True)


async def send(
    session: aiohttp.ClientSession, server: ServerSettings, request: web.BaseRequest, body: Payload
) -> aiohttp.ClientResponse:
    """Sends the request to the server, and returns as soon as the reply's headers have come."""
    target = target_of(server.url, request)
    headers = end_to_end(hosts.headers_for(server, request))
    return await session.request(request.method, target, headers=headers, data=body, allow_redirects=False)


async def relay(
    request: web.BaseRequest,
    reply: aiohttp.ClientResponse,
    start: bytes = b"",
    observe: Callable[[bytes], None] | None = None,
) -> web.StreamResponse:
    """Streams the server's reply to the client. `start` is the part of its body that has been read already."""
    response = RelayedResponse(reply)
    if request.version < aiohttp.HttpVersion11 and reply.content_length is None:
        response.force_close()  # HTTP/1.0 has no other way to mark the end.
    try:
        await response.prepare(request)
        chunk = start
        while not reply.content.at_eof():
            if chunk:
                await response.write(chunk)
            chunk = await reply.content.readany()
            if observe:
                observe(chunk)
        await response.write_eof(chunk)
    except UPSTREAM_ERRORS:  # A reply that was cut must not look whole.
        if request.transport:
            request.transport.close()
    return response
