"""A full GPU evicts only for memory that others have taken since its baseline."""

from vrammon.values.hardware import Measure
from vrammon.values.saved import Baseline
from vrammon.values.text import GIB, MIB

SIGNIFICANT_BYTES = 512 * MIB
CRAMPED_BYTES = GIB
STEADY_S = 300.0
STEP_BYTES = 64 * MIB  # less is noise

Holdings = dict[str, int]  # by each process and model


def baseline_of(gpu: Measure, held: Holdings | None = None) -> Baseline:
    spilled = gpu.gtt.used if gpu.gtt and not gpu.card.unified else None
    return Baseline(gpu.available or 0, spilled, held or {})


def for_return_of(mark: str, baseline: Baseline) -> Baseline:
    """A model that returns to a cramped GPU has taken its memory from the others, whatever they took meanwhile."""
    held = {each: size for each, size in baseline.held.items() if each == mark or each.startswith("pid ")}
    return Baseline(baseline.available, baseline.spilled, held)


def spill_since(baseline: Baseline, gpu: Measure) -> int:
    """A full discrete AMD card does not refuse memory; it moves some to GTT."""
    spilled = baseline_of(gpu).spilled
    return 0 if spilled is None or baseline.spilled is None else max(0, spilled - baseline.spilled)


def taken_since(baseline: Baseline, gpu: Measure) -> int:
    return baseline.available - (gpu.available or 0) + spill_since(baseline, gpu)


def has_grown(baseline: Baseline, gpu: Measure) -> bool:
    """The test of growth for a GPU that may have less than 512 MiB left to lose."""
    return taken_since(baseline, gpu) >= min(SIGNIFICANT_BYTES, max(baseline.available // 2, STEP_BYTES))


class Baselines:
    """One GPU's baseline, and the occasions on which it is taken."""

    def __init__(self) -> None:
        self.current: Baseline | None = None
        self.risen_at = float("-inf")
        self.awaits_scan_since: float | None = None  # its holdings are from an older scan
        self._load_seen_at: float | None = None
        self._evicted_under: Baseline | None = None
        self._steady: tuple[Baseline, float] | None = None

    @property
    def awaits_reading(self) -> bool:
        return self.current is None or self._load_seen_at is not None

    def taken(self, gpu: Measure) -> int:
        return taken_since(self.current, gpu) if self.current and gpu.available is not None else 0

    def growth_of(self, mark: str, held: Holdings, *, from_nothing: bool = False) -> int:
        before = self.current.held.get(mark, 0 if from_nothing else None) if self.current else None
        return 0 if before is None or mark not in held else held[mark] - before

    def is_contended(self, gpu: Measure, forgiven: int) -> bool:
        """The `forgiven` bytes count as if they had been held at the baseline."""
        if self.current is None or self.awaits_reading:
            return False
        return self.taken(gpu) - forgiven >= max((self.current.available - forgiven) / 2, SIGNIFICANT_BYTES)

    def load_finished(self, now: float, evicted_under: Baseline | None) -> None:
        """`evicted_under` is the baseline that this model was evicted under, if it is returning."""
        self._load_seen_at, self._evicted_under = now, evicted_under

    def resume(self, baseline: Baseline) -> None:
        self.current, self._load_seen_at, self.awaits_scan_since = baseline, None, None

    def take(self, gpu: Measure, held: Holdings, now: float) -> None:
        self.current, self.awaits_scan_since = baseline_of(gpu, held), now

    def see_reading(self, gpu: Measure, held: Holdings, holds_models: bool, now: float) -> None:
        if gpu.available is None:
            self._steady = None
            return
        if self._load_seen_at is not None and gpu.at > self._load_seen_at:
            self._load_seen_at = None
            # A model that returns to a cramped GPU is judged as before: it stays if what displaced it has gone.
            if gpu.available < CRAMPED_BYTES and self._evicted_under:
                self.resume(self._evicted_under)
            else:
                self.take(gpu, held, now)
        present = baseline_of(gpu)
        if self.current is None:
            self.take(gpu, held, now)
        elif gpu.available >= self.current.available + SIGNIFICANT_BYTES:
            self.take(gpu, held, now)
            self.risen_at = now
        elif present.spilled is not None and (self.current.spilled is None or present.spilled < self.current.spilled):
            self.current = Baseline(self.current.available, present.spilled, self.current.held)

        if holds_models:
            self._steady = None
        elif self._steady is None or abs(taken_since(self._steady[0], gpu)) >= SIGNIFICANT_BYTES:
            self._steady = present, now
        elif now - self._steady[1] >= STEADY_S:
            self.take(gpu, held, now)
            self._steady = None

    def see_holdings(self, gpu: Measure, held: Holdings, models: list[str], scanned_at: float) -> None:
        """The first scan after a baseline says what each held at it, but for what may have been taken in between."""
        if self.current is None:
            return
        before = self.current.held
        if self.awaits_scan_since is not None and scanned_at >= self.awaits_scan_since:
            between, self.awaits_scan_since = max(0, self.taken(gpu)), None
            before = {mark: min(size, max(before.get(mark, 0), size - between)) for mark, size in held.items()}
        first_seen = {mark: held[mark] for mark in models if mark not in before}
        if first_seen or before is not self.current.held:
            self.current = Baseline(self.current.available, self.current.spilled, before | first_seen)
