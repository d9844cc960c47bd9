"""Many requests at once: they share examinations, and each gets a status."""

import asyncio
import threading
from collections import Counter

import pytest
from multidict import CIMultiDict

from tests.support.standins import Lemonade, Ollama
from tests.support.waiting import soon
from vrammon.gate import connections, examinations, gate
from vrammon.gate.examinations import Examiner
from vrammon.gate.pacing import CROWD, Pacer
from vrammon.values.models import Load, Use


@pytest.fixture
def idle(standins, card):
    server = standins.start(Lemonade, card)
    server.load("idle", 14)
    return server


@pytest.fixture
def server(standins, card):
    server = standins.start(Ollama, card)
    server.offered["wanted"] = 16
    return server


def probes_of(server, model):
    return [each for each in server.requests if each.path == "/api/show" and model in each.body["model"]]


def hold_probes(server):
    """Makes /api/show wait for the event that is returned."""
    may_answer = threading.Event()

    def show(handler):
        may_answer.wait(60)
        handler.reply(*server.route(handler.seen))

    server.overrides["/api/show"] = show
    return may_answer


async def connect(rig, server):
    return await asyncio.open_connection("127.0.0.1", int(rig.gate(server).rpartition(":")[2]))


async def test_128_requests_for_a_cold_model_are_examined_once(rig, idle, server, monkeypatch):
    monkeypatch.setattr(examinations, "FRESH_S", 60)  # On a loaded machine, "at once" takes a while.
    await rig.start(idle, server)
    requests = [rig.ask(server, "wanted", headers={"X-Request-Id": str(number)}) for number in range(128)]
    assert await asyncio.gather(*requests) == [200] * 128
    assert len([each for each in probes_of(server, "wanted") if "X-Request-Id" in each.headers]) == 1
    assert idle.unloaded == ["idle"]


@pytest.mark.parametrize("name", ["Authorization", "X-Api-Key", "Cookie", "Host", "Origin"])
async def test_requests_with_other_credentials_are_examined_apart(rig, idle, server, name):
    await rig.start(idle, server)
    may_answer = hold_probes(server)
    requests = asyncio.gather(*(rig.ask(server, "unknown", headers={name: value}) for value in "abab"))
    await soon(lambda: {each.headers[name] for each in probes_of(server, "unknown")} == {"a", "b"})
    may_answer.set()
    await requests


async def test_a_wrong_key_that_comes_first_does_not_cost_a_right_one_its_room(rig, idle, server, folder):
    server.key = "right"
    (folder / "key").write_text(server.key)
    await rig.start(idle, server.entry(gate="127.0.0.1:0", api_key_file=str(folder / "key")))
    requests = [rig.ask(server, "wanted", headers={"Authorization": f"Bearer {key}"}) for key in ("wrong", "right")]
    assert await asyncio.gather(*requests) == [401, 200]
    assert idle.unloaded == ["idle"]


async def test_a_model_that_was_unknown_a_moment_ago_gets_room(rig, idle, server):
    await rig.start(idle, server)
    assert await rig.ask(server, "pulled") == 404
    server.offered["pulled"] = 16
    assert await rig.ask(server, "pulled") == 200
    assert idle.unloaded == ["idle"]


class SlowAdapter:
    is_remote = False

    def __init__(self):
        self.asked = []
        self.may_answer = asyncio.Event()

    async def load_for(self, use, headers, gpu_bytes):
        self.asked.append(use.model)
        await self.may_answer.wait()
        return Load(use.model)


async def examine_once(examiner, model):
    with examiner.for_request(Use(model), CIMultiDict()) as examine:
        return await examine(0)


async def test_only_a_few_probes_run_at_once():
    adapter = SlowAdapter()
    examiner = Examiner(adapter, Pacer([]))
    names = [str(number) for number in range(50)]
    requests = asyncio.gather(*(examine_once(examiner, name) for name in names))
    await soon(lambda: adapter.asked)
    assert len(adapter.asked) == examinations.MAX_PROBES
    adapter.may_answer.set()
    assert [each.load.model for each in await requests] == names


async def test_a_client_that_hangs_up_does_not_end_a_shared_examination():
    adapter = SlowAdapter()
    examiner = Examiner(adapter, Pacer([]))
    first, second = (asyncio.create_task(examine_once(examiner, "m")) for _ in range(2))
    await soon(lambda: adapter.asked)
    first.cancel()
    await asyncio.wait([first])
    adapter.may_answer.set()
    assert (await second).load == Load("m")
    assert adapter.asked == ["m"]


async def test_an_answer_is_not_used_twice_for_one_request_nor_once_it_is_old(monkeypatch):
    adapter = SlowAdapter()
    adapter.may_answer.set()
    examiner = Examiner(adapter, Pacer([]))
    with examiner.for_request(Use("m"), CIMultiDict()) as examine:
        await examine(0)
        await examine(0)
        assert len(adapter.asked) == 2
        monkeypatch.setattr(examinations, "FRESH_S", 0)
        await examine_once(examiner, "m")
        assert len(adapter.asked) == 3


async def test_an_examination_that_takes_too_long_ends_with_a_cause(monkeypatch):
    monkeypatch.setattr(examinations, "PATIENCE_S", 0.01)
    assert await examine_once(Examiner(SlowAdapter(), Pacer([])), "m") == (None, "no answer in 0.01 s")


@pytest.mark.parametrize(("undecided", "most"), [(0, 50), (CROWD, 1)])
async def test_only_a_crowd_proceeds_one_request_to_a_turn_of_the_loop(undecided, most):
    pacer = Pacer(range(undecided))
    proceeded = Counter()
    turn = 0

    async def request():
        await pacer.pace()
        proceeded[turn] += 1

    requests = asyncio.gather(*(request() for _ in range(50)))
    while not requests.done():
        turn += 1
        await asyncio.sleep(0)
    assert max(proceeded.values()) == most


async def test_every_request_of_a_burst_past_the_limit_gets_a_status(rig, idle, server, monkeypatch):
    monkeypatch.setattr(gate, "MAX_REQUESTS", 8)
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    await rig.start(idle, server)
    server.may_answer.clear()
    requests = [asyncio.create_task(rig.ask(server, "wanted")) for _ in range(40)]
    await soon(lambda: sum(request.done() for request in requests) == 32)
    server.may_answer.set()
    assert Counter(await asyncio.gather(*requests)) == {200: 8, 503: 32}
    assert await rig.metric("vrammon_gate_requests_total", server="ollama", outcome="expired") == 32


@pytest.mark.parametrize("limit", [("NEW_CONNECTION_S", 0), ("MAX_BURST_CONNECTIONS", 2)], ids=["old", "too many"])
async def test_one_connection_too_many_pushes_out_the_longest_idle(rig, server, monkeypatch, limit):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(connections, *limit)
    await rig.start(server)
    readers, writers = zip(*[await connect(rig, server) for _ in range(3)], strict=True)
    assert await readers[0].read() == b""
    writers[1].write(b"GET /api/version HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert b" 200 " in await readers[1].readline()
    for writer in writers:
        writer.close()
