"""A client that stops reading its answer, while another model wants the GPU."""

import asyncio
import socket

import pytest

from tests.support.standins import Lemonade, Ollama
from tests.support.waiting import soon
from vrammon.gate import stalls

STALL_S = 0.5
REQUEST = b'POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 18\r\n\r\n{"model":"talker"}'
ENDED = "ended an answer that its client had stopped reading"


@pytest.fixture
async def other(rig, standins, card, monkeypatch):
    """A server whose model fits only when a talker has gone, which answers for as long as anyone listens."""

    def talk(handler):
        handler.close_connection = True
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        while True:
            handler.wfile.write(bytes(65536))

    monkeypatch.setattr(stalls, "STALL_S", STALL_S)
    monkeypatch.setattr(stalls, "CHECK_S", 0.05)
    talker = standins.start(Lemonade, card)
    talker.load("talker", 14)
    talker.overrides["/v1/chat/completions"] = talk
    other = standins.start(Ollama, card)
    other.offered["wanted"] = 16
    other.talker = talker
    await rig.start(talker, other)
    return other


@pytest.fixture
async def client(rig, other):
    """A socket on which the talker's answer has begun."""
    with socket.socket() as client:
        client.connect(("127.0.0.1", int(rig.gate(other.talker).rpartition(":")[2])))
        client.sendall(REQUEST)
        client.setblocking(False)
        assert await read(client, 12) == b"HTTP/1.1 200"
        yield client


def read(client, size):
    return asyncio.get_running_loop().sock_recv(client, size)


async def test_a_stalled_answer_is_ended_only_once_another_model_waits(rig, other, client, caplog):
    await asyncio.sleep(3 * STALL_S)
    assert ENDED not in caplog.text
    assert await rig.ask(other, "wanted") == 200
    assert other.talker.unloaded == ["talker"]
    assert ENDED in caplog.text


async def test_a_slow_reader_keeps_its_answer(rig, other, client, caplog):
    waiting = asyncio.create_task(rig.ask(other, "wanted"))
    await soon(lambda: rig.gpu.waiting)
    for _ in range(40):
        assert await read(client, 1)
        await asyncio.sleep(STALL_S / 10)
    assert ENDED not in caplog.text
    assert other.talker.unloaded == []
    client.close()
    assert await waiting == 200
