"""Rule 6: what an unload really freed, judged by the GPU's own counters."""

from vrammon.policy.ownership import Resident
from vrammon.values.hardware import Measure
from vrammon.values.text import MIB

NOISE_BYTES = 32 * MIB
HOST_NOISE_BYTES = 256 * MIB
# How long the counters must have stopped falling. A driver can take 1.5 s to show freed memory.
QUIET_S, QUIET_WHEN_SHORT_S = 0.15, 2.0
MOST = 0.8


class _Fall:
    """The largest fall of a figure from its highest value so far. Others may be taking memory meanwhile."""

    def __init__(self) -> None:
        self._peak: int | None = None
        self.bytes: int | None = None

    def see(self, value: int | None) -> None:
        if value is not None:
            if self._peak is not None:
                self.bytes = max(self.bytes or 0, self._peak - value)
            self._peak = value if self._peak is None else max(self._peak, value)


class Settlement:
    def __init__(self, resident: Resident, gpu: Measure) -> None:
        self.before = gpu
        self.expected = resident.bytes_on(gpu.card.id)
        self._on_cpu = resident.on_cpu
        self._counters, self._host = _Fall(), _Fall()
        self._last_fall, self._spilled, self._blind = gpu.at, 0, False
        self.delisted = False  # it was seen gone, though it may be back
        self.see(gpu)

    @property
    def freed(self) -> int | None:
        """MemAvailable is the witness only for memory that the counters never showed: a CPU model's, or managed."""
        in_host = self._host.bytes or 0
        unseen = self._on_cpu or (in_host >= HOST_NOISE_BYTES and (self._counters.bytes or 0) < NOISE_BYTES)
        fall = self._host.bytes if unseen else self._counters.bytes
        return None if self._blind and (fall or 0) < NOISE_BYTES else fall

    @property
    def had_effect(self) -> bool:
        return (self.freed or 0) >= min(NOISE_BYTES, max(1, (self.expected or 2 * NOISE_BYTES) // 2))

    def see(self, gpu: Measure) -> None:
        freed = self.freed or 0
        # On a discrete card, what had spilled to GTT moves into the freed VRAM, so both pools count.
        if gpu.gtt and gpu.gtt.used is not None and not gpu.card.unified:
            self._spilled = gpu.gtt.used
        self._blind = gpu.used is None
        self._counters.see(None if gpu.used is None else gpu.used + self._spilled)
        if gpu.available is not None and self.before.limit == "host":
            self._host.see(-gpu.available)
        if (self.freed or 0) - freed > min(NOISE_BYTES, freed // 20):
            self._last_fall = gpu.at

    def is_over(self, gpu: Measure) -> bool:
        complete = self.expected is not None and (self.freed or 0) >= MOST * self.expected
        quiet_s = QUIET_S if complete else QUIET_WHEN_SHORT_S
        return self.delisted and self.had_effect and gpu.at - self._last_fall >= quiet_s
