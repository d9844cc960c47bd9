"""The options with which llama.cpp's router starts a model's process, as `llama-server --help` lists them."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from zlib import crc32

from vrammon.values.models import Placement

# Each option's spellings, by the name of its variable without LLAMA_ARG_.
OPTIONS = {
    "PORT": ("--port",),
    "MODEL": ("--model", "-m"),
    "HF_REPO": ("--hf-repo", "-hf", "-hfr"),
    "HF_FILE": ("--hf-file", "-hff"),
    "CTX_SIZE": ("--ctx-size", "-c"),
    "BATCH": ("--batch-size", "-b"),
    "UBATCH": ("--ubatch-size", "-ub"),
    "N_PARALLEL": ("--parallel", "-np"),
    "FLASH_ATTN": ("--flash-attn", "-fa"),
    "CACHE_TYPE_K": ("--cache-type-k", "-ctk"),
    "CACHE_TYPE_V": ("--cache-type-v", "-ctv"),
    "N_GPU_LAYERS": ("--n-gpu-layers", "--gpu-layers", "-ngl"),
    "N_CPU_MOE": ("--n-cpu-moe", "-ncmoe"),
    "OVERRIDE_TENSOR": ("--override-tensor", "-ot"),
    "RPC": ("--rpc",),
    "DEVICE": ("--device", "-dev"),
    "SPLIT_MODE": ("--split-mode", "-sm"),
    "TENSOR_SPLIT": ("--tensor-split", "-ts"),
    "MAIN_GPU": ("--main-gpu", "-mg"),
    "FIT": ("--fit", "-fit"),
    "FIT_TARGET": ("--fit-target", "-fitt"),
    "FIT_CTX": ("--fit-ctx", "-fitc"),
    "MMPROJ": ("--mmproj", "-mm"),
    "SPEC_DRAFT_MODEL": ("--model-draft", "--spec-draft-model", "-md"),
    "SPEC_DRAFT_HF_REPO": ("--hf-repo-draft", "--spec-draft-hf", "-hfd", "-hfrd"),
    "SPEC_DRAFT_CACHE_TYPE_K": ("--cache-type-k-draft", "--spec-draft-type-k", "-ctkd"),
    "SPEC_DRAFT_CACHE_TYPE_V": ("--cache-type-v-draft", "--spec-draft-type-v", "-ctvd"),
    "SPEC_DRAFT_DEVICE": ("--device-draft", "--spec-draft-device", "-devd"),
    "N_GPU_LAYERS_DRAFT": ("--n-gpu-layers-draft", "--gpu-layers-draft", "--spec-draft-ngl", "-ngld"),
}
# The spellings that turn each switch on, and those that turn it off.
SWITCHES = {
    "SWA_FULL": (("--swa-full",), ()),
    "CPU_MOE": (("--cpu-moe", "-cmoe"), ()),
    "KV_UNIFIED": (("--kv-unified", "-kvu"), ("--no-kv-unified", "-no-kvu")),
    "KV_OFFLOAD": (("--kv-offload", "-kvo"), ("--no-kv-offload", "-nkvo")),
    "MMPROJ_AUTO": (("--mmproj-auto",), ("--no-mmproj-auto", "--no-mmproj")),
    "MMPROJ_OFFLOAD": (("--mmproj-offload",), ("--no-mmproj-offload",)),
}
VARIABLES = "|".join(f"LLAMA_ARG_{name}" for name in (*OPTIONS, *SWITCHES))
OFF = ("off", "disabled", "false", "0")


class Arguments:
    """A command line, and the router's environment, which a model's process inherits."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._words = words
        self._environment = environment or {}

    def text(self, name: str) -> str:
        values = [value for word, value in pairwise(self._words) if word in OPTIONS[name]]
        return values[-1] if values else self._variable(name)

    def number(self, name: str) -> int | None:
        """Returns None for an option that is unset, negative or a word."""
        text = self.text(name)
        return int(text) if re.fullmatch("[0-9]{1,9}", text) else None

    def items(self, name: str) -> list[str]:
        return re.findall(r"[^,/\s]+", self.text(name))

    def is_off(self, name: str) -> bool:
        return self.text(name) in OFF

    def switch(self, name: str, *, default: bool = False) -> bool:
        on, off = SWITCHES[name]
        for word in reversed(self._words):
            if word in on or word in off:
                return word in on
        return self._variable(name) not in OFF if self._variable(name) else default

    @property
    def device(self) -> Placement:
        return "cpu" if self.number("N_GPU_LAYERS") == 0 or self.text("DEVICE") == "none" else "gpu"

    @property
    def variant(self) -> str:
        """Returns a digest of the command line, without its key, and without the port, which is new at every load."""
        kept = (word for before, word in pairwise(["", *self._words]) if before not in ("--port", "--api-key"))
        return f"{crc32(' '.join(kept).encode(errors='replace')):08x}"

    @property
    def ordinals(self) -> tuple[int, ...]:
        """Returns the devices that the model is confined to, or nothing if it may use them all."""
        named = [int(match[0]) for name in self.items("DEVICE") if (match := re.search("[0-9]{1,3}$", name))]
        # --main-gpu and --tensor-split count among the devices that --device names.
        if self.text("SPLIT_MODE") == "none":
            places = [self.number("MAIN_GPU") or 0]
        else:
            places = [place for place, share in enumerate(self.items("TENSOR_SPLIT")) if share.strip("0.")]
        if not named:
            return tuple(places)
        return tuple(named[place] for place in places if place < len(named)) or tuple(named)

    def _variable(self, name: str) -> str:
        return self._environment.get(f"LLAMA_ARG_{name}", "")
