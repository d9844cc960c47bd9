"""Relays a WebSocket between a client and its server, message by message."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web

from vrammon.gate import forwarding, hosts
from vrammon.gate.socket_use import SocketUse
from vrammon.values.models import ServerSettings
from vrammon.values.text import MIB

MAX_MESSAGE_BYTES = 64 * MIB  # A message is held whole in memory. ComfyUI sends images this way.
MAX_BACKLOG_BYTES = MIB  # This much is read behind a message that waits for its turn: half a minute of speech.
MAX_BACKLOG_MESSAGES = 4096  # Empty messages take memory too.
MAX_REASON_BYTES = 123  # A close frame has no room for more (RFC 6455, 5.5).
PROMPT_TURN_S = 0.5  # A resident model's turn comes sooner, so a client's last message is not lost to its close.
DATA_TYPES = (WSMsgType.TEXT, WSMsgType.BINARY)
RELAYED_TYPES = (*DATA_TYPES, WSMsgType.PING, WSMsgType.PONG)
HANDSHAKE_HEADERS = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")

WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_websocket(
    session: aiohttp.ClientSession, settings: ServerSettings, request: web.BaseRequest, use: SocketUse | None = None
) -> web.StreamResponse:
    """Relays messages both ways until one side closes. If the server does not upgrade, its reply is passed on."""
    try:
        server = await session.ws_connect(
            forwarding.target_of(settings.url, request),
            headers=forwarding.end_to_end(hosts.headers_for(settings, request), "sec-websocket-"),
            protocols=forwarding.list_items(request.headers, "Sec-WebSocket-Protocol"),
            autoping=False,
            max_msg_size=MAX_MESSAGE_BYTES,
        )
    except forwarding.UpgradeRefused as refusal:
        async with refusal.reply as reply:
            return await forwarding.relay(request, reply)
    try:
        client = await _accept(request, server.protocol)
        if use:
            use.restart_quiet_timer()  # The handshake itself may have had to wait for a load.
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_relay_from_client(client, server, use))
            directions.create_task(_relay_from_server(server, client, use))
    finally:
        await server.close(code=WSCloseCode.GOING_AWAY)
    return client


async def _accept(request: web.BaseRequest, subprotocol: str | None) -> web.WebSocketResponse:
    """Completes the client's handshake, with the subprotocol that the server has picked."""
    client = web.WebSocketResponse(autoping=False, compress=False, max_msg_size=MAX_MESSAGE_BYTES)
    if subprotocol:
        client.headers["Sec-WebSocket-Protocol"] = subprotocol
    # aiohttp must not see the subprotocols. It logs them if it picks none, and OpenAI's clients put their key there.
    handshake = {name: request.headers[name] for name in HANDSHAKE_HEADERS if name in request.headers}
    await client.prepare(request.clone(headers=handshake))
    return client


async def _relay_from_server(server: WebSocket, client: WebSocket, use: SocketUse | None) -> None:
    with suppress(*forwarding.UPSTREAM_ERRORS):
        while (message := await server.receive()).type in RELAYED_TYPES:
            data = _data_of(message)
            if use and message.type in DATA_TYPES:
                use.note(data)
            await client.send_frame(data, message.type)
        await _pass_on_close(message, client)
    await client.close(code=WSCloseCode.GOING_AWAY)


async def _relay_from_client(client: WebSocket, server: WebSocket, use: SocketUse | None) -> None:
    """Relays the client's messages in order, each after the turn that it needs."""
    backlog: deque[WSMessage] = deque()
    with suppress(*forwarding.UPSTREAM_ERRORS):
        while (message := await _next_message(client, backlog)).type in RELAYED_TYPES:
            data = _data_of(message)
            if use and message.type in DATA_TYPES:
                wanted = use.use_awaiting_turn(data)
                if wanted and not await _hold_back(use.take_turn(wanted), client, server, backlog):
                    break
                use.note(data)
            await server.send_frame(data, message.type)
        await _pass_on_close(message, server)
    await server.close(code=WSCloseCode.GOING_AWAY)


async def _next_message(client: WebSocket, backlog: deque[WSMessage]) -> WSMessage:
    if backlog:
        return backlog.popleft()
    return await client.receive()


async def _hold_back(
    turn: Coroutine[None, None, str | None], client: WebSocket, server: WebSocket, backlog: deque[WSMessage]
) -> bool:
    """Waits for a turn, and returns whether it came. It closes the client's socket if the turn is refused."""
    async with asyncio.TaskGroup() as tasks:
        waiting = tasks.create_task(turn)
        reading = tasks.create_task(_read_ahead(client, server, backlog))
        done, pending = await asyncio.wait((waiting, reading), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    if waiting not in done:
        return False  # The socket has closed.
    if refusal := waiting.result():
        reason = f"vrammon: {refusal}".encode()[:MAX_REASON_BYTES].decode(errors="ignore")
        await client.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason.encode())
    return refusal is None


async def _read_ahead(client: WebSocket, server: WebSocket, backlog: deque[WSMessage]) -> None:
    """Keeps pings passing while a message waits, or the client would give up. Returns when the socket closes."""
    await asyncio.sleep(PROMPT_TURN_S)
    size = sum(len(message.data) for message in backlog)
    with suppress(*forwarding.UPSTREAM_ERRORS):
        while size < MAX_BACKLOG_BYTES and len(backlog) < MAX_BACKLOG_MESSAGES:
            message = await client.receive()
            if message.type not in RELAYED_TYPES:
                return
            if message.type in DATA_TYPES:
                backlog.append(message)
                size += len(message.data)
            else:
                await server.send_frame(_data_of(message), message.type)
        await asyncio.Future()  # The rest stays unread until the turn is decided.


def _data_of(message: WSMessage) -> bytes:
    if message.type is WSMsgType.TEXT:
        return str(message.data).encode()
    return bytes(message.data)


async def _pass_on_close(last_message: WSMessage, target: WebSocket) -> None:
    """Closes the target as the other side was closed, if that gave a code."""
    if last_message.type is WSMsgType.CLOSE:
        reason = last_message.extra or ""
        await target.close(code=last_message.data or WSCloseCode.OK, message=reason.encode())
