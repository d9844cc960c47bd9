"""What llama.cpp's file makes of a model's arguments and files. tests/softgpu/test_estimates.py has the real server."""

import os
from dataclasses import replace

import pytest

from tests.softgpu.models import SHAPES, Qwen35, write
from tests.support.adapters import examine
from tests.support.standins import LlamaCpp
from vrammon.plumbing.errors import CallError
from vrammon.servers.estimates import gguf
from vrammon.values.models import DEFAULT_RESERVE_BYTES
from vrammon.values.text import GIB, MIB

SMALL = SHAPES["quick-1g"]


@pytest.fixture
def server(standins):
    server = standins.start(LlamaCpp)
    server.load_s = 0
    server.offered = {"m": 4}
    return server


@pytest.fixture
def adapter(server, adapter_of):
    return adapter_of(server.entry())


@pytest.fixture
def load_with(server, adapter):
    async def load_with(*arguments):
        server.arguments = [str(each) for each in arguments]
        return await examine(adapter, adapter.use_by_name("m"))

    return load_with


@pytest.fixture
def model(folder):
    write(folder / "model.gguf", SMALL)
    return folder / "model.gguf"


@pytest.mark.parametrize(
    ("arguments", "spills", "reserve", "is_elastic"),
    [
        ("", True, 1024 * MIB, True),
        ("--ctx-size 8192", True, 1024 * MIB, False),
        ("--ctx-size 0", True, 1024 * MIB, False),
        ("--fit-target 300,2000", True, 2000 * MIB, True),
        ("--n-gpu-layers auto", True, 1024 * MIB, True),
        ("--n-gpu-layers all", False, DEFAULT_RESERVE_BYTES, True),
        ("--cpu-moe", False, DEFAULT_RESERVE_BYTES, True),
        ("--fit off", False, DEFAULT_RESERVE_BYTES, False),
    ],
)
async def test_what_fit_does_is_known_without_the_file(load_with, arguments, spills, reserve, is_elastic):
    load = await load_with(*arguments.split())
    assert (load.estimate, load.spills, load.reserve, load.is_elastic) == (None, spills, reserve, is_elastic)


@pytest.mark.parametrize(
    ("arguments", "ordinals"),
    [
        ("", ()),
        ("--main-gpu 1", ()),
        ("--device CUDA2,CUDA0", (2, 0)),
        ("--split-mode none", (0,)),
        ("--device CUDA1,CUDA2 --split-mode none --main-gpu 1", (2,)),
        ("--tensor-split 3,0.0,0.5", (0, 2)),
    ],
)
async def test_the_devices_that_arguments_confine_a_model_to(load_with, arguments, ordinals):
    assert (await load_with(*arguments.split())).ordinals == ordinals


@pytest.mark.parametrize(("limit", "declared"), [(1, 1), (0, None)])
async def test_the_routers_limit_on_models_is_declared(server, load_with, limit, declared):
    server.max_models = limit
    assert (await load_with()).max_models == declared


async def test_a_variant_is_as_an_earlier_release_stored_it_whatever_the_port_and_the_key(server, adapter, load_with):
    load = await load_with("--api-key", "secret", "--ctx-size", 4096)
    server.load("m", 4, port=4321)
    assert load.variant == (await adapter.models())[0].variant == "60292096"


async def test_a_27b_hybrid_with_a_long_quantised_cache_takes_little_more_than_its_weights(load_with, folder):
    """A user measured 17.6 GiB for this model, whose file has 15.6 GiB (lilbee#721)."""
    write(folder / "27b.gguf", Qwen35(64, 5120, 17408, 24, 4, 256, 248320, 262144, tied_output=False))
    assert (folder / "27b.gguf").stat().st_size == pytest.approx(15.6 * GIB, rel=0.03)
    load = await load_with("--model", folder / "27b.gguf", "-c", 65536, "-ctk", "q8_0", "-ctv", "q8_0")
    assert load.estimate == pytest.approx(17.6 * GIB, rel=0.05)


async def test_a_model_with_a_short_trained_context_has_nothing_to_grow_into(load_with, model, folder):
    write(folder / "short.gguf", replace(SMALL, context=2048))
    assert (await load_with("--model", model)).is_elastic
    assert not (await load_with("--model", folder / "short.gguf")).is_elastic


async def test_few_gpu_layers_lower_the_estimate(load_with, model):
    whole = await load_with("--model", model)
    half = await load_with("--model", model, "--n-gpu-layers", SMALL.layers // 2)
    assert (whole.is_split, half.is_split) == (False, True)
    assert whole.estimate - half.estimate == pytest.approx(530 * MIB, abs=10 * MIB)


@pytest.mark.parametrize("option", ["--model-draft", "--mmproj"])
async def test_there_is_no_estimate_while_one_of_the_files_is_missing(load_with, model, option):
    assert (await load_with("--model", model, option, "/nowhere.gguf")).estimate is None


async def test_a_relative_path_is_never_taken_from_vrammons_own_folder(load_with, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    assert (await load_with("--model", model.name)).estimate is None


async def test_a_missing_shard_or_a_pipe_gives_no_estimate(load_with, model, folder):
    os.mkfifo(folder / "pipe.gguf")
    for file in (model.rename(folder / "m-00001-of-00002.gguf"), folder / "pipe.gguf"):
        assert (await load_with("--model", file)).estimate is None


@pytest.mark.parametrize(
    ("arguments", "gib"),
    [
        ("--hf-repo team/m --no-mmproj", 4),
        ("--hf-repo team/m:q8_0 --no-mmproj", 8),
        ("--hf-repo team/m --hf-file m-Q8_0.gguf --no-mmproj", 8),
        ("--hf-repo team/m:Q8_0", 9),
        ("--hf-repo team/m:Q2_K", None),
        ("--hf-repo team/other", None),
    ],
)
async def test_a_downloaded_model_is_chosen_by_its_tag(load_with, folder, monkeypatch, arguments, gib):
    monkeypatch.setenv("LLAMA_CACHE", str(folder))
    snapshot = folder / "models--team--m/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (folder / "models--team--m/refs").mkdir()
    (folder / "models--team--m/refs/main").write_text(snapshot.name)
    for name, size in (("m-Q4_K_M", 4), ("m-Q8_0", 8), ("mmproj-m-Q8_0", 1)):
        with (snapshot / f"{name}.gguf").open("wb") as file:
            file.truncate(size * GIB)
    assert (await load_with(*arguments.split())).estimate == (gib and gib * GIB)


def test_a_header_that_is_cut_or_damaged_gives_the_files_size_or_nothing(model, folder):
    with model.open("rb") as file:
        head = file.read(1500)
    cut = [head[:length] for length in range(0, len(head), 37)]
    damaged = [head[:place] + b"\xff" * 4 + head[place + 4 :] for place in range(0, len(head) - 4, 13)]
    for number, content in enumerate([*cut, *damaged]):
        (folder / f"{number}.gguf").write_bytes(content)
        header = gguf.read_model(str(folder / f"{number}.gguf"))
        assert header is None or header.size == len(content)


async def test_a_load_returns_only_when_the_model_is_loaded(server, adapter):
    server.load_s = 0.3
    await adapter.load(adapter.use_by_name("m"))
    assert list(server.models) == ["m"]


@pytest.mark.parametrize(("is_missed", "cause"), [(False, "failed to load"), (True, "still loading")])
async def test_a_load_that_fails_or_never_ends_raises(server, adapter, monkeypatch, is_missed, cause):
    if is_missed:
        monkeypatch.setattr("vrammon.servers.llamacpp.adapter.LOAD_TIMEOUT_S", 2.0)
    server.room = 1
    server.misses_failures = is_missed
    with pytest.raises(CallError, match=cause):
        await adapter.load(adapter.use_by_name("m"))


async def test_a_model_that_it_does_not_have_cannot_be_loaded(adapter):
    with pytest.raises(CallError, match="no such model"):
        await adapter.load(adapter.use_by_name("other"))
