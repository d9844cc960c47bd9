"""The software GPU behaves as other tests take it to."""

import json
from importlib.util import find_spec

import pytest

from tests.support.product import quick
from tests.support.waiting import eventually, require
from vrammon.values.text import MIB


def test_a_load_that_is_forced_onto_a_full_card_fails_until_the_game_gives_way(softgpu):
    machine = softgpu(4096)
    ollama = machine.start_ollama()
    game = machine.start_game(2500)

    assert ollama.generate("quick-2g", num_gpu=99).status == 500
    game.hold(500)
    assert ollama.generate("quick-2g", num_gpu=99).is_whole
    assert [load.outcome for load in machine.loads()] == ["failed", "whole"]

    with pytest.raises(MemoryError):
        game.hold(2500)
    ollama.stop()
    eventually(lambda: machine.used_mib() == [500])


@pytest.mark.parametrize("visible", [True, False], ids=["visible", "hidden"])
def test_vrammon_reads_two_cards_over_which_llama_cpp_has_spread_a_model(softgpu, visible):
    machine = softgpu(4096, 3072, visible=visible)
    game = machine.start_game(0, 300)
    assert machine.start_llama("--ctx-size", 4096).generate("quick-2g").is_whole
    holders = machine.pool.holders()
    (runner,) = holders.keys() - {game.process.pid}
    assert min(holders[runner]) > 500 * MIB

    gpus = machine.product.json("status")["gpus"]

    assert [gpu["id"] for gpu in gpus] == machine.gpus
    assert [gpu["vram"]["size"] for gpu in gpus] == [4096 * MIB, 3072 * MIB]
    assert [gpu["vram"]["used"] for gpu in gpus] == machine.pool.used()
    seen = {holder["pid"] for holder in gpus[1]["holders"]}
    assert seen == (holders.keys() if visible else set())


def test_the_daemon_keeps_its_gates_over_a_restart_and_answers_have_the_length_asked_for(softgpu):
    machine = softgpu(8192)
    llama = machine.start_llama("--ctx-size", 4096)
    ollama = machine.start_ollama()
    first = machine.start_daemon(quick())
    gates = [llama.gate, ollama.gate]
    assert json.loads(llama.generate("quick-1g", tokens=100).text)["tokens_predicted"] == 100

    machine.start_daemon(quick(eviction={"turn": "5s"}))

    assert first.process.poll() == 0
    assert None not in gates
    assert [llama.gate, ollama.gate] == gates
    assert json.loads(ollama.generate("quick-1g", tokens=100).text)["eval_count"] == 100


def test_a_model_that_wakes_beside_a_game_is_seen_to_land_anew(softgpu):
    machine = softgpu(4096, context_mib=150)
    llama = machine.start_llama("--ctx-size", 4096, "--sleep-idle-seconds", 1)
    assert llama.generate("quick-1g").is_whole
    eventually(lambda: machine.used_mib() == [150])
    machine.start_game(2200)

    assert llama.generate("quick-1g").load.outcome == "spilled"
    assert [(load.outcome, load.context) for load in llama.loads()] == [("whole", 4096), ("spilled", 4096)]


def test_real_arithmetic_gives_the_cpus_text_and_takes_as_many_bytes_as_hollow_buffers(softgpu, folder):
    def run(layers, computes):
        machine = softgpu(2048, computes=computes, models=folder)
        llama = machine.start_llama("--ctx-size", 512, "--gpu-layers", layers)
        answer = llama.generate("random", tokens=12, temperature=1, seed=1)
        return json.loads(answer.text)["content"], machine.pool.used()

    require(find_spec("gguf"), "the Python package gguf")
    from tests.support.make_gguf import write

    write(str(folder / "random.gguf"), mb=5, seed=0, embedding=False)
    text_on_cpu, _ = run(0, computes=True)
    text_on_gpu, bytes_computing = run(99, computes=True)
    _, bytes_hollow = run(99, computes=False)

    assert text_on_gpu == text_on_cpu != ""
    assert bytes_hollow == bytes_computing != [0]
