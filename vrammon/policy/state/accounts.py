"""One eviction's account: what it really freed, judged by the GPU's own counters."""

from collections.abc import Mapping

from vrammon.policy.gpus.tracker import MOST, QUIET_S, RELEASE_S
from vrammon.policy.state.ownership import Place
from vrammon.values.hardware import Measure
from vrammon.values.text import MIB

NOISE_BYTES = 32 * MIB
HOST_NOISE_BYTES = 256 * MIB


class _Fall:
    """The largest fall of a figure from its highest value so far. Others may be taking memory meanwhile."""

    def __init__(self) -> None:
        self._peak: int | None = None
        self.bytes = 0

    def see(self, value: int) -> None:
        self._peak = value if self._peak is None else max(self._peak, value)
        self.bytes = max(self.bytes, self._peak - value)


class Account:
    def __init__(self, place: Place, gpu: Measure, most: int, by_pid: Mapping[int, int]) -> None:
        """`most` is what the model can have held, and `by_pid` what each process held."""
        self.expected, self.fell_at = place.bytes_on(gpu.card.id), gpu.at
        self._place, self._most, self._by_pid, self._in_host = place, most, by_pid, gpu.limit == "host"
        self._counters, self._host = _Fall(), _Fall()
        self._own_fall = self._others_fall = self._spilled = 0
        self._blind, self._scanned_at = False, gpu.at
        self.see_reading(gpu)

    @property
    def fall(self) -> int:
        """MemAvailable is the witness only for memory that the counters never showed: a CPU model's, or managed."""
        managed = self._host.bytes >= HOST_NOISE_BYTES and self._counters.bytes < NOISE_BYTES
        if self._place.on_cpu or managed:
            return min(self._host.bytes, self.expected or self._host.bytes)
        return self._counters.bytes

    @property
    def freed(self) -> int | None:
        """What other processes let go meanwhile is theirs."""
        if self._blind and self.fall < NOISE_BYTES:
            return None
        its_share = max(self.fall - self._others_fall, min(self.fall, self._own_fall))
        return min(its_share, self._most) if self.fall == self._counters.bytes else self.fall

    @property
    def yet_to_come(self) -> int:
        return max(0, (self.expected or 0) - self.fall)

    @property
    def had_effect(self) -> bool:
        return (self.freed or 0) >= min(NOISE_BYTES, max(1, (self.expected or 2 * NOISE_BYTES) // 2))

    @property
    def was_let_go(self) -> bool:
        """By its own processes and by the counters, whatever its server lists."""
        return min(self._own_fall, self.fall) >= max(NOISE_BYTES, (self.expected or 0) / 2)

    @property
    def awaits_scan(self) -> bool:
        return bool(self._by_pid) and self._scanned_at < self.fell_at

    def is_complete(self, gpu: Measure) -> bool:
        is_all = self.expected is not None and (self.freed or 0) >= MOST * self.expected
        is_quiet = gpu.at - self.fell_at >= (QUIET_S if is_all else RELEASE_S)
        return self.had_effect and is_quiet and not self.awaits_scan

    def see_reading(self, gpu: Measure) -> None:
        fall, self._blind = self.fall, gpu.used is None
        # On a discrete card, what had spilled to GTT moves into the freed VRAM, so both pools count.
        if gpu.gtt and gpu.gtt.used is not None and not gpu.card.unified:
            self._spilled = gpu.gtt.used
        if gpu.used is not None:
            self._counters.see(gpu.used + self._spilled)
        if gpu.available is not None and self._in_host:
            self._host.see(-gpu.available)
        if self.fall - fall > min(NOISE_BYTES, fall // 20):
            self.fell_at = gpu.at

    def see_processes(self, by_pid: Mapping[int, int], scanned_at: float) -> None:
        falls = {pid: max(0, size - by_pid.get(pid, 0)) for pid, size in self._by_pid.items()}
        self._own_fall = sum(falls.pop(pid, 0) for pid in self._place.pids)
        # Where its own processes are not known, any that went may have been one of them.
        self._others_fall, self._scanned_at = sum(falls.values()) if self._place.pids else 0, scanned_at
