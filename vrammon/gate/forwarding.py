"""Passes a request on and its reply back, as they come. It adds no header, and changes only those of one hop."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict, MultiMapping
from yarl import URL

ONE_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect")
)
CONNECT_S = 10.0
KEEP_ALIVE_S = 2.0  # the servers close an idle connection after 5 s, and a request must not cross that
MAX_HEADER_BYTES = 64 * 1024

MAX_MESSAGE_BYTES = 64 * 2**20
MESSAGES = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG)
HANDSHAKE_HEADERS = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")

Payload = bytes | AsyncIterable[bytes] | None
WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, ValueError)


class Relayed(web.StreamResponse):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        super().__init__(status=reply.status, reason=reply.reason, headers=end_to_end(reply.headers))
        self._unsent = [name for name in ("Content-Type", "Server") if name not in self.headers]

    async def _write_headers(self) -> None:
        for name in self._unsent:  # aiohttp has just made them up
            self.headers.popall(name, None)
        await super()._write_headers()


class NoUpgrade(Exception):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.reply = reply


async def _insist_on_upgrades(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would follow a handshake's redirect, and drop the body of its refusal."""
    reply = await send(request)
    if reply.status != 101 and is_websocket(request):
        raise NoUpgrade(reply)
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
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S)
    connector._factory = partial(_ServerConnection, loop=asyncio.get_running_loop())  # type: ignore[assignment]
    return aiohttp.ClientSession(
        middlewares=[_insist_on_upgrades],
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
    one_hop = ONE_HOP.union(name.lower() for name in _list_items(headers, "Connection"))  # RFC 9110, 7.6.1.
    kept = CIMultiDict[str]()
    for name, value in headers.items():
        if name.lower() not in one_hop and not name.lower().startswith(dropped_prefixes):
            kept.add(name, value)
    return kept


def _list_items(headers: MultiMapping[str], name: str) -> list[str]:
    """Returns the items of a header that is a comma-separated list, which may be spread over several lines."""
    items = ",".join(headers.getall(name, [])).split(",")
    return [item.strip() for item in items if item.strip()]


def is_websocket(request: web.BaseRequest | aiohttp.ClientRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def invite_body(request: web.BaseRequest) -> None:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def send(
    session: aiohttp.ClientSession, url: str, request: web.BaseRequest, body: Payload
) -> aiohttp.ClientResponse:
    target = URL(url + request.raw_path, encoded=True)
    headers = end_to_end(request.headers)
    return await session.request(request.method, target, headers=headers, data=body, allow_redirects=False)


async def relay(request: web.BaseRequest, reply: aiohttp.ClientResponse, first: bytes = b"") -> web.StreamResponse:
    """`first` has been read from the reply already."""
    response = Relayed(reply)
    if request.version < aiohttp.HttpVersion11 and reply.content_length is None:  # only that can mark its end
        response.force_close()
    try:
        await response.prepare(request)
        while not reply.content.at_eof():
            if first:
                await response.write(first)
            first = await reply.content.readany()
        await response.write_eof(first)
    except UPSTREAM_ERRORS:  # a reply that was cut must not look whole
        if request.transport:
            request.transport.close()
    return response


async def relay_websocket(session: aiohttp.ClientSession, url: str, request: web.BaseRequest) -> web.StreamResponse:
    protocols = _list_items(request.headers, "Sec-WebSocket-Protocol")
    headers, target = end_to_end(request.headers, "sec-websocket-"), URL(url + request.raw_path, encoded=True)
    try:
        server = await session.ws_connect(
            target, headers=headers, protocols=protocols, autoping=False, max_msg_size=MAX_MESSAGE_BYTES
        )
    except NoUpgrade as refusal:
        async with refusal.reply as reply:
            return await relay(request, reply)
    client = web.WebSocketResponse(autoping=False, compress=False, max_msg_size=MAX_MESSAGE_BYTES)
    if server.protocol:
        client.headers["Sec-WebSocket-Protocol"] = server.protocol
    # aiohttp must not see the subprotocols. It logs them if it picks none, and OpenAI's clients put their key there.
    handshake = {name: request.headers[name] for name in HANDSHAKE_HEADERS if name in request.headers}
    try:
        await client.prepare(request.clone(headers=handshake))
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_pass_messages(client, server))
            directions.create_task(_pass_messages(server, client))
    finally:
        await server.close(code=WSCloseCode.GOING_AWAY)
    return client


async def _pass_messages(source: WebSocket, target: WebSocket) -> None:
    with suppress(*UPSTREAM_ERRORS):
        while (message := await source.receive()).type in MESSAGES:
            data = message.data.encode() if message.type is WSMsgType.TEXT else bytes(message.data)
            await target.send_frame(data, message.type)
        if message.type is WSMsgType.CLOSE:
            await target.close(code=message.data or WSCloseCode.OK, message=(message.extra or "").encode())
    await target.close(code=WSCloseCode.GOING_AWAY)
