"""Sparse GGUF files with the tensor shapes of well-known models, and weights of zero.

To add a model, add a line to `SHAPES`. To add an architecture, make a subclass of `Shape` that overrides what differs.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import ClassVar

import gguf
import numpy as np

F32 = gguf.GGMLQuantizationType.F32
F16 = gguf.GGMLQuantizationType.F16
Q4_K = gguf.GGMLQuantizationType.Q4_K
Q6_K = gguf.GGMLQuantizationType.Q6_K
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


@dataclass(frozen=True)
class Shape:
    """A dense transformer, quantised as Q4_K_M. A tensor is given as its type and then its dimensions."""

    architecture: ClassVar[str]
    pre_tokenizer: ClassVar[str]

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_length: int
    vocabulary: int
    context: int
    tied_output: bool = True

    def add_metadata(self, writer):
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads_in_file())
        writer.add_key_length(self.head_length)
        writer.add_value_length(self.head_length)
        writer.add_rope_freq_base(500000.0)
        writer.add_layer_norm_rms_eps(1e-5)

    def kv_heads_in_file(self):
        return self.kv_heads

    def add_tokenizer(self, writer):
        """Adds a byte-level BPE tokenizer, in which each byte is written as a printable character."""
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        byte_tokens = [chr(code) for code in (*printable, *range(256, 324))]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_merges(["a b"])
        self.add_tokens(writer, [*SPECIAL_TOKENS, *byte_tokens, "ab"], [gguf.TokenType.CONTROL] * 3)

    def add_tokens(self, writer, tokens, types):
        """Fills the vocabulary up with plain text, because its size decides the size of the compute buffer."""
        writer.add_token_list(tokens + [f"t{number}" for number in range(self.vocabulary - len(tokens))])
        types = types + [gguf.TokenType.NORMAL] * (self.vocabulary - len(types))
        writer.add_token_types([int(each) for each in types])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    def tensors(self):
        tensors = {
            "token_embd.weight": (Q6_K if self.tied_output else Q4_K, self.vocabulary, self.width),
            "output_norm.weight": (F32, self.width),
        }
        if not self.tied_output:
            tensors["output.weight"] = (Q6_K, self.vocabulary, self.width)
        for layer in range(self.layers):
            tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in self.layer_tensors(layer).items()}
        return tensors

    def layer_tensors(self, layer):
        # Q4_K_M gives more bits to two of the tensors in half of the layers.
        finer = Q6_K if layer % 2 else Q4_K
        return {
            "attn_norm.weight": (F32, self.width),
            "ffn_norm.weight": (F32, self.width),
            "attn_q.weight": (Q4_K, self.heads * self.head_length, self.width),
            "attn_k.weight": (Q4_K, self.kv_heads * self.head_length, self.width),
            "attn_v.weight": (finer, self.kv_heads * self.head_length, self.width),
            "attn_output.weight": (Q4_K, self.width, self.heads * self.head_length),
            "ffn_gate.weight": (Q4_K, self.feed_forward, self.width),
            "ffn_up.weight": (Q4_K, self.feed_forward, self.width),
            "ffn_down.weight": (finer, self.width, self.feed_forward),
        }


class Llama(Shape):
    """Ollama runs this architecture in its old engine, and the others in its new one."""

    architecture = "llama"
    pre_tokenizer = "llama-bpe"


class Qwen3(Shape):
    architecture = "qwen3"
    pre_tokenizer = "qwen2"

    def layer_tensors(self, layer):
        return super().layer_tensors(layer) | {
            "attn_q_norm.weight": (F32, self.head_length),
            "attn_k_norm.weight": (F32, self.head_length),
        }


class Gemma3(Shape):
    """Five layers in six attend only to a sliding window."""

    architecture = "gemma3"

    def add_metadata(self, writer):
        super().add_metadata(writer)
        writer.add_sliding_window(1024)

    def add_tokenizer(self, writer):
        """Adds a SentencePiece tokenizer."""
        kind = gguf.TokenType
        tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([0.0] * self.vocabulary)
        self.add_tokens(writer, tokens, [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256)

    def layer_tensors(self, layer):
        return super().layer_tensors(layer) | {
            "attn_q_norm.weight": (F32, self.head_length),
            "attn_k_norm.weight": (F32, self.head_length),
            "post_attention_norm.weight": (F32, self.width),
            "post_ffw_norm.weight": (F32, self.width),
        }


class Gemma4(Gemma3):
    """Its file says which layers slide. Those have more KV heads than the others, and shorter ones."""

    architecture = "gemma4"
    sliding_kv_heads = 16
    sliding_head_length = 256

    def slides(self, layer):
        return (layer + 1) % 6 != 0

    def add_metadata(self, writer):
        super().add_metadata(writer)
        writer.add_sliding_window_pattern([self.slides(layer) for layer in range(self.layers)])
        writer.add_embedding_length_per_layer_input(0)
        for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
            writer.add_uint32(f"{self.architecture}.{key}", self.sliding_head_length)

    def kv_heads_in_file(self):
        return [self.sliding_kv_heads if self.slides(layer) else self.kv_heads for layer in range(self.layers)]

    def tensors(self):
        return super().tensors() | {"rope_freqs.weight": (F32, self.head_length // 2)}

    def layer_tensors(self, layer):
        shape = self
        if self.slides(layer):
            shape = replace(self, kv_heads=self.sliding_kv_heads, head_length=self.sliding_head_length)
        return Gemma3.layer_tensors(shape, layer)


class Qwen3Moe(Qwen3):
    """A mixture of experts. `feed_forward` is the width of one expert."""

    architecture = "qwen3moe"
    experts = 128
    experts_used = 8

    def add_metadata(self, writer):
        super().add_metadata(writer)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.experts_used)
        writer.add_expert_feed_forward_length(self.feed_forward)

    def layer_tensors(self, layer):
        tensors = super().layer_tensors(layer)
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            kind, *dimensions = tensors.pop(f"{name}.weight")
            tensors[f"{name}_exps.weight"] = (kind, self.experts, *dimensions)
        return tensors | {"ffn_gate_inp.weight": (F32, self.experts, self.width)}


class Qwen35(Qwen3):
    """A hybrid. Every fourth layer attends, and the others keep a recurrent state of a fixed size."""

    architecture = "qwen35"
    interval = 4
    kernel = 4
    state = 128
    key_heads = 16

    @property
    def value_heads(self):
        return 2 * self.heads

    def add_metadata(self, writer):
        super().add_metadata(writer)
        writer.add_uint32(f"{self.architecture}.full_attention_interval", self.interval)
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(self.kernel)
        writer.add_ssm_state_size(self.state)
        writer.add_ssm_group_count(self.key_heads)
        writer.add_ssm_time_step_rank(self.value_heads)
        writer.add_ssm_inner_size(self.value_heads * self.state)

    def layer_tensors(self, layer):
        tensors = super().layer_tensors(layer)
        tensors["post_attention_norm.weight"] = tensors.pop("ffn_norm.weight")
        if (layer + 1) % self.interval == 0:
            # The query comes with a gate of the same size.
            return tensors | {"attn_q.weight": (Q4_K, 2 * self.heads * self.head_length, self.width)}
        values = self.value_heads * self.state
        channels = 2 * self.key_heads * self.state + values
        return without_attention(tensors) | {
            "attn_qkv.weight": (Q6_K, channels, self.width),
            "attn_gate.weight": (Q4_K, values, self.width),
            "ssm_conv1d.weight": (F32, channels, self.kernel),
            "ssm_dt.bias": (F32, self.value_heads),
            "ssm_a": (F32, self.value_heads),
            "ssm_beta.weight": (Q4_K, self.value_heads, self.width),
            "ssm_alpha.weight": (Q4_K, self.value_heads, self.width),
            "ssm_norm.weight": (F32, self.state),
            "ssm_out.weight": (Q4_K, self.width, values),
        }


class Lfm2(Qwen3):
    """A hybrid whose file gives the KV heads of each layer. A layer with none is a short convolution."""

    architecture = "lfm2"
    pre_tokenizer = "lfm2"
    attending_layers = (2, 5, 8, 10, 12, 14)
    kernel = 3

    def add_metadata(self, writer):
        super().add_metadata(writer)
        writer.add_shortconv_l_cache(self.kernel)

    def kv_heads_in_file(self):
        return [self.kv_heads * (layer in self.attending_layers) for layer in range(self.layers)]

    def tensors(self):
        tensors = super().tensors()
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        return tensors

    def layer_tensors(self, layer):
        tensors = super().layer_tensors(layer)
        if layer in self.attending_layers:
            return tensors
        return without_attention(tensors) | {
            "shortconv.conv.weight": (F32, self.width, self.kernel),
            "shortconv.in_proj.weight": (Q4_K, 3 * self.width, self.width),
            "shortconv.out_proj.weight": (Q4_K, self.width, self.width),
        }


@dataclass(frozen=True)
class Siglip:
    """Gemma 3's vision projector, which llama.cpp loads from a file of its own."""

    architecture = "clip"
    layers = 27
    width = 1152
    feed_forward = 4304
    image = 896
    patch = 14

    text_width: int

    def add_metadata(self, writer):
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("gemma3")
        writer.add_vision_image_size(self.image)
        writer.add_vision_patch_size(self.patch)
        writer.add_vision_embedding_length(self.width)
        writer.add_vision_feed_forward_length(self.feed_forward)
        writer.add_vision_projection_dim(self.text_width)
        writer.add_vision_block_count(self.layers)
        writer.add_vision_head_count(16)
        writer.add_vision_attention_layernorm_eps(1e-6)
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)

    def add_tokenizer(self, writer):
        """A projector has none."""

    def tensors(self):
        tensors = {
            "mm.input_projection.weight": (F16, self.width, self.text_width),
            "mm.soft_emb_norm.weight": (F32, self.width),
            "v.patch_embd.weight": (F16, self.width, 3, self.patch, self.patch),
            "v.position_embd.weight": (F32, (self.image // self.patch) ** 2, self.width),
        }
        layer_tensors = {
            **{f"attn_{part}": (F16, self.width, self.width) for part in ("q", "k", "v", "out")},
            **dict.fromkeys(("ln1", "ln2"), (F32, self.width)),
            "ffn_up": (F16, self.feed_forward, self.width),
            "ffn_down": (F16, self.width, self.feed_forward),
        }
        for layer in range(self.layers):
            tensors |= {f"v.blk.{layer}.{name}.weight": tensor for name, tensor in layer_tensors.items()}
        return tensors


def without_attention(tensors):
    prefixes = ("attn_q", "attn_k", "attn_v", "attn_output")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


SHAPES = {
    # The figures are: layers, width, feed-forward, heads, KV heads, head length, vocabulary and context.
    "llama-1b": Llama(16, 2048, 8192, 32, 8, 64, 128256, 131072),
    "llama-3b": Llama(28, 3072, 8192, 24, 8, 128, 128256, 131072),
    "llama-8b": Llama(32, 4096, 14336, 32, 8, 128, 128256, 131072, tied_output=False),
    "qwen3-06b": Qwen3(28, 1024, 3072, 16, 8, 128, 151936, 40960),
    "qwen3-4b": Qwen3(36, 2560, 9728, 32, 8, 128, 151936, 40960),
    "qwen3-8b": Qwen3(36, 4096, 12288, 32, 8, 128, 151936, 40960, tied_output=False),
    "gemma3-4b": Gemma3(34, 2560, 10240, 8, 4, 256, 262144, 131072),
    "qwen35-4b": Qwen35(32, 2560, 9216, 16, 4, 256, 248320, 262144),
    "lfm2-1b": Lfm2(16, 2048, 8192, 32, 8, 64, 65536, 128000),
    # These have the layers of Qwen3 30B and Gemma 4 31B, but fewer of them, because a load reads the whole file.
    "qwen3-moe": Qwen3Moe(6, 2048, 768, 32, 4, 128, 151936, 40960, tied_output=False),
    "gemma4-cut": Gemma4(6, 5376, 21504, 32, 4, 512, 262144, 262144),
    # These imitate no real model, and load for a tenth of the CPU time: the vocabulary and the weights are small.
    # The name gives the size of the KV cache at a context of 4096, which is most of what each takes.
    "quick-1g": Qwen3(4, 256, 256, 128, 128, 128, 2048, 40960),
    "quick-2g": Qwen3(8, 256, 256, 128, 128, 128, 2048, 40960),
    "quick-3g": Qwen3(12, 256, 256, 128, 128, 128, 2048, 40960),
}


def write(path, shape):
    """Writes the header, and leaves a hole in the file where the weights would be."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_name(path.stem)
    shape.add_metadata(writer)
    shape.add_tokenizer(writer)
    weight_bytes = 0
    for name, (kind, *dimensions) in shape.tensors().items():
        block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(dimensions) // block_length * block_bytes
        writer.add_tensor_info(name, dimensions, np.float32, size, kind)
        weight_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + weight_bytes)
