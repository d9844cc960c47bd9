"""A full GPU evicts only for memory that others have taken since its baseline."""

from vrammon.values.hardware import Measure
from vrammon.values.saved import Baseline
from vrammon.values.text import GIB, MIB

SIGNIFICANT_BYTES = 512 * MIB  # A desktop moves the counters by less than this.
CRAMPED_BYTES = GIB  # With less left, a model that returns is judged by the baseline that it was evicted under.
STEADY_S = 300.0  # A GPU without models takes a new baseline once it has been steady for this long.
STEP_BYTES = 64 * MIB  # A smaller change is noise.

Holdings = dict[str, int]  # Bytes by the mark of each process and model.


def gtt_spill(gpu: Measure) -> int | None:
    """Returns the GTT in use on a discrete AMD card, which moves memory there when it is full."""
    if gpu.gtt and not gpu.card.unified:
        return gpu.gtt.used
    return None


def baseline_of(gpu: Measure, held: Holdings | None = None) -> Baseline:
    return Baseline(gpu.available or 0, gtt_spill(gpu), held or {})


def for_return_of(mark: str, baseline: Baseline) -> Baseline:
    """Returns the baseline for a model's return, without the other models, from which it then takes its memory."""
    held = {each: size for each, size in baseline.held.items() if each == mark or each.startswith("pid ")}
    return Baseline(baseline.available, baseline.spilled, held)


def spill_since(baseline: Baseline, gpu: Measure) -> int:
    spilled = gtt_spill(gpu)
    if spilled is None or baseline.spilled is None:
        return 0
    return max(0, spilled - baseline.spilled)


def taken_since(baseline: Baseline, gpu: Measure) -> int:
    return baseline.available - (gpu.available or 0) + spill_since(baseline, gpu)


def has_grown(baseline: Baseline, gpu: Measure) -> bool:
    """Whether memory has been taken since the baseline, on a GPU that may have less than 512 MiB left to lose."""
    return taken_since(baseline, gpu) >= min(SIGNIFICANT_BYTES, max(baseline.available // 2, STEP_BYTES))


class Baselines:
    """One GPU's baseline, and the occasions on which it is taken."""

    def __init__(self) -> None:
        self.current: Baseline | None = None
        self.risen_at = float("-inf")
        self.awaits_scan_since: float | None = None  # Set while the baseline's holdings are from an older scan.
        self._load_seen_at: float | None = None
        self._evicted_under: Baseline | None = None
        self._steady: tuple[Baseline, float] | None = None  # The level at which the GPU has stayed, and since when.

    @property
    def awaits_reading(self) -> bool:
        return self.current is None or self._load_seen_at is not None

    def taken(self, gpu: Measure) -> int:
        if self.current is None or gpu.available is None:
            return 0
        return taken_since(self.current, gpu)

    def growth_of(self, mark: str, held: Holdings, *, from_nothing: bool = False) -> int:
        """Returns what one holder has taken. One that the baseline lacks counts only `from_nothing`."""
        if self.current is None or mark not in held:
            return 0
        if mark not in self.current.held and not from_nothing:
            return 0
        return held[mark] - self.current.held.get(mark, 0)

    def is_contended(self, gpu: Measure, forgiven: int) -> bool:
        """Whether others have taken half of the room. The `forgiven` bytes count as held at the baseline."""
        if self.current is None or self.awaits_reading:
            return False
        room = self.current.available - forgiven
        return self.taken(gpu) - forgiven >= max(room / 2, SIGNIFICANT_BYTES)

    def load_finished(self, now: float, evicted_under: Baseline | None) -> None:
        """Has the next reading taken as the baseline. `evicted_under` is that of a model that is returning."""
        self._load_seen_at = now
        self._evicted_under = evicted_under

    def resume(self, baseline: Baseline) -> None:
        self.current = baseline
        self._load_seen_at = None
        self.awaits_scan_since = None

    def see_reading(self, gpu: Measure, held: Holdings, holds_models: bool, now: float) -> None:
        if gpu.available is None:
            self._steady = None
            return
        if self._load_seen_at is not None and gpu.at > self._load_seen_at:
            self._take_after_load(gpu, held, now)
        if self.current is None:
            self._take(gpu, held, now)
        elif gpu.available >= self.current.available + SIGNIFICANT_BYTES:
            self._take(gpu, held, now)
            self.risen_at = now
        else:
            self._follow_spill(self.current, gpu)
        if holds_models:
            self._steady = None
        else:
            self._take_if_steady(gpu, held, now)

    def see_holdings(self, gpu: Measure, held: Holdings, models: list[str], scanned_at: float) -> None:
        """Completes the baseline with what each held at it, which the first scan after it tells."""
        if self.current is None:
            return
        before = self.current.held
        if self.awaits_scan_since is not None and scanned_at >= self.awaits_scan_since:
            self.awaits_scan_since = None
            # Any holder may have taken what was taken between the baseline and the scan.
            between = max(0, self.taken(gpu))
            before = {mark: min(size, max(before.get(mark, 0), size - between)) for mark, size in held.items()}
        first_seen = {mark: held[mark] for mark in models if mark not in before}
        if first_seen or before is not self.current.held:
            self.current = Baseline(self.current.available, self.current.spilled, before | first_seen)

    def _take(self, gpu: Measure, held: Holdings, now: float) -> None:
        self.current = baseline_of(gpu, held)
        self.awaits_scan_since = now

    def _take_after_load(self, gpu: Measure, held: Holdings, now: float) -> None:
        self._load_seen_at = None
        # A model that returns to a cramped GPU is judged as before, so it stays only if what displaced it has gone.
        if (gpu.available or 0) < CRAMPED_BYTES and self._evicted_under:
            self.resume(self._evicted_under)
        else:
            self._take(gpu, held, now)

    def _follow_spill(self, baseline: Baseline, gpu: Measure) -> None:
        """Lowers the baseline's GTT use to the least that has been seen."""
        spilled = gtt_spill(gpu)
        if spilled is not None and (baseline.spilled is None or spilled < baseline.spilled):
            self.current = Baseline(baseline.available, spilled, baseline.held)

    def _take_if_steady(self, gpu: Measure, held: Holdings, now: float) -> None:
        if self._steady is None or abs(taken_since(self._steady[0], gpu)) >= SIGNIFICANT_BYTES:
            self._steady = baseline_of(gpu), now
        elif now - self._steady[1] >= STEADY_S:
            self._take(gpu, held, now)
            self._steady = None
