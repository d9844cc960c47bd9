"""What users of the servers have reported, and what the servers' sources say, against the running daemon."""

import json

import pytest

from tests.softgpu.models import Qwen35, write
from tests.support.standins import Lemonade, LlamaCpp, LlamaSwap, LmStudio, Ollama, Vllm
from tests.support.waiting import soon
from vrammon.values.text import GIB


class OllamaWithoutGpu(Ollama):
    """Its container has lost the GPU."""

    def bring_up(self, name):
        self.load(name, 0, size_vram=0)
        self.models[name].size = int(self.offered[name] * GIB)


async def checked(rig, loads):
    """Waits until this many loads have been checked."""
    await soon(lambda: len(rig.daemon.watcher.store.loads) >= loads and not rig.gpu.reserved)


async def test_llama_swaps_models_are_evicted_where_its_groups_let_them_stay(rig, start):
    """llama-swap#315."""
    swap = start(LlamaSwap, first=13, second=5, large=20)
    swap.is_exclusive = False
    sizes = [{"match": name, "needs": f"{size}GiB"} for name, size in swap.offered.items()]
    await rig.start(swap, models=sizes)
    assert [await rig.ask(swap, name) for name in ("first", "second", "large")] == [200, 200, 200]
    assert (sorted(swap.unloaded), swap.failed) == (["first", "second"], [])


async def test_llama_swaps_small_models_stay_together_once_their_sizes_are_known(rig, start):
    swap = start(LlamaSwap, first=13, second=5)
    swap.is_exclusive = False
    await rig.start(swap)
    for count, name in enumerate(("first", "second", "first"), 1):
        assert await rig.ask(swap, name) == 200
        await checked(rig, count)
    assert sorted(swap.models) == ["first", "second"]


async def test_a_pin_on_an_alias_of_llama_swaps_holds(rig, start):
    swap = start(LlamaSwap, "kept")
    swap.aliases["gpt"] = "kept"
    other = start(Lemonade, wanted=16)
    await rig.start(swap, other, models=[{"match": "gpt", "pinned": True}])
    assert (await rig.ask(other, "wanted"), swap.unloaded) == (500, [])


@pytest.mark.parametrize(
    ("model", "path"),
    [("unlisted", "/v1/chat/completions"), ("audio", "/audioapi/v1/tasks/run"), ("comfyui_auto", "/comfyui/prompt")],
)
async def test_llama_swaps_other_ways_to_load_get_room(rig, start, model, path):
    idle = start(Lemonade, "idle")
    swap = start(LlamaSwap, **{model: 16})
    swap.unlisted.add("unlisted")
    await rig.start(idle, swap)
    assert (await rig.ask(swap, model, path), idle.unloaded, swap.failed) == (200, ["idle"], [])


@pytest.mark.parametrize("kind", [Lemonade, LmStudio])
async def test_no_neighbour_is_evicted_for_a_server_that_holds_one_model_at_a_time(rig, start, kind):
    neighbour = start(Ollama)
    neighbour.load("idle", 8)
    server = start(kind, first=12, second=12)
    server.max_models = 1
    await rig.start(neighbour, server)
    assert [await rig.ask(server, name) for name in ("first", "second", "first")] == [200, 200, 200]
    assert (neighbour.unloaded, server.failed) == ([], [])


async def test_lm_studios_model_is_evicted_where_it_does_not_drop_it(rig, start):
    studio = start(LmStudio, first=14, second=14)
    studio.auto_evicts = False
    await rig.start(studio)
    assert [await rig.ask(studio, name) for name in ("first", "second", "first@q4_k_m")] == [200, 200, 200]
    assert studio.failed == ["second"]


async def test_lemonades_collection_gets_room_for_all_of_its_components(rig, start):
    idle = start(Ollama, "idle")
    server = start(Lemonade, chat=8, image=8)
    server.collections["omni"] = ["chat", "image"]
    await rig.start(idle, server)
    assert [await rig.ask(server, "omni") for _ in range(2)] == [200, 200]
    assert (idle.unloaded, server.unloaded, server.failed) == (["idle"], [], [])


async def test_lemonades_cpu_model_needs_no_room_and_a_tool_call_gets_some(rig, start):
    idle = start(Ollama, "idle")
    server = start(Lemonade, speech=16, chat=16)
    server.details["speech"] = {"recipe": "kokoro", "labels": ["tts"]}
    await rig.start(idle, server)
    assert (await rig.ask(server, "speech"), idle.unloaded) == (200, [])
    await rig.ask(server, {"params": {"arguments": {"model": "chat"}}}, "/mcp")
    assert (idle.unloaded, server.failed) == (["idle"], [])


async def test_vllm_gets_its_weights_back_after_a_level_2_sleep(rig, start):
    vllm = start(Vllm, "engine")
    await rig.start(vllm)
    async with rig.session.post(f"{vllm.url}/sleep?level=2"):
        await soon(lambda: not rig.gpu.models or rig.gpu.models[0].state != "resident")
    reply = await rig.post(vllm, "engine")
    assert json.loads(await reply.text()) == {"model": "engine", "done": True}


async def test_an_ollama_that_has_lost_its_gpu_causes_one_eviction(rig, start):
    """ollama#7765."""
    idle = start(Lemonade, "idle")
    ollama = start(OllamaWithoutGpu, wanted=16)
    await rig.start(idle, ollama)
    assert await rig.ask(ollama, "wanted") == 200
    await soon(lambda: rig.daemon.status().servers[1].takes_no_gpu)
    ollama.drop("wanted")
    assert await rig.ask(idle, "idle") == 200
    await soon(lambda: not rig.daemon.status().unplaced)
    assert (await rig.ask(ollama, "wanted"), idle.unloaded) == (200, ["idle"])


async def test_a_hybrid_model_with_a_long_quantised_cache_gets_room(rig, start, folder):
    """lilbee#721."""
    write(folder / "27b.gguf", Qwen35(64, 5120, 17408, 24, 4, 256, 248320, 262144, tied_output=False))
    idle = start(Lemonade)
    idle.load("idle", 10)
    server = start(LlamaCpp, wanted=17.6)
    server.arguments += ("--model", str(folder / "27b.gguf"), "-c", "65536", "-ctk", "q8_0", "-ctv", "q8_0")
    await rig.start(idle, server)
    assert (await rig.ask(server, "wanted"), idle.unloaded, server.failed) == (200, ["idle"], [])


async def test_ollamas_base_model_gets_room_when_a_variant_with_another_context_is_resident(rig, start):
    idle = start(Lemonade)
    idle.load("idle", 10)
    ollama = start(Ollama, base=16, variant=8)
    ollama.default_context = 4096
    ollama.blobs = {"base": "sha256-1", "variant": "sha256-1"}
    ollama.contexts["variant"] = 512
    await rig.start(idle, ollama)
    assert (await rig.ask(ollama, "variant"), idle.unloaded) == (200, [])
    assert (await rig.ask(ollama, "base"), idle.unloaded) == (200, ["idle"])


async def test_ollama_gets_no_room_for_tools_that_it_refuses_and_some_for_word_cloud(rig, start):
    idle = start(Lemonade, "idle")
    ollama = start(Ollama, **{"word-cloud": 16})
    ollama.shown["word-cloud"] = {"capabilities": ["completion"]}
    await rig.start(idle, ollama)
    assert (await rig.ask(ollama, {"model": "word-cloud", "tools": [{"type": "function"}]}), idle.unloaded) == (400, [])
    assert (await rig.ask(ollama, "word-cloud"), idle.unloaded) == (200, ["idle"])
