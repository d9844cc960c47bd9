"""A fault in the policy leaves no half-made decision behind, and no request is the worse for it."""

import asyncio

import pytest

from tests.support.standins import LlamaCpp, Ollama
from tests.support.waiting import soon
from vrammon.policy.models import evictions


@pytest.fixture
def fault_in_the_first_eviction(monkeypatch, caplog):
    """The step raises after the model has been marked as leaving, so that its `Unload` is lost."""
    begin = evictions.begin

    def begin_and_raise(*arguments):
        monkeypatch.setattr(evictions, "begin", begin)
        begin(*arguments)
        raise RuntimeError

    monkeypatch.setattr(evictions, "begin", begin_and_raise)


def assert_one_fault(caplog):
    assert sum("internal error" in record.message for record in caplog.records) == 1
    caplog.clear()


async def test_eviction_under_pressure_goes_on(rig, standins, card, fault_in_the_first_eviction, caplog):
    server = standins.start(Ollama, card)
    server.load("idle", 8)
    await rig.start(server)
    card.hold("game", 15.5)
    await soon(lambda: rig.receipts)
    assert server.unloaded == ["idle"]
    assert await rig.metric("vrammon_policy_faults_total") == 1
    assert_one_fault(caplog)


async def test_a_waiting_request_still_gets_room(rig, standins, card, fault_in_the_first_eviction, caplog):
    idle = standins.start(Ollama, card)
    idle.load("idle", 14)
    wanting = standins.start(LlamaCpp, card)
    wanting.offered["wanted"] = 16
    await rig.start(idle, wanting)
    assert await rig.ask(wanting, "wanted") == 200
    assert (idle.unloaded, wanting.failed) == (["idle"], [])
    assert_one_fault(caplog)


async def test_an_action_that_raises_is_recovered_from_like_a_step(rig, start, caplog):
    idle = start(Ollama, "idle")
    wanting = start(LlamaCpp, wanted=16)
    await rig.start(idle, wanting)

    def raise_once(*_):
        del rig.daemon.watcher.connections.unload
        raise RuntimeError

    rig.daemon.watcher.connections.unload = raise_once
    assert await rig.ask(wanting, "wanted") == 200
    assert (idle.unloaded, wanting.failed) == (["idle"], [])
    assert_one_fault(caplog)


async def test_a_running_request_still_keeps_its_model(rig, standins, card, monkeypatch, caplog):
    server = standins.start(Ollama, card)
    server.load("chat", 14)
    server.may_answer.clear()
    await rig.start(server)
    answer = asyncio.create_task(rig.ask(server, "chat"))
    await soon(lambda: [model.reason for model in rig.gpu.models] == ["busy"])
    with monkeypatch.context() as broken:
        broken.setattr("vrammon.policy.demands.upkeep.patrol", lambda state: 1 / 0)
        await rig.daemon.watcher.next_reading()
    await soon(lambda: [model.reason for model in rig.gpu.models] == ["busy"])
    server.may_answer.set()
    assert await answer == 200
    await soon(lambda: rig.gpu.models[0].reason != "busy")
    assert_one_fault(caplog)
