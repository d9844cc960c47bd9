"""One daemon leaves its sockets to the next. The store is simulated; tests/ship/ has the real one."""

import asyncio
import os
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.restarts import Chat
from tests.support.standins import Lemonade, Ollama
from tests.support.waiting import free_port, soon
from vrammon.gate import socket_use
from vrammon.plumbing.descriptor_store import DescriptorStore

VERSION = b"GET /api/version HTTP/1.1\r\nHost: localhost\r\n\r\n"
CHAT = b'POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 29\r\n\r\n{"model":"chat","prompt":"a"}'


class SimulatedStore(DescriptorStore):
    def __init__(self):
        super().__init__()
        self.kept = {}  # By name, and then by inode.

    def put(self, name, descriptors):
        self.is_in_use = True
        for descriptor in descriptors:
            inode = os.fstat(descriptor).st_ino
            if inode not in self.kept.setdefault(name, {}):
                self.kept[name][inode] = socket.socket(fileno=os.dup(descriptor))

    def remove(self, name):
        for each in self.kept.pop(name, {}).values():
            each.close()

    def pass_on(self):
        self._inherited = {name: [each.dup() for each in sockets.values()] for name, sockets in self.kept.items()}
        return self


@pytest.fixture
def store():
    store = SimulatedStore()
    yield store
    for name in list(store.kept):
        store.remove(name)


@pytest.fixture
def ollama(standins, card):
    ollama = standins.start(Ollama, card)
    ollama.offered["chat"] = 16
    return ollama


@pytest.fixture
async def connect():
    writers = []

    async def connect(gate):
        reader, writer = await asyncio.open_connection(*gate.removeprefix("http://").split(":"))
        writers.append(writer)
        return reader, writer

    yield connect
    for writer in writers:
        writer.close()


async def status_from(reader):
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)
    await reader.readuntil(b"}")
    return int(head.split()[1])


def begin_stop(rig):
    async def stop():
        await rig.daemon.finish_answers(asyncio.Event())
        await rig.parts.aclose()

    return asyncio.create_task(stop())


async def test_requests_sent_between_two_daemons_get_their_room_and_their_answers(
    rig, store, ollama, standins, card, connect
):
    idle = standins.start(Lemonade, card)
    idle.load("idle", 14)
    await rig.start(ollama, idle.entry(), store=store)
    gate = rig.gate(ollama)
    kept = await connect(gate)
    kept[1].write(VERSION)
    assert await status_from(kept[0]) == 200
    await begin_stop(rig)

    new = await connect(gate)
    for _, writer in (kept, new):
        writer.write(CHAT)
    await rig.start(ollama, idle.entry(), store=store.pass_on())
    assert [await status_from(reader) for reader, _ in (kept, new)] == [200, 200]
    assert (idle.unloaded, ollama.models["chat"].size_vram) == (["idle"], ollama.models["chat"].size)
    assert len(store.kept) == 1  # It has let go of the connection.


async def test_a_request_that_waits_for_room_is_served_before_the_stop(rig, store, ollama, standins, card):
    busy = standins.start(Lemonade, card)
    busy.load("busy", 14, busy=True)
    await rig.start(ollama, busy.entry(), store=store)
    waiting = asyncio.create_task(rig.ask(ollama, "chat"))
    await soon(lambda: rig.gpu.waiting)
    stopping = begin_stop(rig)
    await rig.daemon.watcher.next_reading()
    busy.models["busy"].busy = False
    assert await waiting == 200
    await stopping


async def test_a_request_whose_headers_are_half_read_is_answered(rig, store, ollama, connect):
    await rig.start(ollama, store=store)
    reader, writer = await connect(rig.gate(ollama))
    writer.write(VERSION[:20])
    await rig.daemon.watcher.next_reading()
    stopping = begin_stop(rig)
    await rig.daemon.watcher.next_reading()
    writer.write(VERSION[20:])
    assert await status_from(reader) == 200
    await stopping


async def test_near_stop_timeout_a_new_request_is_left_to_the_next_daemon(rig, store, ollama, connect, monkeypatch):
    monkeypatch.setattr("vrammon.gate.stopping.SERVING_SHARE", 0)
    await rig.start(ollama, store=store)
    gate = rig.gate(ollama)
    chat = await asyncio.to_thread(Chat, ollama, gate)
    kept = await connect(gate)
    stopping = begin_stop(rig)
    await rig.daemon.watcher.next_reading()

    new = await connect(gate)
    for _, writer in (kept, new):
        writer.write(CHAT)
    await rig.daemon.watcher.next_reading()
    chat.finish()
    await stopping
    assert await asyncio.to_thread(lambda: chat.is_whole)
    assert "/api/generate" not in ollama.paths()
    await rig.start(ollama, store=store.pass_on())
    assert [await status_from(reader) for reader, _ in (kept, new)] == [200, 200]


async def test_a_stale_socket_is_dropped_so_that_an_overlapping_address_can_be_bound(rig, store, ollama):
    port = free_port()
    await rig.start(ollama.entry(gate=f"localhost:{port}"), store=store)
    await begin_stop(rig)
    await rig.start(ollama.entry(gate=f"127.0.0.1:{port}"), store=store.pass_on())
    assert (rig.gate(ollama), len(store.kept)) == (f"http://127.0.0.1:{port}", 1)

    await begin_stop(rig)
    await rig.start(ollama.entry(), store=store.pass_on())
    assert store.kept == {}


async def test_a_reload_takes_a_gate_out_of_the_store(rig, store, ollama):
    await rig.start(ollama, store=store)
    assert len(store.kept) == 1
    rig.configure(ollama.entry())
    await rig.daemon.reload()
    assert store.kept == {}


@pytest.mark.parametrize(("quiet_s", "is_cut"), [(0, False), (60, True)], ids=["quiet", "talking"])
async def test_a_websocket_is_an_answer_only_while_messages_pass(rig, caplog, monkeypatch, quiet_s, is_cut):
    monkeypatch.setattr(socket_use, "QUIET_S", quiet_s)

    async def echo(request):
        if "Upgrade" not in request.headers:
            return web.Response()
        client = web.WebSocketResponse()
        await client.prepare(request)
        async for message in client:
            await client.send_str(message.data)
        return client

    async with RawTestServer(echo) as server:
        entry = {"kind": "command", "url": str(server.make_url("")), "test": ["true"], "unload": ["true"]}
        await rig.start(entry | {"gate": "127.0.0.1:0"}, stop_timeout="100ms")
        async with rig.session.ws_connect(rig.daemon.status().servers[0].gate) as client:
            await client.send_str("hello")
            assert await client.receive_str() == "hello"
            await begin_stop(rig)
    assert ("cut running answers" in caplog.text) == is_cut
