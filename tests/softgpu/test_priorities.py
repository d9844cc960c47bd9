"""Priorities and warm models, with a real Ollama and a real llama.cpp on a software GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.product import quick
from tests.support.waiting import eventually

CARD_MIB = 4608  # The two models do not fit together.
CHAT = "quick-2g"
BATCH = "quick-3g"


def start(machine, models, **eviction):
    machine.start_llama("--ctx-size", 4096)
    machine.start_ollama()
    return machine.start_daemon(quick(models=models, eviction={"settle": "15s"} | eviction))


def waiting(daemon):
    return [each["reason"] for each in daemon.gpu()["waiting"]]


@pytest.mark.parametrize("batch_server", ["llama", "ollama"])
def test_a_chat_goes_before_a_saturating_batch_and_is_not_thrown_out_after_its_answer(softgpu, batch_server):
    machine = softgpu(CARD_MIB, step_ms=20)
    rules = [{"match": CHAT, "priority": 10}, {"match": BATCH, "priority": -10}]
    # With such a turn, a chat of equal priority would not be served within the test's patience.
    daemon = start(machine, rules, turn="10m", min_idle="10m", priority_idle="10m")
    answers = []
    has_enough = threading.Event()

    def work():
        while not has_enough.is_set():
            answers.append(machine.servers[batch_server].generate(BATCH, tokens=20))

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work) for _ in range(2)]
        try:
            eventually(lambda: answers)
            chats = [machine.ollama.generate(CHAT)]
            eventually(lambda: any("higher priority" in reason for reason in waiting(daemon)))
            chats.append(machine.ollama.generate(CHAT))
        finally:
            has_enough.set()
            machine.ollama.unload(CHAT)
        for worker in workers:
            worker.result()

    assert [str(answer) for answer in chats + answers if not answer.is_whole] == []
    assert sum(CHAT in load.model for load in machine.loads()) == 1


def test_a_warm_model_of_ollama_gives_way_and_comes_back_with_its_options(softgpu):
    machine = softgpu(CARD_MIB)
    start(machine, [{"match": f"{CHAT}:latest", "priority": 10, "warm": True}], turn="1s", priority_idle="1s")
    assert machine.ollama.generate(CHAT, num_ctx=3072).is_whole

    assert machine.llama.generate(BATCH).is_whole

    eventually(lambda: CHAT in machine.ollama.loaded() and machine.ollama.loads()[-1].outcome == "whole")
    assert machine.ollama.loads()[-1].context == 3072
    assert machine.llama.loaded() == []


def test_a_warm_model_of_llama_is_loaded_at_the_start_and_comes_back(softgpu):
    machine = softgpu(CARD_MIB)
    # Ollama has the same model, and the first rule keeps that one cold.
    rules = [{"match": f"{CHAT}:latest"}, {"match": CHAT, "priority": 10, "warm": True}]
    daemon = start(machine, rules, turn="1s", priority_idle="1s")
    daemon.wait_for("loaded")
    assert machine.llama.generate(CHAT).is_whole

    assert machine.ollama.generate(BATCH).is_whole

    eventually(lambda: [load.outcome for load in machine.llama.loads()] == ["whole", "whole"])
    assert machine.ollama.loaded() == []
