"""What Ollama's file makes of a request, against a stand-in. tests/softgpu/test_estimates.py has the real server."""

import math
import time

import pytest

from tests.support.adapters import examine, use_of
from tests.support.standins import Ollama
from vrammon.plumbing.errors import CallError
from vrammon.values.models import Use
from vrammon.values.text import GIB, MIB

BLOB = "sha256-" + "a" * 64
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture
def server(standins):
    server = standins.start(Ollama)
    server.load_s = 0
    server.default_context = 4096
    server.offered = {"base:latest": 4, "long:latest": 4, "other:latest": 2}
    server.blobs = {"base:latest": BLOB, "long:latest": BLOB}
    server.contexts = {"long:latest": 32768}
    return server


@pytest.fixture
def adapter(server, adapter_of):
    return adapter_of(server.entry())


def describe(server, name, architecture, **keys):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    server.shown[name] = {"model_info": {"general.architecture": architecture} | metadata}


async def listed(adapter):
    [model] = await adapter.models()
    return model


@pytest.mark.parametrize(
    ("keep_alive", "seconds"),
    [
        *((0, 0), ("0", 0), ("0s", 0), (2.5, 2.5), ("1h30m", 5400), ("500ms", 0.5), (".5m", 30)),
        *((-1, math.inf), ("-1m", math.inf), (None, None), ("soon", None), ("5", None), ([], None)),
    ],
)
async def test_keep_alive_is_read_as_ollama_reads_it(adapter, keep_alive, seconds):
    body = {"model": "m", "prompt": "a", "keep_alive": keep_alive}
    assert use_of(adapter, "/api/generate", body).keep_alive_s == seconds
    assert use_of(adapter, "/v1/completions", body).keep_alive_s is None


async def test_options_hold_only_numbers_and_booleans(adapter):
    options = {"num_ctx": 8192.0, "num_gpu": "a secret", "use_mmap": False, "num_batch": 10**40, "main_gpu": ["x"]}
    assert use_of(adapter, "/api/chat", {"model": "m", "options": options}).options == "num_ctx=8192 use_mmap=False"


@pytest.mark.parametrize(
    ("name", "is_local"),
    [("word-cloud", True), ("team/word-cloud:8b", True), ("m:cloud", False), ("m:120b-cloud", False)],
)
async def test_only_the_tag_marks_a_cloud_model(adapter, name, is_local):
    assert bool(use_of(adapter, "/api/chat", {"model": name})) is is_local


@pytest.mark.parametrize(
    ("capabilities", "path", "tools", "loads"),
    [
        (["completion"], "/api/chat", TOOLS, False),
        (["completion"], "/v1/chat/completions", TOOLS, False),
        (["completion"], "/api/chat", [], True),
        (["completion"], "/api/generate", TOOLS, True),
        (["completion", "tools"], "/api/chat", TOOLS, True),
        (None, "/api/chat", TOOLS, True),
    ],
)
async def test_tools_for_a_model_without_them_load_nothing(server, adapter, capabilities, path, tools, loads):
    server.shown["base:latest"] = {"capabilities": capabilities}
    use = use_of(adapter, path, {"model": "base", "tools": tools})
    assert bool(await examine(adapter, use)) is loads


async def test_the_kv_heads_of_each_layer_are_asked_for_and_added_up(server, adapter):
    keys = {"attention.head_count": 32, "attention.head_count_kv": [0, 0, 0, 2] * 12, "attention.key_length": 128}
    describe(server, "base:latest", "lfm2", block_count=48, embedding_length=4096, **keys)
    short = await examine(adapter, Use("base:latest", "num_ctx=4096"))
    long = await examine(adapter, Use("base:latest", "num_ctx=135168"))
    # 131072 more tokens take 12 layers x 2 heads x 256 numbers x 2 bytes each, and 2 KiB of mask.
    assert long.estimate - short.estimate == (1536 + 256) * MIB


async def test_the_vocabulary_of_a_verbose_reply_is_not_read(server, adapter):
    describe(server, "base:latest", "lfm2", block_count=2, embedding_length=128, **{"attention.head_count": 1})
    server.shown["base:latest"]["model_info"]["lfm2.attention.head_count_kv"] = [0, 8]
    without = await examine(adapter, Use("base:latest", ""))
    server.shown["base:latest"]["model_info"]["tokenizer.ggml.tokens"] = ["token" * 200] * 6000
    assert (await examine(adapter, Use("base:latest", ""))).estimate == without.estimate


async def test_a_base_model_replaces_a_variant_with_another_context(adapter):
    await adapter.load(adapter.use_by_name("long"))
    load = await examine(adapter, adapter.use_by_name("base"))
    assert (load.model, load.replaces) == ("base:latest", "long:latest")


async def test_a_variant_serves_its_base_model_at_the_same_context(adapter):
    await adapter.load(adapter.use_by_name("long"))
    load = await examine(adapter, Use("base:latest", "num_ctx=32768"))
    assert (load.model, load.replaces, load.options) == ("long:latest", None, (await listed(adapter)).options)


async def test_a_model_with_a_short_context_is_reloaded_for_the_default(adapter):
    await adapter.load(Use("base:latest", "num_ctx=4096"))
    load = await examine(adapter, adapter.use_by_name("base"), gpu_bytes=24 * GIB)
    assert (load.replaces, load.options) == ("base:latest", "num_ctx=32768")


async def test_a_context_is_cut_to_the_trained_length(server, adapter):
    describe(server, "base:latest", "llama", context_length=8192)
    assert (await examine(adapter, Use("base:latest", "num_ctx=100000"))).options == "num_ctx=8192"


async def test_the_default_context_is_learnt_from_a_load_and_leaves_the_variant_alone(server, adapter):
    server.default_context = 16384
    first = await examine(adapter, adapter.use_by_name("base"))
    await adapter.load(adapter.use_by_name("base"))
    again = await examine(adapter, adapter.use_by_name("base"))
    assert (first.options, again.options) == ("num_ctx=4096", (await listed(adapter)).options)
    assert first.variant == again.variant == f"{BLOB} 4096 "
    assert (await examine(adapter, adapter.use_by_name("other"))).options == "num_ctx=16384"


async def test_a_context_that_a_request_set_is_not_taken_for_the_default(adapter):
    await examine(adapter, adapter.use_by_name("base"))
    await examine(adapter, Use("base:latest", "num_ctx=512"))
    await adapter.load(Use("base:latest", "num_ctx=512"))
    assert (await examine(adapter, adapter.use_by_name("other"))).options == "num_ctx=4096"


async def test_a_default_that_was_learnt_wrongly_is_corrected_by_the_next_load(adapter):
    await examine(adapter, adapter.use_by_name("base"))
    await adapter.load(Use("base:latest", "num_ctx=512"))  # This goes around the gate.
    assert (await examine(adapter, adapter.use_by_name("base"))).options == "num_ctx=512"
    await adapter.load(adapter.use_by_name("base"))
    assert (await examine(adapter, adapter.use_by_name("other"))).options == "num_ctx=4096"


@pytest.mark.parametrize(
    ("layers", "device", "is_split", "spills"),
    [(-1, "gpu", False, True), (0, "cpu", True, False), (8, "gpu", True, False), (99, "gpu", False, False)],
)
async def test_num_gpu_decides_where_the_model_goes(server, adapter, layers, device, is_split, spills):
    describe(server, "base:latest", "qwen3", block_count=32)
    load = await examine(adapter, Use("base:latest", f"num_gpu={layers}"))
    assert (load.device, load.is_split, load.spills) == (device, is_split, spills)


@pytest.mark.parametrize("figure", [0, -1, 2**70, "8", None, [], [[1]], 0.5, {"a": 1}])
async def test_nonsense_in_the_metadata_still_gives_the_size_of_the_file(server, adapter, figure):
    keys = ("block_count", "embedding_length", "attention.head_count", "attention.head_count_kv", "context_length")
    describe(server, "base:latest", "llama", **dict.fromkeys(keys, figure))
    assert (await examine(adapter, adapter.use_by_name("base"))).estimate == 4 * GIB


async def test_the_list_says_when_a_model_expires(adapter):
    await adapter.load(adapter.use_by_name("base"))
    assert (await listed(adapter)).expires_at - time.monotonic() == pytest.approx(300, abs=30)


async def test_an_embedding_model_is_loaded_through_the_route_that_accepts_it(server, adapter):
    server.shown["other:latest"] = {"capabilities": ["embedding"]}
    server.overrides["/api/embed"] = lambda handler: handler.reply(200, {"embeddings": []})
    await adapter.load(Use("other:latest", "num_ctx=512 use_mmap=False"))
    assert server.requests[-1].path == "/api/embed"
    assert server.requests[-1].body["options"] == {"num_ctx": 512, "use_mmap": False}


async def test_a_load_that_fails_raises(server, adapter):
    server.room = 1
    with pytest.raises(CallError, match="500"):
        await adapter.load(Use("base:latest", "num_gpu=99"))
