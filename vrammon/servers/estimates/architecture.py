"""A model's dimensions, and what each of its layers remembers, from the keys of its GGUF metadata."""

from collections.abc import Mapping
from typing import NamedTuple

MOST_LAYERS = 1024  # Twice llama.cpp's own limit.
# Every Nth layer attends to the whole context, and the others to a window. These architectures leave N out of their
# files, and llama.cpp has it in src/models/. Another that names a window but no pattern gets a full cache.
FULL_ATTENTION_PERIODS = {
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gemma4": 6,
    "gpt-oss": 2,
    "gptoss": 2,
    "cohere2": 4,
    "exaone4": 4,
    "olmo2": 4,
    "olmo3": 4,
}


class Attention(NamedTuple):
    """A layer that has a KV cache. It keeps this many numbers for each token."""

    keys: int
    values: int
    slides: bool


class Architecture:
    """Every figure is 0 where the metadata lacks it, or has something that is no such figure."""

    def __init__(self, metadata: Mapping[str, object], vocabulary: int = 0) -> None:
        self._metadata = metadata
        self.name = str(metadata.get("general.architecture"))
        self.vocabulary = vocabulary or self.number("vocab_size")
        self.layers = min(self.number("block_count"), MOST_LAYERS)
        self.width = self.number("embedding_length")
        self.heads = self.number("attention.head_count")
        self.window = self.number("attention.sliding_window")
        self.trained_context = self.number("context_length")
        self.is_embedder = self.get("pooling_type") is not None
        # An encoder, such as BERT, sees its whole input at once, and keeps no cache.
        self.is_encoder = self.get("attention.causal") is False

    def get(self, key: str) -> object:
        return self._metadata.get(f"{self.name}.{key}")

    def number(self, key: str, layer: int | None = None) -> int:
        """Returns a figure. Where there is one for each layer, it is that layer's, or else the largest."""
        value = self.get(key)
        if not isinstance(value, list):
            return _figure(value)
        if layer is not None and layer < len(value):
            return _figure(value[layer])
        return max(map(_figure, value), default=0)

    def attention_layers(self) -> list[Attention]:
        # The last layers may borrow the cache of earlier ones, or serve only to predict further tokens.
        borrowing = self.number("attention.shared_kv_layers") + self.number("nextn_predict_layers")
        return [self._attention(layer) for layer in range(self.layers - borrowing) if self._kv_heads(layer)]

    def recurrent_numbers(self) -> int:
        """Returns how many numbers the recurrent layers keep for one conversation, whatever its length."""
        inner = self.number("ssm.inner_size")
        state = self.number("ssm.state_size")
        channels = inner + 2 * self.number("ssm.group_count") * state
        convolution = max(0, self.number("ssm.conv_kernel") - 1) * channels
        short_convolution = max(0, self.number("shortconv.l_cache") - 1) * self.width
        recurrent_layers = sum(map(self._is_recurrent, range(self.layers)))
        return recurrent_layers * (inner * state + convolution + short_convolution)

    def widest_activation(self) -> int:
        """Returns the most numbers that one step of a layer gives for a token."""
        expert = max(self.number("expert_feed_forward_length"), self.width)
        queries = self.heads * self._head_length("key", slides=False)
        return max(self.number("feed_forward_length"), self.number("expert_used_count") * expert, queries)

    def _kv_heads(self, layer: int) -> int:
        interval = self.number("full_attention_interval")
        if self.is_encoder or (interval and (layer + 1) % interval):
            return 0
        if self.get("attention.head_count_kv") is None:
            return self.number("attention.head_count", layer)
        return self.number("attention.head_count_kv", layer)

    def _is_recurrent(self, layer: int) -> bool:
        # In Nemotron-H each layer has one job, and one with a feed-forward length does nothing else.
        only_feeds_forward = self.name.startswith("nemotron_h") and self.number("feed_forward_length", layer)
        return not (self._kv_heads(layer) or only_feeds_forward)

    def _attention(self, layer: int) -> Attention:
        heads = self._kv_heads(layer)
        slides = self._slides(layer)
        return Attention(heads * self._head_length("key", slides), heads * self._head_length("value", slides), slides)

    def _slides(self, layer: int) -> bool:
        if not self.window:
            return False
        key = "attention.sliding_window_pattern"
        if isinstance(self.get(key), list):
            return bool(self.number(key, layer))
        period = self.number(key) or FULL_ATTENTION_PERIODS.get(self.name, 1)
        return (layer + 1) % period != 0

    def _head_length(self, part: str, slides: bool) -> int:
        if slides and (length := self.number(f"attention.{part}_length_swa")):
            return length
        return self.number(f"attention.{part}_length") or self.width // (self.heads or 1)


def _figure(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 2**32 else 0
