"""What llama-swap, Lemonade, LM Studio and vLLM would load for a request, and how they are told to load."""

import json

import pytest

from tests.support.standins import Lemonade, LlamaSwap, LmStudio, Vllm
from vrammon.plumbing.errors import CallError
from vrammon.servers import KINDS
from vrammon.servers.calls import Call
from vrammon.settings import Settings
from vrammon.values.models import Use
from vrammon.values.text import GIB


@pytest.fixture
async def connect(standins):
    adapters = []

    def connect(kind, **offered):
        server = standins.start(kind)
        server.load_s = 0
        server.offered |= offered
        adapters.append(KINDS[kind.kind](Settings.from_dict({"servers": [server.entry()]}).servers[0]))
        return server, adapters[-1]

    yield connect
    for adapter in adapters:
        await adapter.close()


async def load_for(adapter, name=None, path="/v1/chat/completions", **body):
    fields = {key: json.dumps(value).encode() for key, value in (body | {"model": name}).items()}
    return await adapter.load_for(adapter.use_of(Call("POST", path, {}, fields)), {}, 24 * GIB)


@pytest.fixture
def swap(connect):
    server, adapter = connect(LlamaSwap, big=16, small=4, hidden=2, comfyui_auto=6)
    server.aliases = {"gpt": "big", "secret": "hidden"}
    server.unlisted = {"hidden", "comfyui_auto"}
    server.peers = {"far": "office"}
    return server, adapter


@pytest.mark.parametrize(("marks_types", "lists_aliases"), [(True, False), (True, True), (False, True)])
async def test_llamaswaps_names_are_resolved_to_what_will_run(swap, marks_types, lists_aliases):
    server, adapter = swap
    server.marks_types = marks_types
    server.lists_aliases = lists_aliases
    loads = [await load_for(adapter, name) for name in ("gpt", "hidden", "secret", "far", "office/far")]
    assert [load.model for load in loads[:3]] == ["big", "hidden", "hidden"]
    assert [load.device for load in loads] == ["gpu", "gpu", "gpu", "remote", "remote"]
    assert await load_for(adapter, "unknown") is None
    assert server.models == {}


async def test_llamaswaps_selectors_and_profiles_lead_to_their_targets(swap):
    server, adapter = swap
    server.selectors = {"first": ("pin", ["gpt", "small"]), "any": ("warm", ["gpt", "small"]), "away": ("pin", ["far"])}
    server.profile_pins = {"default": "any"}
    assert (await load_for(adapter, "any")).model == "big"
    server.load("small", 4)
    assert [(await load_for(adapter, name)).model for name in ("first", "any", "default")] == ["big", "small", "small"]
    assert (await load_for(adapter, "away")).device == "remote"


@pytest.mark.parametrize(
    ("path", "model"),
    [("/upstream/gpt/v1/x", "big"), ("/upstream/hidden/", "hidden"), ("/comfyui/api/prompt", "comfyui_auto")],
)
async def test_llamaswaps_paths_name_a_model(swap, path, model):
    assert (await load_for(swap[1], path=path)).model == model


async def test_llamaswap_lists_aliases_so_that_a_pin_holds_and_does_not_ask_for_them_every_time(swap):
    server, adapter = swap
    server.load("big", 16)
    server.load("hidden", 2)
    for _ in range(3):
        assert [model.aliases for model in await adapter.models()] == [("gpt",), ("secret",)]
    assert server.paths().count("/v1/models") == 1


async def test_aliases_that_cannot_be_read_are_unknown_and_not_absent(swap):
    server, adapter = swap
    server.load("big", 16)
    server.overrides["/v1/models"] = lambda handler: handler.reply(500)
    assert "500" in (await adapter.models())[0].aliases_unknown


async def test_llamaswaps_comfyui_is_busy_while_it_has_jobs_and_is_not_started_by_the_question(swap):
    server, adapter = swap
    assert (await adapter.is_busy("comfyui_auto"), server.models) == (False, {})
    server.load("comfyui_auto", 6)
    server.comfyui_jobs = 1
    assert await adapter.is_busy("comfyui_auto") is True


async def test_a_lemonade_alias_is_its_target(connect):
    server, adapter = connect(Lemonade, chat=8, twin=8)
    server.aliases = {"gpt": "twin"}
    assert [(await load_for(adapter, name)).model for name in ("gpt", "chat", "twin")] == ["twin", "chat", "twin"]
    server.load("twin", 8)
    assert (await adapter.models())[0].aliases == ("gpt",)


async def test_a_lemonade_collection_needs_its_absent_components(connect):
    server, adapter = connect(Lemonade, chat=8, paint=5, speak=1)
    server.details["speak"] = {"recipe": "kokoro", "labels": ["tts"]}
    server.collections["omni"] = ["chat", "paint", "speak"]
    load = await load_for(adapter, "omni")
    assert (load.model, load.companions, load.estimate) == ("chat", ("paint", "speak"), 13 * GIB)
    server.load("chat", 8)
    load = await load_for(adapter, "omni")
    assert (load.model, load.companions, load.estimate) == ("paint", ("chat", "speak"), 5 * GIB)


@pytest.mark.parametrize(
    ("details", "device", "is_elastic"),
    [
        ({}, "gpu", True),
        ({"recipe_options": {"ctx_size": 4096}}, "gpu", False),
        ({"recipe": "moonshine"}, "cpu", False),
        ({"recipe": "sd-cpp", "recipe_options": {"sd-cpp_backend": "cpu"}}, "cpu", False),
        ({"recipe": "flm"}, "elsewhere", False),
    ],
)
async def test_a_lemonade_models_recipe_decides_its_device(connect, details, device, is_elastic):
    server, adapter = connect(Lemonade, model=2)
    server.details["model"] = details
    load = await load_for(adapter, "model")
    assert (load.device, load.is_elastic) == (device, is_elastic)


async def test_lemonade_replaces_the_oldest_model_of_the_same_type_and_refuses_if_that_is_pinned(connect):
    server, adapter = connect(Lemonade, chat=8, embed=1)
    server.details["embed"] = {"labels": ["embeddings"]}
    server.max_models = 2
    server.load("newer", 4, last_use=2000)
    assert (await load_for(adapter, "chat")).replaces is None
    server.load("older", 4, last_use=1000)
    assert [(await load_for(adapter, name)).replaces for name in ("chat", "embed", "newer")] == ["older", None, None]
    for model in server.models.values():
        model.pinned = True
    assert await load_for(adapter, "chat") is None


async def test_a_lemonade_tool_call_names_its_model(connect):
    _, adapter = connect(Lemonade, chat=8)
    params = {"name": "lemonade_chat", "arguments": {"messages": [], "model": "chat"}}
    assert (await load_for(adapter, path="/mcp", params=params)).model == "chat"


async def test_an_lmstudio_variant_is_its_model_and_only_the_selected_one_has_a_known_size(connect):
    server, adapter = connect(LmStudio, chat=8)
    loads = [await load_for(adapter, name) for name in ("chat@q4_k_m", "CHAT@Q8_0")]
    assert [(load.model, load.estimate, load.variant) for load in loads] == [
        ("chat", 8 * GIB, ""),
        ("chat", None, "chat@q8_0"),
    ]
    assert await load_for(adapter, "chat@f16") is None
    server.load("chat", 8)
    assert "chat@q4_k_m" in (await adapter.models())[0].aliases


async def test_lmstudio_replaces_only_a_just_in_time_model_and_only_for_another(connect):
    server, adapter = connect(LmStudio, first=4, second=4, third=4)
    server.load("by hand", 4)
    assert (await load_for(adapter, "first")).replaces is None
    server.load("first", 4)
    assert (await load_for(adapter, "third", "/api/v1/models/load")).replaces is None
    assert (await load_for(adapter, "second")).replaces == "first"
    server.load("second", 4)  # Both have stayed, so Auto-Evict is off.
    assert (await load_for(adapter, "third")).replaces is None


@pytest.mark.parametrize("kind", [LlamaSwap, Lemonade, LmStudio])
async def test_a_load_returns_with_the_model_loaded_or_raises(connect, kind):
    server, adapter = connect(kind, model=4, huge=99)
    assert adapter.traits.loadable
    await adapter.load(adapter.use_by_name("model"))
    assert list(server.models) == ["model"]
    for name in ("huge", "unknown"):
        with pytest.raises(CallError):
            await adapter.load(adapter.use_by_name(name))


async def test_lmstudio_is_not_told_to_load_a_second_instance(connect):
    server, adapter = connect(LmStudio)
    server.load("model", 4)
    await adapter.load(Use("model"))
    assert server.paths("POST") == []


@pytest.fixture
async def discarded(connect):
    """A vLLM after someone's level-2 sleep."""
    server, adapter = connect(Vllm)
    server.load("model", 4)
    await adapter.request("POST", "/sleep?level=2")
    return server, adapter


@pytest.mark.parametrize("logs_stats", [True, False])
async def test_vllm_reloads_the_weights_that_a_level_2_sleep_discarded(discarded, logs_stats):
    server, adapter = discarded
    server.logs_stats = logs_stats
    await adapter.load(Use("model"))
    assert (list(server.models), server.has_weights) == (["model"], True)
    await adapter.unload("model")
    await adapter.restore("model")
    assert server.paths().count("/collective_rpc") == 1


async def test_a_vllm_that_cannot_reload_its_weights_is_not_woken(discarded):
    server, adapter = discarded
    server.can_reload = False
    for _ in range(2):
        with pytest.raises(CallError, match="discarded its weights"):
            await adapter.restore("model")
    assert (server.models, await adapter.models(), server.shows_discard) == ({}, [], True)
