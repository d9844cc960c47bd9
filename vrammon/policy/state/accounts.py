"""One eviction's account: what it really freed, judged by the GPU's own counters."""

from collections.abc import Mapping

from vrammon.policy.gpus.tracker import MOST, QUIET_S, RELEASE_S
from vrammon.policy.state.ownership import Place
from vrammon.values.hardware import Measure
from vrammon.values.text import GIB, MIB

NOISE_BYTES = 32 * MIB
HOST_NOISE_BYTES = 256 * MIB
RUNTIME_BYTES = GIB  # A server that stays running keeps its runtime's context, which can be this large.
LISTED_SHARE = 0.5  # A model holds at least this share of its listed size. Ollama lists a budget, up to twice as large.
SHORT_SHARE = 0.5  # An unload that frees less than this share of what the model held is short.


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
        self.expected = place.bytes_on(gpu.card.id)
        self.fell_at = gpu.at
        self.own_fall = 0  # What the model's own processes have given up.
        self._place = place
        self._most = most
        self._by_pid = by_pid
        self._own_before = sum(by_pid.get(pid, 0) for pid in place.pids)
        self._in_host = gpu.limit == "host"
        self._counters = _Fall()
        self._host = _Fall()
        self._others_fall = 0
        self._others_growth = 0
        self._spilled = 0
        self._blind = False
        self._scanned_at = gpu.at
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
        its_share = max(self.fall - self._others_fall, min(self.fall, self.own_fall))
        return min(its_share, self._most) if self.fall == self._counters.bytes else self.fall

    @property
    def released(self) -> int | None:
        """Returns what was freed, including the part that other processes were seen to take at once."""
        taken_over = min(self.own_fall, self.fall + self._others_growth)
        if self.freed is None or taken_over < self.freed + NOISE_BYTES:
            return self.freed
        return taken_over

    @property
    def had_effect(self) -> bool:
        return (self.freed or 0) >= self._least_effect

    @property
    def was_released(self) -> bool:
        """Whether the unload freed memory, even if other processes have taken all of it."""
        return (self.released or 0) >= self._least_effect

    @property
    def may_be_masked(self) -> bool:
        """Whether other programs may have taken memory that the model freed, so that `released` is too low."""
        if self._own_before:
            return (self.released or 0) < MOST * self.own_fall
        return self._others_growth >= HOST_NOISE_BYTES and (self.freed or 0) < MOST * (self.expected or 0)

    @property
    def is_short(self) -> bool:
        """Whether the model is shown to have freed far less than it held."""
        # MemAvailable moves too much by itself to prove that memory did not come back.
        if self._blind or self._place.on_cpu or self.fall != self._counters.bytes:
            return False
        if self._own_before:
            held = float(self._own_before)
            most_freed = max(self.fall, self.own_fall)
        else:
            held = LISTED_SHARE * (self.expected or 0)
            most_freed = self.fall + self._others_growth
        return most_freed < min(SHORT_SHARE * held, held - RUNTIME_BYTES)

    @property
    def yet_to_come(self) -> int:
        return max(0, (self.expected or 0) - self.fall)

    @property
    def was_let_go(self) -> bool:
        """By its own processes and by the counters, whatever its server lists."""
        return min(self.own_fall, self.fall) >= max(NOISE_BYTES, (self.expected or 0) / 2)

    @property
    def awaits_scan(self) -> bool:
        return bool(self._by_pid) and self._scanned_at < self.fell_at

    @property
    def _least_effect(self) -> int:
        return min(NOISE_BYTES, max(1, (self.expected or 2 * NOISE_BYTES) // 2))

    def is_complete(self, gpu: Measure) -> bool:
        is_all = self.expected is not None and (self.freed or 0) >= MOST * self.expected
        is_quiet = gpu.at - self.fell_at >= (QUIET_S if is_all else RELEASE_S)
        return self.had_effect and is_quiet and not self.awaits_scan

    def see_reading(self, gpu: Measure) -> None:
        fall = self.fall
        self._blind = gpu.used is None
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
        self.own_fall = sum(falls.pop(pid, 0) for pid in self._place.pids)
        # Where its own processes are not known, any that went may have been one of them.
        self._others_fall = sum(falls.values()) if self._place.pids else 0
        others = by_pid.keys() - self._place.pids
        self._others_growth = sum(max(0, by_pid[pid] - self._by_pid.get(pid, 0)) for pid in others)
        self._scanned_at = scanned_at
