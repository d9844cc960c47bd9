"""First estimates, beside what the real Ollama and llama.cpp take and want to see free on the software GPU.

`make test` runs a few cases, and `make test-estimates` the rest.
"""

import subprocess

import pytest
from msgspec import structs

from tests.softgpu import build
from tests.softgpu.models import SHAPES, Siglip, write
from tests.support.adapters import examine
from tests.support.waiting import eventually, program
from vrammon.plumbing.errors import CallError
from vrammon.values.text import MIB

CARD_MIB = 20_000  # Ollama's default context is 4096 on a card of this size.
CONTEXTS = (4096, 16384, 32768)
# The servers want to see no more free than the estimate, the reserve and this. The gate's own margin is larger.
SLACK_MIB = 100
# With this much less than the estimate and the reserve, a load is not whole.
SHORT_MIB = 200
# A warm-up and repacking for the CPU take time, and change nothing on the card.
QUICKLY = ("--no-warmup", "--no-repack")

slow = pytest.mark.estimates


def cases(*quick):
    """Every realistic shape at every context, marked as slow except for the given ones."""
    return [
        pytest.param(model, context, marks=() if (model, context) in quick else slow)
        for model in SHAPES
        if not model.startswith("quick")
        for context in CONTEXTS
    ]


class Bench:
    """One server on cards whose free memory a game sets."""

    def __init__(self, machine, server, adapter):
        self.machine = machine
        self.server = server
        self.adapter = adapter
        self._game = machine.start_game()

    def use(self, model, options=""):
        use = self.adapter.use_by_name(model)
        return structs.replace(use, options=options) if options else use

    async def load(self, use, *free_mib):
        """Loads with this much free on each card, and returns whether that was whole, and the MiB taken on each."""
        held = [CARD_MIB - free for free in free_mib]
        self._game.hold(*held)
        await self.adapter.load(use)
        eventually(lambda: self.server.loads()[-1].outcome != "loading")
        taken = [used - game for used, game in zip(self.machine.used_mib(), held, strict=True)]
        self.server.unload(use.model.removesuffix(":latest"))
        eventually(lambda: self.machine.used_mib() == held)
        return self.server.loads()[-1].outcome == "whole", taken

    async def check_estimate(self, use):
        """Checks that the load is whole in the room that it was thought to need, and takes about the estimate."""
        load = await examine(self.adapter, use)
        is_whole, [taken] = await self.load(use, need_mib(load) + SLACK_MIB)
        print(f"estimated {load.estimate // MIB} MiB with a reserve of {load.reserve // MIB}, and took {taken}")
        assert is_whole
        assert load.estimate // MIB == pytest.approx(taken, rel=0.1, abs=300)
        return load

    async def check_threshold(self, use):
        load = await self.check_estimate(use)
        is_whole, _ = await self.load(use, need_mib(load) - SHORT_MIB)
        assert not is_whole


def need_mib(load, cards=1):
    return (load.estimate + cards * load.reserve + (cards - 1) * load.extra_device_bytes) // MIB


@pytest.fixture
def with_ollama(softgpu, adapter_of):
    def start(cards=1, **variables):
        machine = softgpu(*[CARD_MIB] * cards)
        server = machine.start_ollama(**variables)
        return Bench(machine, server, adapter_of(server.entry))

    return start


@pytest.fixture
def with_llama(softgpu, adapter_of):
    def start(*options, cards=1, models=None, **variables):
        machine = softgpu(*[CARD_MIB] * cards, models=models)
        server = machine.start_llama(*QUICKLY, *options, **variables)
        return Bench(machine, server, adapter_of(server.entry))

    return start


@pytest.mark.parametrize(("model", "context"), cases(("lfm2-1b", 32768)))
async def test_ollama_takes_what_was_estimated(with_ollama, model, context):
    bench = with_ollama()
    await bench.check_estimate(bench.use(model, f"num_ctx={context}"))


@pytest.mark.parametrize(("model", "context"), cases(("lfm2-1b", 32768)))
async def test_llamacpp_takes_what_was_estimated(with_llama, model, context):
    bench = with_llama("--ctx-size", context)
    await bench.check_estimate(bench.use(model))


@pytest.mark.parametrize(
    ("model", "context"),
    [("llama-1b", 32768), pytest.param("llama-1b", 4096, marks=slow), pytest.param("qwen3-06b", 8192, marks=slow)],
)
async def test_ollama_spills_just_below_the_estimate_and_its_reserve(with_ollama, model, context):
    bench = with_ollama()
    await bench.check_threshold(bench.use(model, f"num_ctx={context}"))


@pytest.mark.parametrize("options", [("-c", 4096), ("-c", 4096, "--fit-target", 300), ()])
async def test_llamacpp_spills_just_below_the_estimate_and_its_reserve(with_llama, options):
    bench = with_llama(*options)
    await bench.check_threshold(bench.use("quick-1g"))


@slow
async def test_llamacpp_wants_a_hybrids_recurrent_state_free_twice(with_llama):
    bench = with_llama("-c", 4096, "--parallel", 12)
    await bench.check_threshold(bench.use("qwen35-4b"))


@slow
@pytest.mark.parametrize(
    ("model", "variables"),
    [
        ("qwen3-06b", {"OLLAMA_CONTEXT_LENGTH": "16384"}),
        ("qwen3-06b", {"OLLAMA_CONTEXT_LENGTH": "16384", "OLLAMA_FLASH_ATTENTION": "0"}),
        ("qwen3-06b", {"OLLAMA_CONTEXT_LENGTH": "16384", "OLLAMA_KV_CACHE_TYPE": "q4_0"}),
        ("qwen3-06b", {"OLLAMA_GPU_OVERHEAD": str(1000 * MIB)}),
        ("gemma3-4b", {"OLLAMA_NUM_PARALLEL": "4", "OLLAMA_KV_CACHE_TYPE": "q8_0"}),
        # Without flash attention, the cache is not quantised.
        ("llama-1b", {"OLLAMA_NUM_PARALLEL": "4", "OLLAMA_KV_CACHE_TYPE": "q4_0"}),
    ],
)
async def test_ollamas_variables_count(with_ollama, model, variables):
    bench = with_ollama(**variables)
    await bench.check_estimate(bench.use(model))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("quick-1g", "-c 16384 -ctk q4_0 -ctv q8_0"),
        ("quick-1g", "-c 4096 -ngl 99 --model-draft {models}/quick-2g.gguf"),
        ("quick-1g", "-ngl 99"),
        pytest.param("quick-1g", "--fit off", marks=slow),
        pytest.param("quick-1g", "-c 0", marks=slow),
        pytest.param("llama-1b", "-c 16384 --flash-attn off", marks=slow),
        pytest.param("qwen3-06b", "-c 16384 -ub 2048", marks=slow),
        pytest.param("gemma3-4b", "-c 32768 --parallel 8", marks=slow),
        pytest.param("gemma3-4b", "-c 32768 --swa-full", marks=slow),
        pytest.param("qwen35-4b", "-c 65536 --parallel 12 -ctk q8_0 -ctv q8_0", marks=slow),
        pytest.param("qwen3-moe", "-c 4096 --n-cpu-moe 1", marks=slow),
    ],
)
async def test_llamacpps_options_count(with_llama, model, options):
    bench = with_llama(*(word.format(models=build.models()) for word in options.split()))
    await bench.check_estimate(bench.use(model))


@slow
async def test_a_projector_counts(with_llama, folder):
    # The router pairs a model with a projector in the same folder.
    (folder / "models/seeing").mkdir(parents=True)
    (folder / "models/seeing/model.gguf").symlink_to(build.models() / "quick-1g.gguf")
    write(folder / "models/seeing/mmproj.gguf", Siglip(text_width=SHAPES["quick-1g"].width))
    bench = with_llama("-c", 4096, models=folder / "models")
    load = await bench.check_estimate(bench.use("seeing"))
    assert load.estimate > 2000 * MIB


async def test_llamacpps_variables_count(with_llama):
    bench = with_llama(LLAMA_ARG_CTX_SIZE="8192")
    assert not (await bench.check_estimate(bench.use("quick-1g"))).is_elastic


async def test_llamacpp_grows_into_free_memory_without_a_context(with_llama):
    bench = with_llama()
    load = await examine(bench.adapter, bench.use("quick-1g"))
    _, [taken] = await bench.load(bench.use("quick-1g"), 6000)
    assert load.is_elastic
    assert taken > 3 * load.estimate // MIB


async def test_a_model_in_llamacpps_download_cache_is_found(with_llama, folder):
    repository = folder / "cache/models--team--small-GGUF"
    revision = "a" * 40
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    for quantisation, model in (("Q4_K_M", "quick-1g"), ("Q8_0", "quick-2g")):
        file = repository / "snapshots" / revision / f"small-{quantisation}.gguf"
        file.symlink_to(build.models() / f"{model}.gguf")
    bench = with_llama("-c", 4096, LLAMA_CACHE=str(folder / "cache"))
    await bench.check_estimate(bench.use("team/small-GGUF:Q8_0"))


async def test_a_relative_path_is_taken_from_the_routers_folder(with_llama, folder, monkeypatch):
    (folder / "models").symlink_to(build.models())
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        bench = with_llama("-c", 4096, "--models-dir", "models")
    await bench.check_estimate(bench.use("quick-1g"))


async def test_shards_are_added_up(with_llama, folder):
    (folder / "models/parts").mkdir(parents=True)
    split = [program("llama-gguf-split"), "--split-max-tensors", "30"]
    subprocess.run([*split, build.models() / "quick-2g.gguf", folder / "models/parts/parts"], check=True)
    bench = with_llama("-c", 256, models=folder / "models")
    load = await examine(bench.adapter, bench.use("parts"))
    _, [taken] = await bench.load(bench.use("parts"), CARD_MIB)
    assert load.estimate // MIB == pytest.approx(taken, abs=25)


@pytest.mark.parametrize("options", [("--device", "ROCm1"), ("--split-mode", "none", "--main-gpu", 1), ("-ts", "0,1")])
async def test_llamacpp_uses_only_the_device_that_was_declared(with_llama, options):
    bench = with_llama("-c", 4096, *options, cards=2)
    load = await examine(bench.adapter, bench.use("quick-1g"))
    _, taken = await bench.load(bench.use("quick-1g"), CARD_MIB, CARD_MIB)
    assert load.gpu_choice == "fixed"
    assert load.ordinals == tuple(card for card, mib in enumerate(taken) if mib) == (1,)


@slow
@pytest.mark.parametrize("kind", ["ollama", "llama"])
async def test_a_model_is_whole_on_two_cards_that_have_its_need_between_them(with_ollama, with_llama, kind):
    bench = with_ollama(cards=2) if kind == "ollama" else with_llama("-c", 4096, cards=2)
    use = bench.use("quick-3g", "num_ctx=4096" if kind == "ollama" else "")
    half_mib = need_mib(await examine(bench.adapter, use), cards=2) // 2
    is_whole, taken = await bench.load(use, half_mib, half_mib)
    assert is_whole
    assert all(taken)


@slow
async def test_ollama_takes_the_freest_card_whatever_main_gpu_says(with_ollama):
    bench = with_ollama(cards=2)
    _, taken = await bench.load(bench.use("quick-1g", "num_ctx=4096 main_gpu=0"), 5000, 6000)
    assert bench.adapter.traits.gpu_choice == "freest"
    assert [bool(mib) for mib in taken] == [False, True]


@slow
async def test_ollama_fails_rather_than_spills_with_num_gpu(with_ollama):
    bench = with_ollama()
    use = bench.use("quick-3g", "num_gpu=99")
    assert (await examine(bench.adapter, use)).spills is False
    with pytest.raises(CallError):
        await bench.load(use, 2500)


@slow
async def test_a_load_has_the_listed_options_exactly_when_ollama_does_not_reload(with_ollama):
    bench = with_ollama()
    await bench.adapter.load(bench.use("quick-1g"))
    foreseen = []
    happened = []
    requests = ("num_ctx=4096", "num_ctx=512", "num_ctx=512 num_batch=512", "num_ctx=512 num_thread=1")
    for options in (*requests, "num_ctx=512 num_thread=1", "num_ctx=512 num_gpu=2", "num_ctx=512", ""):
        [listed] = await bench.adapter.models()
        load = await examine(bench.adapter, bench.use("quick-1g", options))
        foreseen.append(load.options != listed.options)
        loads = len(bench.server.loads())
        await bench.adapter.load(bench.use("quick-1g", options))
        happened.append(len(bench.server.loads()) > loads)
    assert foreseen == happened == [False, True, False, True, False, True, False, True]


@slow
async def test_loading_wakes_a_sleeping_model_of_llamacpp(with_llama):
    bench = with_llama("-c", 4096, "--sleep-idle-seconds", 1)
    await bench.adapter.load(bench.use("quick-1g"))
    eventually(lambda: not bench.server.loaded())
    await bench.adapter.load(bench.use("quick-1g"))
    eventually(lambda: [load.outcome for load in bench.server.loads()] == ["whole", "whole"])
