"""A wrong guess about a real server costs one load, and never the next."""

import pytest

from tests.softgpu.home import Home, whole

pytestmark = pytest.mark.servers
CONTEXT = ("--ctx-size", 4096)


def load_beside_neighbour(home, server, model):
    """Loads the model afresh while the other server holds an idle one of 2 GiB."""
    other = "llama" if server == "ollama" else "ollama"
    home.unload(server, model)
    home.load(other, "quick-2g")
    return home.load(server, model)


def test_ollama_has_more_slots_than_can_be_seen(softgpu):
    machine = softgpu(4608, visible=False)
    machine.ollama.is_secretive = True
    home = Home(machine, *CONTEXT, ollama={"OLLAMA_NUM_PARALLEL": "3"})

    assert load_beside_neighbour(home, "ollama", "quick-1g").summary == ("spilled", "cpu", [])
    assert home.load("ollama", "quick-1g").summary[:2] == ("whole", "whole")
    assert load_beside_neighbour(home, "ollama", "quick-1g").summary == whole("quick-2g")


def test_a_load_that_fails_for_a_hidden_context_is_sent_again_with_room(softgpu):
    machine = softgpu(4608)
    machine.ollama.is_secretive = True
    home = Home(machine, *CONTEXT, ollama={"OLLAMA_CONTEXT_LENGTH": "12288"})
    home.load("llama", "quick-2g")

    assert home.load("ollama", "quick-1g", num_gpu=99).summary == whole("quick-2g")
    assert [load.outcome for load in machine.ollama.loads()] == ["failed", "whole"]


def test_llama_cpp_has_a_context_that_cannot_be_seen(softgpu):
    machine = softgpu(8960, visible=False)
    machine.llama.is_secretive = True
    home = Home(machine, llama={"LLAMA_ARG_CTX_SIZE": "8192"})

    assert load_beside_neighbour(home, "llama", "quick-3g").summary == ("spilled", "unknown", [])
    assert home.load("llama", "quick-3g").summary[:2] == ("whole", "whole")
    assert load_beside_neighbour(home, "llama", "quick-3g").summary == whole("quick-2g")


def test_needs_is_too_low(softgpu):
    home = Home(softgpu(5120), *CONTEXT, models=[{"match": "quick-3g", "needs": "1GiB"}])

    assert load_beside_neighbour(home, "ollama", "quick-3g").summary == ("spilled", "spilled", [])
    assert home.load("ollama", "quick-3g").summary[:2] == ("whole", "whole")
    assert load_beside_neighbour(home, "ollama", "quick-3g").summary == whole("quick-2g")


def test_an_ollama_that_has_lost_its_gpu_costs_one_eviction(softgpu):
    home = Home(softgpu(2560, visible=False), *CONTEXT, ollama={"LD_PRELOAD": "", "GGML_BACKEND_PATH": ""})
    home.load("llama", "quick-1g")

    assert home.load("ollama", "quick-1g").summary == ("spilled", "cpu", ["quick-1g"])
    home.unload("ollama", "quick-1g")
    assert home.load("llama", "quick-1g").summary == whole()
    assert home.load("ollama", "quick-1g").summary == ("spilled", "cpu", [])
    assert home.machine.ollama.generate("quick-1g").status == 200
    assert len(home.machine.ollama.loads()) == 2
