"""Passes a request on and its reply back, as they come. It adds no header, and changes only those of one hop."""

import asyncio
from collections.abc import AsyncIterable, Mapping
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

ONE_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect")
)
CONNECT_S = 10.0
KEEP_ALIVE_S = 2.0  # the servers close an idle connection after 5 s, and a request must not cross that
MAX_HEADER_BYTES = 64 * 1024

MAX_MESSAGE_BYTES = 64 * 2**20
MESSAGES = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG)

Payload = bytes | AsyncIterable[bytes] | None
WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, ValueError)


class Relayed(web.StreamResponse):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        super().__init__(status=reply.status, reason=reply.reason, headers=end_to_end(reply.headers))
        self._unsent = [name for name in ("Content-Type", "Server") if name not in reply.headers]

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


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        middlewares=[_insist_on_upgrades],
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


def end_to_end(headers: Mapping[str, str], *dropped_prefixes: str) -> CIMultiDict[str]:
    kept = ((name, value) for name, value in headers.items() if name.lower() not in ONE_HOP)
    return CIMultiDict((name, value) for name, value in kept if not name.lower().startswith(dropped_prefixes))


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
    protocols = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
    headers, target = end_to_end(request.headers, "sec-websocket-"), URL(url + request.raw_path, encoded=True)
    try:
        server = await session.ws_connect(
            target, headers=headers, protocols=protocols, autoping=False, max_msg_size=MAX_MESSAGE_BYTES
        )
    except NoUpgrade as refusal:
        async with refusal.reply as reply:
            return await relay(request, reply)
    client = web.WebSocketResponse(
        protocols=[server.protocol or ""], autoping=False, compress=False, max_msg_size=MAX_MESSAGE_BYTES
    )
    try:
        await client.prepare(request)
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
