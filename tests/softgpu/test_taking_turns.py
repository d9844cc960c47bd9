"""A real Ollama and a real llama.cpp share a software GPU that has room for one model at a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.product import quick

CARD_MIB = 4096
MODEL = "quick-2g"
CLIENTS_PER_SERVER = 2
ROUNDS = 2


def start_servers(machine):
    machine.start_llama("--ctx-size", 4096)
    machine.start_ollama()
    # Ollama's model is there first, so that the outcome does not depend on which server starts its load sooner.
    assert machine.ollama.generate(MODEL).is_whole


def ask_both_at_once(machine):
    """Returns the answers to several rounds, in each of which all clients of both servers ask at the same time."""
    servers = [machine.ollama, machine.llama] * CLIENTS_PER_SERVER
    with ThreadPoolExecutor(len(servers)) as clients:
        rounds = [list(clients.map(lambda server: server.generate(MODEL), servers)) for _ in range(ROUNDS)]
    return [answer for answers in rounds for answer in answers]


@pytest.mark.parametrize("visible", [True, False], ids=["visible", "hidden"])
def test_through_their_gates_both_servers_have_every_layer_on_the_gpu(softgpu, visible):
    machine = softgpu(CARD_MIB, visible=visible)
    start_servers(machine)
    daemon = machine.start_daemon(quick(eviction={"settle": "15s", "turn": "1s"}))

    answers = ask_both_at_once(machine)

    assert [str(answer) for answer in answers if not answer.is_whole] == []
    assert {load.outcome for load in machine.loads()} == {"whole"}
    assert {receipt["server"] for receipt in daemon.receipts()} == {"ollama", "llama.cpp"}


def test_without_gates_the_same_requests_spill(softgpu):
    machine = softgpu(CARD_MIB)
    start_servers(machine)

    answers = ask_both_at_once(machine)

    assert {answer.status for answer in answers} == {200}
    assert {(answer.load.server, answer.load.outcome) for answer in answers} == {
        ("ollama", "whole"),
        ("llama", "spilled"),
    }
