"""Advice about memory: before a launch, and after vLLM has failed for lack of it."""

from collections.abc import Sequence
from typing import NamedTuple

from vrammon.values.launches import Grant
from vrammon.values.text import MIB, size_text

ROOMY_SHARE = 0.9
CONTEXT_BYTES = 512 * MIB  # an allowance for what a runtime takes before vLLM looks at free memory
FLAG = "--gpu-memory-utilization"
MAKE_ROOM = "free memory first with `vrammon exec --need SIZE`"
STARTED = (b"Application startup complete", b"Starting vLLM server on", b"Starting vLLM API server")


class Failure(NamedTuple):
    fragments: tuple[bytes, ...]
    advice: str
    gives_fraction: bool = True


# The most specific first: vLLM often prints PyTorch's own error as well.
FAILURES = (
    Failure(
        (b"on startup is less than",),
        f"vLLM asked for a larger share of the GPU than is free. Lower {FLAG}, or {MAKE_ROOM}.",
    ),
    Failure(
        (b"No available memory for the cache blocks",),
        f"The weights left no room for the KV cache within vLLM's share. Raise {FLAG}, or use a smaller model.",
    ),
    Failure(
        (b"To serve at least one request with the model",),
        f"The KV cache is too small for one full-length request. Raise {FLAG}, or shorten --max-model-len.",
    ),
    Failure(
        (b"out of memory occurred when warming up",),
        f"Warm-up needs memory outside vLLM's share. Lower {FLAG} or --max-num-seqs.",
        gives_fraction=False,
    ),
    Failure(
        (b"Failed to load model - not enough GPU memory",),
        f"The weights do not fit. Use a smaller or quantized model, raise --tensor-parallel-size, or {MAKE_ROOM}.",
        gives_fraction=False,
    ),
    Failure(
        (b"Error in memory profiling",),
        "Another process freed GPU memory while vLLM was measuring it. Start it again once the GPU is steady.",
        gives_fraction=False,
    ),
    Failure(
        (b"HIP out of memory", b"CUDA out of memory", b"torch.OutOfMemoryError"),
        f"PyTorch ran out of GPU memory. Lower {FLAG}, --max-num-seqs or --max-model-len, or {MAKE_ROOM}.",
    ),
)
LONGEST_FRAGMENT = max(len(fragment) for failure in FAILURES for fragment in (*failure.fragments, *STARTED))


def largest_fraction(grants: Sequence[Grant], spare: int = 0) -> float:
    """Rounded down to a hundredth, for the fullest of the devices."""
    return max(0, min(100, *(100 * (grant.available - spare) // max(1, grant.total) for grant in grants))) / 100


def fraction_advice(grants: Sequence[Grant]) -> str:
    largest, safer = largest_fraction(grants), largest_fraction(grants, CONTEXT_BYTES)
    reserves = "vLLM reserves a share of total memory, not of free memory."
    if not safer:
        return f"{reserves} No {FLAG} fits now; {MAKE_ROOM}."
    margin = f" ({safer:.2f} leaves room for the runtime's own context)" if safer < largest else ""
    return f"{reserves} The largest that fits in what is available is {FLAG} {largest:.2f}{margin}."


def before_launch(grants: Sequence[Grant], engine: str | None) -> list[str]:
    lines = [
        f"Low memory: device {grant.device.index} ({grant.device.gpu}) has "
        f"{size_text(grant.available)} of {size_text(grant.total)} available."
        for grant in grants
        if grant.available < ROOMY_SHARE * grant.total
    ]
    # vLLM's default share is 92%, so it can fail on a GPU that is more than 90% free.
    needs_fraction = engine == "vllm" and (lines or largest_fraction(grants, CONTEXT_BYTES) < 0.92)
    return [*lines, fraction_advice(grants)] if needs_fraction else lines


class Output:
    """Looks through a command's output as it passes, and keeps none of it."""

    def __init__(self) -> None:
        self.started = False
        self._seen: set[Failure] = set()
        self._tails: dict[int, bytes] = {}

    def feed(self, stream: int, chunk: bytes) -> None:
        window = self._tails.get(stream, b"") + chunk
        self._tails[stream] = window[-LONGEST_FRAGMENT:]
        self.started = self.started or any(mark in window for mark in STARTED)
        self._seen.update(failure for failure in FAILURES if any(fragment in window for fragment in failure.fragments))

    @property
    def failure(self) -> Failure | None:
        return next((failure for failure in FAILURES if failure in self._seen), None)


def after_failure(failure: Failure, grants: Sequence[Grant]) -> list[str]:
    return [failure.advice, fraction_advice(grants)] if failure.gives_fraction else [failure.advice]
