"""Relays a WebSocket between a client and its server, message by message."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from vrammon.gate import forwarding, hosts
from vrammon.values.models import ServerSettings
from vrammon.values.text import MIB

MAX_MESSAGE_BYTES = 64 * MIB  # A message is held whole in memory. ComfyUI sends images this way.
RELAYED_TYPES = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG)
HANDSHAKE_HEADERS = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")

WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_websocket(
    session: aiohttp.ClientSession, settings: ServerSettings, request: web.BaseRequest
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
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_relay_messages(client, server))
            directions.create_task(_relay_messages(server, client))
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


async def _relay_messages(source: WebSocket, target: WebSocket) -> None:
    """Relays one direction, and closes the target as the source was closed."""
    with suppress(*forwarding.UPSTREAM_ERRORS):
        while (message := await source.receive()).type in RELAYED_TYPES:
            data = message.data.encode() if message.type is WSMsgType.TEXT else bytes(message.data)
            await target.send_frame(data, message.type)
        if message.type is WSMsgType.CLOSE:
            reason = message.extra or ""
            await target.close(code=message.data or WSCloseCode.OK, message=reason.encode())
    await target.close(code=WSCloseCode.GOING_AWAY)
