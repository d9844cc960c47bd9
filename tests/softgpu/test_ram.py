"""No test on the software GPU can take more than a few GiB of real RAM."""

import resource

import pytest

from tests.softgpu.machine import Machine
from tests.softgpu.ram import private_ram
from tests.support.real_servers import MOST_RAM
from tests.support.waiting import eventually
from vrammon.values.text import GIB, MIB

# With this context the KV cache has 4 GiB: more than the limit, but harmless if the limit should fail.
MODEL = "quick-2g"
CONTEXT = 8192
NO_PLUGIN = {"LD_PRELOAD": "", "GGML_BACKEND_PATH": ""}


def test_without_the_plugin_llama_cpp_is_refused_the_ram(softgpu):
    llama = softgpu(8192).start_llama("--ctx-size", CONTEXT, **NO_PLUGIN)

    # The router often never answers a request whose model fails to load.
    llama.ask("/models/load", {"model": MODEL})

    eventually(lambda: [load.outcome for load in llama.loads()] == ["failed"])
    assert resource.prlimit(llama.process.pid, resource.RLIMIT_DATA) == (MOST_RAM, MOST_RAM)


def test_without_the_plugin_ollama_is_refused_the_ram(softgpu, monkeypatch):
    # Ollama fills one layer's cache after another, on each of many tries. With this limit the first is refused.
    monkeypatch.setattr("tests.support.real_servers.MOST_RAM", GIB)
    ollama = softgpu(8192).start_ollama(**NO_PLUGIN)

    answer = ollama.generate("quick-1g", num_ctx=16384)

    assert answer.status == 500
    assert "memory" in answer.text


def test_layers_that_spill_take_no_ram(softgpu):
    llama = softgpu(2048).start_llama("--ctx-size", CONTEXT)

    assert llama.generate(MODEL).load.outcome == "spilled"
    assert 0 < sum(map(private_ram, llama.runners())) < 300 * MIB


def test_runners_that_together_take_too_much_are_killed_and_fail_the_test(folder):
    with pytest.raises(AssertionError, match="MiB of real RAM"), Machine(folder, 8192) as machine:
        llama = machine.start_llama("--ctx-size", 4096)
        for model in ("quick-1g", "quick-2g"):
            llama.generate(model)
        sizes = [private_ram(pid) for pid in llama.runners()]

        machine.most_ram = max(sizes) + min(sizes) // 2

        eventually(lambda: len(machine.pool.holders()) == 1)
