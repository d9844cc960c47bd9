"""What Ollama takes for a model, and what it must see free. The figures follow version 0.24.0.

Its new engine measures a model before it places it. Its old engine is llama.cpp's library, for which Ollama budgets
by a formula that ignores flash attention, so it wants to see much more free than it takes.
"""

import math

from msgspec import structs

from vrammon.servers.estimates import buffers
from vrammon.servers.estimates.architecture import Architecture
from vrammon.servers.ollama.environment import Environment
from vrammon.servers.ollama.options import DEFAULTS, Options
from vrammon.servers.ollama.replies import Shown
from vrammon.values.models import DEFAULT_RESERVE_BYTES, Load
from vrammon.values.text import GIB, MIB

MINIMUM_FREE_BYTES = 457 * MIB  # It leaves this free on each device (MinimumMemory in ml/device.go).
DEFAULT_CONTEXTS = ((47 * GIB, 262_144), (23 * GIB, 32_768), (0, 4096))  # Tokens, from this much memory on all GPUs.
LEAST_CONTEXT = 4  # It raises a smaller num_ctx to this many tokens.
RECURRENT_STATES = 25  # It keeps a conversation's state, and 24 checkpoints of it (kvcache/recurrent.go).
# The tokens that a sliding layer keeps in these architectures, whatever its window is (model/models/).
SLIDING_MEMORY = {"gemma4": 4096, "gptoss": 4096, "gpt-oss": 4096}
# These three lists are from fs/ggml/ggml.go and server/sched.go. Each name stands for those that begin with it.
NEW_ENGINE = (
    *("bert", "deepseek2", "deepseekocr", "gemma3", "gemma4", "glm4moelite", "glmocr", "gptoss", "gpt-oss", "laguna"),
    *("lfm2", "llama4", "mistral3", "mllama", "nemotron_h", "nomic-bert", "olmo3", "qwen25vl", "qwen3"),
)
FLASH_BY_DEFAULT = (
    *("gemma3", "gemma4", "glm4moelite", "glmocr", "gptoss", "gpt-oss", "lfm2", "mistral3", "nemotron_h", "olmo3"),
    "qwen3",
)
ONE_SLOT = ("mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotron_h")
# The old engine has a formula for the compute buffer of each of these. For others it takes a share of the cache.
BUDGETED_BY_FORMULA = ("llama", "gemma", "gemma2", "command-r", "qwen2", "phi2", "stablelm", "chatglm")


class Runner:
    """The process that Ollama would start for a model. The options include the context."""

    def __init__(self, shown: Shown, options: Options, environment: Environment) -> None:
        self._shown = shown
        self._environment = environment
        self._options = DEFAULTS | options
        shapes = {each.name: each.shape or [0] for each in shown.tensors or ()}
        self._model = model = Architecture(shown.model_info or {}, shapes.get("token_embd.weight", [0])[-1])
        self._context = options["num_ctx"]
        self._batch = max(1, min(self._options["num_batch"], self._context))
        self._slots = 1 if model.is_embedder or shown.details.family.startswith(ONE_SLOT) else environment.slots
        # The new engine cannot use a projector that has a file of its own.
        wants_new_engine = environment.prefers_new_engine or model.name.startswith(NEW_ENGINE)
        self._is_new = wants_new_engine and not shown.projector_info
        if model.is_embedder and not self._is_new:
            self._batch = self._context

    def describe(self, load: Load, file_bytes: int | None, *, has_neighbours: bool) -> Load:
        """Adds the size and the placement to a load. `has_neighbours` says whether Ollama holds other models."""
        gpu_layers = self._options["num_gpu"]
        is_forced = gpu_layers >= 0
        share = buffers.share_on_gpu(self._model, gpu_layers if is_forced else None)
        cache = self._cache()
        layers_bytes = buffers.weights_on_gpu(file_bytes or 0, self._tensor_bytes()) + cache
        one_layer = layers_bytes // self._model.layers if self._model.layers else 0
        scratch = self._scratch()
        reserve = MINIMUM_FREE_BYTES + self._environment.overhead_bytes
        if not self._is_new:
            # The old engine also keeps the size of one layer free.
            reserve += max(0, self._budgeted_scratch(cache) + one_layer - scratch)
        # With num_gpu it keeps its reserve only as far as it can by dropping its other models.
        if is_forced and not has_neighbours:
            reserve = DEFAULT_RESERVE_BYTES
        return structs.replace(
            load,
            estimate=int(share * layers_bytes) + scratch if file_bytes else None,
            reserve=reserve,
            # Each device has its own compute buffer, and loses a part of a layer, because layers are not cut.
            extra_device_bytes=scratch + one_layer,
            device="cpu" if gpu_layers == 0 and load.device == "gpu" else load.device,
            is_split=share < 1,
            spills=not is_forced,
            max_models=self._environment.max_models,
            gpu_choice="split" if self._environment.spreads else None,
        )

    def _tensor_bytes(self) -> dict[str, int]:
        # A type that is not in the table has fewer bits than any that is.
        return {
            each.name: int(math.prod(each.shape or [0]) * buffers.BITS.get(each.type.lower(), 2) / 8)
            for each in self._shown.tensors or ()
            if not each.name.startswith("blk.")
        }

    def _asks_for_flash(self) -> bool:
        if self._model.is_embedder or self._model.name == "gemma2":
            return False
        if self._environment.flash_attention is None:
            return self._model.name.startswith(FLASH_BY_DEFAULT) and self._model.name != "gemma3n"
        return self._environment.flash_attention

    def _cache(self) -> int:
        # A cache is quantised only together with flash attention.
        cache_type = self._environment.cache_type if self._asks_for_flash() else "f16"
        bits = buffers.BITS.get(cache_type, buffers.BITS["f16"])
        cells = buffers.padded(self._slots * self._context)
        if not self._is_new:
            return buffers.Cache(cells, cells, self._slots, bits, bits).size(self._model)
        memory = SLIDING_MEMORY.get(self._model.name, self._model.window)
        sliding_cells = min(cells, buffers.padded(self._slots * memory + self._batch))
        return buffers.Cache(cells, sliding_cells, self._slots * RECURRENT_STATES, bits, bits).size(self._model)

    def _scratch(self) -> int:
        model = self._model
        if self._is_new:
            has_flash = self._asks_for_flash()
            text = buffers.layer_scratch(model, self._batch, self._slots * self._context, has_flash=has_flash)
            return max(text, buffers.vision_scratch(model, has_flash=has_flash))
        # llama.cpp's library uses flash attention unless it is told not to.
        has_flash = self._environment.flash_attention is not False
        layers = buffers.layer_scratch(model, self._batch, self._context, has_flash=has_flash)
        vision = buffers.vision_scratch(Architecture(self._shown.projector_info or {}), has_flash=has_flash)
        return max(layers, buffers.logits_scratch(model, self._batch)) + vision

    def _budgeted_scratch(self, cache: int) -> int:
        """Returns the compute buffer that the old engine plans for (GraphSize in fs/ggml/ggml.go)."""
        model = self._model
        kv_heads = model.number("attention.head_count_kv") or 1
        if model.name not in BUDGETED_BY_FORMULA:
            return model.heads // kv_heads * cache // 6
        tokens = self._slots * self._context
        scores = buffers.FLOAT_BYTES * self._batch * (4 * model.width + tokens * (model.heads + 1))
        # It plans for a spill too, in which one layer's keys, or the output layer as Q6_K, are copied to the GPU.
        keys = buffers.FLOAT_BYTES * tokens * kv_heads * model.width // (model.heads or 1)
        output = int(model.width * model.vocabulary * buffers.BITS["q6_k"] / 8)
        return max(scores + keys, buffers.logits_scratch(model, self._batch) + output)


def default_context(gpu_bytes: int) -> int:
    return next(context for least, context in DEFAULT_CONTEXTS if gpu_bytes >= least)


def granted_context(shown: Shown, asked: int) -> int:
    """Returns the context that a runner gets when this one is asked for."""
    trained = Architecture(shown.model_info or {}).trained_context
    return max(LEAST_CONTEXT, min(asked, trained or asked))
