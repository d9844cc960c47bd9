"""What llama.cpp takes for a model, and what it must see free. The figures follow build 9222."""

from msgspec import structs

from vrammon.servers.estimates import buffers, gguf
from vrammon.servers.estimates.architecture import Architecture
from vrammon.servers.llamacpp.arguments import Arguments
from vrammon.servers.llamacpp.files import Files
from vrammon.values.models import DEFAULT_RESERVE_BYTES, Load
from vrammon.values.text import MIB

# These are the defaults in `llama-server --help`.
FIT_TARGET_BYTES = 1024 * MIB  # What --fit leaves free on each device.
FIT_CONTEXT = 4096  # The tokens to which --fit cuts an unset context, before it moves layers to the CPU.
BATCH = 2048
MICRO_BATCH = 512
AUTOMATIC_SLOTS = 4  # Without --parallel it has this many, and they share one cache.


def describe(name: str, arguments: Arguments, files: Files | None) -> Load:
    """Returns the load that these arguments ask for. Without its files, it has no estimate."""
    spills = _may_move_layers(arguments)
    ordinals = arguments.ordinals
    load = Load(
        name,
        variant=arguments.variant,
        device=arguments.device,
        is_split=_splits_tensors(arguments),
        is_elastic=_fits(arguments) and arguments.number("CTX_SIZE") is None,
        ordinals=ordinals,
        gpu_choice="fixed" if len(ordinals) == 1 else None,
        spills=spills,
        reserve=_fit_target(arguments) if spills else DEFAULT_RESERVE_BYTES,
    )
    if files is None:
        return load
    model = Architecture(files.model.metadata, files.model.vocabulary)
    context = _context(model, arguments)
    share = buffers.share_on_gpu(model, arguments.number("N_GPU_LAYERS"))
    cpu_experts = _experts_on_cpu(files.model, arguments)
    layers_bytes = _weights(files.model) - sum(cpu_experts) + _cache(model, context, arguments)
    # The output layer is the first that it puts on the GPU.
    output_bytes = files.model.tensors.get("output.weight") or files.model.tensors.get("token_embd.weight", 0)
    estimate = output_bytes + int(share * (layers_bytes - output_bytes))
    # For a long prompt, the experts of one layer at a time are copied to the GPU.
    estimate += _scratch(model, context, arguments, copied_bytes=max(cpu_experts, default=0))
    estimate += _draft(files.draft, context, arguments) + _projector(files.projector, arguments)
    # The dry run of --fit really allocates the recurrent state, so it sees that much less memory free.
    state_bytes = _slots(arguments) * model.recurrent_numbers() * buffers.FLOAT_BYTES
    # Each device has its own compute buffer, and loses a part of a layer, because layers are not cut.
    one_layer = layers_bytes // model.layers if model.layers else 0
    return structs.replace(
        load,
        estimate=estimate,
        reserve=_fit_target(arguments) + state_bytes if spills else load.reserve,
        is_split=load.is_split or share < 1,
        is_elastic=load.is_elastic and not model.is_encoder and context != model.trained_context,
        extra_device_bytes=_layer_scratch(model, context, arguments) + one_layer,
        layer_bytes=one_layer,
    )


def _fits(arguments: Arguments) -> bool:
    return not arguments.is_off("FIT") and arguments.text("SPLIT_MODE") != "tensor"


def _may_move_layers(arguments: Arguments) -> bool:
    """Whether --fit may move layers to the CPU. It gives up where the user has placed anything (common/fit.cpp)."""
    placed = (
        arguments.text("N_GPU_LAYERS") not in ("", "auto", "-1"),
        arguments.text("OVERRIDE_TENSOR"),
        arguments.switch("CPU_MOE"),
        arguments.number("N_CPU_MOE"),
        len(arguments.items("TENSOR_SPLIT")) > 1,
    )
    return _fits(arguments) and not any(placed)


def _fit_target(arguments: Arguments) -> int:
    targets = [int(each) * MIB for each in arguments.items("FIT_TARGET") if each.isdecimal() and len(each) < 9]
    return max(targets, default=FIT_TARGET_BYTES)


def _splits_tensors(arguments: Arguments) -> bool:
    elsewhere = (
        arguments.text("OVERRIDE_TENSOR"),
        arguments.text("RPC"),
        arguments.switch("CPU_MOE"),
        arguments.number("N_CPU_MOE"),
        not arguments.switch("KV_OFFLOAD", default=True),
    )
    return any(elsewhere)


def _context(model: Architecture, arguments: Arguments) -> int:
    """Returns the tokens of all slots together. Where --fit chooses them, it is the fewest that it would."""
    asked = arguments.number("CTX_SIZE")
    if asked is None and _fits(arguments):
        return min(arguments.number("FIT_CTX") or FIT_CONTEXT, model.trained_context or FIT_CONTEXT)
    return asked or model.trained_context


def _slots(arguments: Arguments) -> int:
    return arguments.number("N_PARALLEL") or AUTOMATIC_SLOTS


def _streams(arguments: Arguments) -> int:
    """Returns into how many separate caches the context is divided."""
    slots = arguments.number("N_PARALLEL")
    return 1 if not slots or arguments.switch("KV_UNIFIED") else slots


def _batch(arguments: Arguments, context: int) -> int:
    return min(arguments.number("UBATCH") or MICRO_BATCH, arguments.number("BATCH") or BATCH, context)


def _weights(file: gguf.Header) -> int:
    # Gemma 3n and the small Gemma 4 have a second table of embeddings, which also stays in host RAM.
    return buffers.weights_on_gpu(file.size, file.tensors) - file.tensors.get("per_layer_token_embd.weight", 0)


def _experts_on_cpu(file: gguf.Header, arguments: Arguments) -> list[int]:
    """Returns the bytes of each layer's experts that the arguments keep in host RAM."""
    cpu_layers = arguments.number("N_CPU_MOE") or 0
    return [size for layer, size in file.expert_bytes.items() if arguments.switch("CPU_MOE") or layer < cpu_layers]


def _cache(model: Architecture, context: int, arguments: Arguments, prefix: str = "") -> int:
    if not arguments.switch("KV_OFFLOAD", default=True):
        return 0
    streams = _streams(arguments)
    cells = buffers.padded(context // streams)
    windows = buffers.padded(model.window * (_slots(arguments) // streams) + _batch(arguments, context))
    sliding_cells = cells if arguments.switch("SWA_FULL") else min(cells, windows)
    key_bits = buffers.BITS.get(arguments.text(f"{prefix}CACHE_TYPE_K"), buffers.BITS["f16"])
    value_bits = buffers.BITS.get(arguments.text(f"{prefix}CACHE_TYPE_V"), buffers.BITS["f16"])
    # With latent attention, the values are a part of the keys.
    if model.number("attention.key_length_mla"):
        value_bits = 0
    return buffers.Cache(streams * cells, streams * sliding_cells, _slots(arguments), key_bits, value_bits).size(model)


def _layer_scratch(model: Architecture, context: int, arguments: Arguments) -> int:
    has_flash = not arguments.is_off("FLASH_ATTN")
    return buffers.layer_scratch(model, _batch(arguments, context), context // _streams(arguments), has_flash=has_flash)


def _scratch(model: Architecture, context: int, arguments: Arguments, copied_bytes: int = 0) -> int:
    """Returns the compute buffer, which the layers and the logits use one after the other."""
    layers = _layer_scratch(model, context, arguments) + copied_bytes
    return max(layers, buffers.logits_scratch(model, _batch(arguments, context)))


def _draft(file: gguf.Header | None, context: int, arguments: Arguments) -> int:
    if file is None or arguments.number("N_GPU_LAYERS_DRAFT") == 0 or arguments.text("SPEC_DRAFT_DEVICE") == "none":
        return 0
    model = Architecture(file.metadata, file.vocabulary)
    cache = _cache(model, context, arguments, prefix="SPEC_DRAFT_")
    return _weights(file) + cache + _scratch(model, context, arguments)


def _projector(file: gguf.Header | None, arguments: Arguments) -> int:
    if file is None or not arguments.switch("MMPROJ_OFFLOAD", default=True):
        return 0
    return file.size + buffers.vision_scratch(Architecture(file.metadata), has_flash=not arguments.is_off("FLASH_ATTN"))
