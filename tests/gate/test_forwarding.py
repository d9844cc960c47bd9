"""What goes in comes out, byte for byte, and as it comes."""

import asyncio
import gzip
import hashlib
import json
import logging
import os
from types import SimpleNamespace

import aiohttp
import pytest
import zstandard
from aiohttp import web

from tests.support.waiting import free_port, soon
from vrammon.values.text import MIB

PATHS = {"never loads": "/api/blobs/a%2Fb?x=%20&y", "may load": "/api/generate"}


@pytest.fixture
async def mirror(rig, card):
    """An Ollama with one resident model, which answers everything else with `mirror.answer`."""

    async def handle(request):
        if request.path == "/api/ps":
            return web.json_response({"models": [{"name": "m:latest", "size": 1, "size_vram": 1}]})
        if request.path in ("/api/version", "/api/v1/health", "/system", "/api/tags"):
            return web.Response(status=404)
        mirror.seen.append(request)
        return await mirror.answer(request)

    async def digest(request):
        return web.Response(text=hashlib.sha256(await request.content.read()).hexdigest())

    runner = web.ServerRunner(
        web.Server(handle, auto_decompress=False, handler_cancellation=True), shutdown_timeout=0.1
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    mirror = SimpleNamespace(url=f"http://127.0.0.1:{runner.addresses[0][1]}", seen=[], answer=digest)
    mirror.entry = {"kind": "ollama", "url": mirror.url, "gate": "127.0.0.1:0"}
    await rig.start(mirror.entry)
    mirror.gate = rig.gate(mirror)
    yield mirror
    await runner.cleanup()


async def raw(url, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(data)
    return reader, writer


def prompt(size):
    return json.dumps({"prompt": os.urandom(size // 2).hex(), "model": "m"}).encode()


async def in_pieces(data):
    for start in range(0, len(data), 70_001):
        yield data[start : start + 70_001]


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
async def test_every_kind_of_body_arrives_as_it_was_sent(rig, mirror, path):
    small, large = prompt(100), prompt(3 * MIB)
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n--b--\r\n' % os.urandom(
        2 * MIB
    )
    cases = [
        *((data, {}, send) for data in (b"", b"\xff not JSON", small, large) for send in (bytes, in_pieces)),
        (gzip.compress(large), {"Content-Encoding": "gzip"}, bytes),
        (b"not gzip", {"Content-Encoding": "gzip"}, bytes),
        (zstandard.compress(large), {"Content-Encoding": "zstd"}, bytes),
        (b"not zstd", {"Content-Encoding": "zstd"}, bytes),
        (form, {"Content-Type": "multipart/form-data; boundary=b"}, in_pieces),
    ]
    for data, headers, send in cases:
        async with rig.session.post(mirror.gate + path, data=send(data), headers=headers) as reply:
            assert await reply.text() == hashlib.sha256(data).hexdigest()
        assert headers.items() <= dict(mirror.seen[-1].headers).items()


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
async def test_no_header_is_added_or_rewritten_either_way(mirror, path):
    packed = gzip.compress(b"an answer")

    async def answer(request):
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip"), ("Location", "/there")]
        return web.Response(status=307, reason="Go on", body=packed, headers=headers)

    mirror.answer, body = answer, prompt(10)
    sent = {"Host": "box.lan:1", "Origin": "http://x", "Authorization": "Bearer k", "Content-Length": str(len(body))}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in sent.items()) + "\r\n"
    reader, writer = await raw(mirror.gate, b"")
    for _ in range(2):  # on one connection, and no cookie is kept
        writer.write(head.encode() + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        assert reply.startswith(b"HTTP/1.1 307 Go on\r\n") and b"Set-Cookie: a=1\r\nSet-Cookie: b=2\r\n" in reply
        assert await reader.readexactly(len(packed)) == packed
        assert (dict(mirror.seen[-1].headers), mirror.seen[-1].raw_path) == (sent, path)
    writer.close()


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
async def test_each_event_of_a_stream_arrives_before_the_next_is_sent(rig, mirror, path):
    heard = asyncio.Queue()

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number in range(3):
            await heard.get()
            await response.write(b"data: %d\n\n" % number)
        return response

    mirror.answer = answer
    async with rig.session.post(mirror.gate + path, data=prompt(10)) as reply:
        for number in range(3):
            heard.put_nowait(None)
            assert await reply.content.readuntil(b"\n\n") == b"data: %d\n\n" % number
        assert await reply.read() == b""


async def test_an_upload_that_cannot_load_is_passed_on_before_it_ends(mirror):
    async def answer(request):
        return web.Response(body=await request.content.readexactly(5))

    mirror.answer = answer
    reader, writer = await raw(
        mirror.gate, b"POST /api/blobs/x HTTP/1.1\r\nHost: h\r\nContent-Length: 9999999999\r\n\r\nfirst"
    )
    assert await reader.readuntil(b"first")
    writer.close()


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
async def test_a_client_that_expects_100_continue_is_invited(rig, mirror, path):
    async with rig.session.post(mirror.gate + path, data=b"body", expect100=True) as reply:
        assert await reply.text() == hashlib.sha256(b"body").hexdigest()


@pytest.mark.parametrize(
    ("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304), ("OPTIONS", 204), ("DELETE", 200)]
)
async def test_a_reply_without_a_body_leaves_the_connection_usable(rig, mirror, method, status):
    async def answer(request):
        return web.Response(status=status, text=request.method if status == 200 else None)

    mirror.answer = answer
    for _ in range(2):
        async with rig.session.request(method, f"{mirror.gate}/x") as reply:
            assert (reply.status, await reply.text()) == (status, "DELETE" * (method == "DELETE"))


@pytest.mark.parametrize("has_begun", [True, False])
async def test_a_client_that_hangs_up_is_hung_up_on_upstream(rig, mirror, has_begun):
    was_cut = asyncio.Event()

    async def answer(request):
        try:
            if has_begun:
                await web.StreamResponse().prepare(request)
            await asyncio.sleep(60)
        finally:
            was_cut.set()

    mirror.answer = answer
    _, writer = await raw(mirror.gate, b'POST /api/chat HTTP/1.1\r\nHost: h\r\nContent-Length: 13\r\n\r\n{"model":"m"}')
    await soon(lambda: mirror.seen and rig.gpu.models[0].reason == "busy")
    writer.close()
    await soon(lambda: was_cut.is_set() and rig.gpu.models[0].reason != "busy")


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
async def test_headers_that_connection_names_are_dropped_either_way(rig, mirror, path):
    headers = [("Connection", "keep-alive, X-One"), ("Connection", "x-two"), ("X-One", "1"), ("X-Two", "2")]
    headers.append(("X-Kept", "3"))

    async def answer(request):
        return web.Response(headers=headers)

    mirror.answer = answer
    async with rig.session.post(mirror.gate + path, data=prompt(10), headers=headers) as reply:
        assert [name for name in reply.headers if name.startswith("X-")] == ["X-Kept"]
    assert [name for name in mirror.seen[-1].headers if name.startswith("X-")] == ["X-Kept"]


async def start_chunked_upload(mirror, path):
    """Returns once the gate is handling the request, so that what follows comes in another packet."""
    head = f"POST {path} HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    reader, writer = await raw(mirror.gate, head.encode() + b"5\r\nfirst\r\n")
    assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
    return reader, writer


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize("rest", [b"zz\r\n", b"2\r\ntoo long\r\n"], ids=["size", "end"])
async def test_an_upload_whose_chunks_break_gets_400_and_is_closed(mirror, path, rest):
    received = []

    async def answer(request):
        received.append(await request.read())
        return web.Response()

    mirror.answer = answer
    reader, writer = await start_chunked_upload(mirror, path)
    writer.write(rest)
    assert (await reader.read()).startswith(b"HTTP/1.1 400 ")
    assert received == []
    writer.close()


async def test_an_upload_whose_chunks_break_after_its_reply_began_is_closed(mirror):
    async def answer(request):
        await web.StreamResponse().prepare(request)
        await request.read()

    mirror.answer = answer
    reader, writer = await start_chunked_upload(mirror, PATHS["never loads"])
    assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    writer.write(b"zz\r\n")
    assert await reader.read() == b""
    writer.close()


async def test_a_whole_request_is_answered_although_rubbish_follows_it(mirror):
    reader, writer = await start_chunked_upload(mirror, PATHS["never loads"])
    writer.write(b"0\r\n\r\nrubbish \0\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 200 ")
    writer.close()


async def test_a_reply_whose_chunks_break_does_not_look_whole(rig, mirror):
    has_begun = asyncio.Event()

    async def answer(request):
        await web.StreamResponse().prepare(request)
        await has_begun.wait()
        request.transport.write(b"zz\r\n")
        await asyncio.sleep(60)

    mirror.answer = answer
    async with rig.session.post(f"{mirror.gate}/api/chat", data=prompt(10)) as reply:
        has_begun.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await asyncio.wait_for(reply.read(), 20)


async def test_a_reply_that_was_cut_does_not_look_whole(rig, mirror):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    mirror.answer = answer
    with pytest.raises(aiohttp.ClientPayloadError):
        await rig.post(mirror, "m")


async def test_a_websocket_carries_text_bytes_its_protocol_and_its_close(rig, mirror):
    async def answer(request):
        socket = web.WebSocketResponse(protocols=["chat"], max_msg_size=0)
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str())
        await socket.send_bytes(await socket.receive_bytes())
        await socket.close(code=4001, message=b"done")
        return socket

    mirror.answer, preview = answer, os.urandom(5 * MIB)
    async with rig.session.ws_connect(
        f"{mirror.gate}/ws?clientId=me", protocols=["x", "chat"], origin="http://o", max_msg_size=0
    ) as socket:
        await socket.send_str("é")
        await socket.send_bytes(preview)
        assert (await socket.receive_str(), await socket.receive_bytes(), socket.protocol) == ("é", preview, "chat")
        assert (await socket.receive())[1:] == (4001, "done")
    seen = mirror.seen[0]
    assert (seen.path_qs, seen.headers["Origin"], f"http://{seen.host}") == ("/ws?clientId=me", "http://o", mirror.gate)


async def test_a_key_sent_as_a_subprotocol_reaches_the_server_and_no_logger(rig, mirror, caplog):
    async def answer(request):
        socket = web.WebSocketResponse()
        # This server is aiohttp too, and would log the key itself.
        headers = {name: value for name, value in request.headers.items() if "s3cret" not in value}
        await socket.prepare(request.clone(headers=headers))
        await socket.send_str(request.headers["Sec-WebSocket-Protocol"])
        return socket

    mirror.answer = answer
    caplog.set_level(logging.DEBUG)
    async with rig.session.ws_connect(f"{mirror.gate}/v1/realtime", protocols=["realtime", "key.s3cret"]) as socket:
        assert await socket.receive_str() == "realtime,key.s3cret"
        assert socket.protocol is None
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("status", [401, 302, 200])
async def test_any_other_answer_to_a_websocket_comes_back_whole(rig, mirror, status):
    async def answer(request):
        return web.Response(status=status, text="no", headers={"Location": "/elsewhere"})

    mirror.answer, headers = answer, {"Connection": "Upgrade", "Upgrade": "websocket"}
    async with rig.session.get(f"{mirror.gate}/ws", headers=headers, allow_redirects=False) as reply:
        assert (reply.status, await reply.text(), reply.headers["Location"]) == (status, "no", "/elsewhere")
    assert [each.path for each in mirror.seen] == ["/ws"]


async def test_an_old_client_sees_the_end_of_a_stream(mirror):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"whole")
        return response

    mirror.answer = answer
    reader, writer = await raw(mirror.gate, b"GET /x HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert (await reader.read()).endswith(b"\r\n\r\nwhole")
    writer.close()


async def test_a_reload_keeps_a_stream_even_if_its_gate_has_gone(rig, mirror):
    go_on = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await go_on.wait()
        await response.write(b"whole")
        return response

    mirror.answer = answer
    async with rig.session.post(f"{mirror.gate}/api/chat", data=prompt(10)) as reply:
        rig.configure(mirror.entry | {"name": "renamed"})
        await rig.daemon.reload()
        assert rig.gate(mirror) == mirror.gate
        rig.configure()
        await rig.daemon.reload()
        go_on.set()
        assert await reply.read() == b"whole"
    with pytest.raises(OSError):
        await raw(mirror.gate, b"")


async def test_a_gate_is_no_proxy(mirror):
    reader, writer = await raw(mirror.gate, f"GET {mirror.url}/x HTTP/1.1\r\nHost: h\r\n\r\n".encode())
    assert b" 400 " in await reader.readline() and mirror.seen == []
    writer.close()


@pytest.mark.parametrize(
    ("kind", "path", "message_of"),
    [
        ("ollama", "/api/chat", lambda body: body["error"]),
        ("ollama", "/v1/chat/completions", lambda body: body["error"]["message"]),
        ("llama.cpp", "/v1/messages", lambda body: body["type"] == "error" and body["error"]["message"]),
        ("comfyui", "/prompt", lambda body: body["node_errors"] == {} and body["error"]["message"]),
        ("vllm", "/v1/completions", lambda body: body["error"]["code"] == 502 and body["error"]["message"]),
    ],
)
async def test_a_server_that_is_down_gives_502_in_its_apis_shape(rig, card, kind, path, message_of):
    server = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
    await rig.start({"kind": kind, "url": server.url, "gate": "127.0.0.1:0"})
    reply = await rig.post(server, {"model": "m", "prompt": {}}, path)
    assert (reply.status, message_of(await reply.json())) == (
        502,
        f"vrammon: {kind} did not answer: cannot connect: Connection refused",
    )
