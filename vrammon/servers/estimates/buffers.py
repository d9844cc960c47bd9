"""The sizes of the buffers that ggml allocates for a model, in bytes."""

from collections.abc import Mapping
from typing import NamedTuple

from vrammon.servers.estimates.architecture import Architecture

FLOAT_BYTES = 4  # Activations and recurrent states are 32-bit floats.
CELL_PADDING = 256  # A cache's length in tokens is rounded up to a multiple of this.
LIVE_ACTIVATIONS = 3  # A gated feed-forward holds the gate, the projection and their product at once.
# The bits that one number takes, with its share of its block's scale, from ggml's src/ggml-common.h.
BITS = {
    "f32": 32.0,
    "f16": 16.0,
    "bf16": 16.0,
    "q8_0": 8.5,
    "q6_k": 6.5625,
    "q5_1": 6.0,
    "q5_0": 5.5,
    "q5_k": 5.5,
    "q4_1": 5.0,
    "q4_0": 4.5,
    "q4_k": 4.5,
    "iq4_nl": 4.5,
    "iq4_xs": 4.25,
    "q3_k": 3.4375,
    "q2_k": 2.625,
}


class Cache(NamedTuple):
    """How a server lays out a model's caches."""

    cells: int  # The tokens that a layer with full attention keeps, for all slots together.
    sliding_cells: int  # The same for a layer with a sliding window.
    states: int  # The copies of the recurrent state.
    key_bits: float = BITS["f16"]
    value_bits: float = BITS["f16"]

    def size(self, model: Architecture) -> int:
        bits = 0.0
        for layer in model.attention_layers():
            cells = self.sliding_cells if layer.slides else self.cells
            bits += cells * (layer.keys * self.key_bits + layer.values * self.value_bits)
        return int(bits / 8) + self.states * model.recurrent_numbers() * FLOAT_BYTES


def padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING


def weights_on_gpu(file_bytes: int, tensors: Mapping[str, int]) -> int:
    """Leaves out the token embeddings, which stay in host RAM unless they also serve as the output layer."""
    if "output.weight" in tensors:
        return max(0, file_bytes - tensors.get("token_embd.weight", 0))
    return file_bytes


def share_on_gpu(model: Architecture, gpu_layers: int | None) -> float:
    """Returns the share of the layers that a server puts on the GPU when it is told how many."""
    if gpu_layers is None or gpu_layers >= model.layers:
        return 1.0
    return gpu_layers / model.layers


def layer_scratch(model: Architecture, batch: int, context: int, *, has_flash: bool) -> int:
    """Returns the compute buffer that a batch of tokens needs to pass through the layers."""
    if not model.layers:
        return 0
    activations = LIVE_ACTIVATIONS * (model.widest_activation() + model.width)
    # There is a mask over the context. Without flash attention, each head's scores are as large again.
    masks = 1 if has_flash else 1 + model.heads
    attended = batch if model.is_encoder else context
    return FLOAT_BYTES * batch * (activations + masks * attended)


def logits_scratch(model: Architecture, batch: int) -> int:
    """Returns the compute buffer that llama.cpp reserves for the logits of a whole batch."""
    return 0 if model.is_encoder else FLOAT_BYTES * batch * (model.vocabulary + model.width)


def vision_scratch(model: Architecture, *, has_flash: bool) -> int:
    """Returns the compute buffer for one image, or 0 if the metadata describes no vision encoder."""
    patches = (model.number("vision.image_size") // (model.number("vision.patch_size") or 1)) ** 2
    activations = model.number("vision.feed_forward_length") + LIVE_ACTIVATIONS * model.number(
        "vision.embedding_length"
    )
    scores = 0 if has_flash else patches * model.number("vision.attention.head_count")
    return FLOAT_BYTES * patches * (activations + scores)
