"""A gate's address, its limits, its log and its end."""

import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import vrammon
from tests.support.product import http, quick
from tests.support.restarts import WAITING_FOR_ANSWERS
from tests.support.standins import Lemonade, Ollama
from tests.support.waiting import eventually, soon
from vrammon.gate import admission, bodies
from vrammon.values.text import MIB


@pytest.fixture
def blocked(standins, card):
    """Ollama's model must wait for a busy one."""
    busy, server = standins.start(Lemonade, card), standins.start(Ollama, card)
    busy.load("busy", 14, busy=True)
    server.offered["wanted"] = 16
    return busy, server


async def first_line(gate, length):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(gate.rpartition(":")[2]))
    writer.write(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length)
    return reader.readline, writer


async def test_a_body_past_its_limit_or_past_that_of_all_together_is_refused_before_it_is_sent(rig, blocked):
    await rig.start(*blocked)
    gate = rig.gate(blocked[1])
    too_large = await first_line(gate, bodies.MAX_BODY_BYTES + 1)
    assert b" 413 " in await too_large[0]() and bodies.MAX_BODY_BYTES >= 100 * MIB
    largest = [await first_line(gate, bodies.MAX_BODY_BYTES) for _ in range(8)]
    await rig.metric("vrammon_gate_up")  # by then they have been read
    one_more = await first_line(gate, 10)
    assert b" 503 " in await one_more[0]()
    for _, writer in (too_large, one_more, *largest):
        writer.close()
    assert await rig.metric("vrammon_gate_requests_total", server="ollama", outcome="passed") == 0
    assert await rig.metric("vrammon_gate_requests_total", server="ollama", outcome="expired") == 1
    assert await rig.ask(blocked[1], "unknown") == 404


async def test_a_chunked_body_is_refused_when_it_passes_the_limit(rig, blocked, monkeypatch):
    async def endless():
        while True:
            yield b" " * MIB

    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 4 * MIB)
    await rig.start(*blocked)
    async with rig.session.post(f"{rig.gate(blocked[1])}/api/chat", data=endless()) as reply:
        assert reply.status == 413


async def test_one_waiter_too_many_is_refused_and_the_others_are_served(rig, blocked, monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITING", 8)
    await rig.start(*blocked)
    requests = [asyncio.create_task(rig.ask(blocked[1], "wanted")) for _ in range(9)]
    assert await next(asyncio.as_completed(requests)) == 503
    blocked[0].models["busy"].busy = False
    assert sorted(await asyncio.gather(*requests)) == [200] * 8 + [503]


async def test_a_large_body_waits_in_an_unlinked_file_under_state_dir(rig, blocked, folder):
    def unlinked():
        targets = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
        return [each for each in targets if each.startswith(f"{folder}/spool/") and each.endswith("(deleted)")]

    await rig.start(*blocked, state_dir=str(folder / "spool"))
    body = {"messages": "x" * 5 * MIB, "model": "wanted"}
    request = asyncio.create_task(rig.ask(blocked[1], body))
    await soon(lambda: rig.gpu.waiting)
    assert len(unlinked()) == 1
    blocked[0].models["busy"].busy = False
    assert await request == 200 and body in (each.body for each in blocked[1].requests)
    await soon(lambda: not unlinked())


async def test_a_body_that_cannot_be_kept_still_passes_whole(rig, blocked, folder):
    (folder / "file").touch()
    await rig.start(*blocked, state_dir=str(folder / "file/state"))
    body = {"messages": "x" * 5 * MIB, "model": "wanted"}
    assert await rig.ask(blocked[1], body) == 200 and body in (each.body for each in blocked[1].requests)


async def test_an_address_that_is_taken_is_shown_and_tried_again(rig, blocked):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        await rig.start(blocked[1].entry(gate=f"127.0.0.1:{taken.getsockname()[1]}"))
        assert "Address already in use" in rig.daemon.status().servers[0].gate_cause
        assert await rig.metric("vrammon_gate_up") == 0
    await soon(lambda: rig.gate(blocked[1]))
    assert await rig.ask(blocked[1], "unknown") == 404 and rig.daemon.status().servers[0].gate_cause is None


@pytest.mark.parametrize(
    ("gates", "owner"),
    [
        (["localhost:11434", None], "ollama"),
        (["0.0.0.0:11434", None], "ollama"),
        (["127.0.0.1:8080", None], "llama.cpp"),
        (["127.0.0.1:9000", "0.0.0.0:9000"], "the gate of ollama"),
    ],
)
def test_a_gate_at_an_address_of_the_file_is_an_error(gates, owner):
    servers = [
        {"kind": kind} | ({"gate": gate} if gate else {})
        for kind, gate in zip(("ollama", "llama.cpp"), gates, strict=True)
    ]
    with pytest.raises(ValueError, match=f"{owner}.*a port of its own"):
        vrammon.Settings.from_dict({"servers": servers})


def test_at_sigterm_answers_end_waiters_then_get_503_and_nothing_they_said_is_kept(product, blocked, folder):
    busy, server = blocked
    busy.may_answer.clear()
    daemon = product.start(quick(servers=[each.entry(gate="127.0.0.1:0") for each in blocked]))
    gates = {each["name"]: each["gate"] for each in daemon.status()["servers"]}
    daemon.wait_for_models(1)
    with socket.create_connection(("127.0.0.1", int(gates["ollama"].rpartition(":")[2]))) as rude:
        rude.sendall(b"POST /s3cret HTTP/1.1\r\nAuthorization s3cret\r\n\r\n")
        assert b" 400 " in rude.recv(100)

    def ask(kind, model):
        body, key = {"model": model, "messages": "s3cret"}, {"Authorization": "Bearer s3cret"}
        return pool.submit(http, f"{gates[kind]}/v1/chat/completions?s3cret", body, key)

    with ThreadPoolExecutor() as pool:
        running = ask("lemonade", "busy")
        eventually(lambda: busy.running)
        waiting = ask("ollama", "wanted")
        eventually(lambda: daemon.gpu()["waiting"])
        daemon.process.send_signal(signal.SIGTERM)
        daemon.wait_for(WAITING_FOR_ANSWERS)
        busy.may_answer.set()
        assert running.result()[0] == 200
        status, text = waiting.result()
        assert (status, json.loads(text)["error"]["message"]) == (503, f"vrammon: {admission.STOPPING}")
    assert daemon.process.wait(30) == 0 and server.models == {}
    assert not [
        each
        for each in (daemon.text, *map(str, map(type(folder).read_bytes, folder.glob("state/*/*"))))
        if "s3cret" in each
    ]
