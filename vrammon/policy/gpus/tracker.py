"""One GPU over time."""

from collections import deque
from dataclasses import dataclass, field

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES, Baselines, Holdings, baseline_of, has_grown
from vrammon.policy.gpus.levels import Levels, is_critical
from vrammon.settings.thresholds import Threshold, Thresholds
from vrammon.values.hardware import Level, Measure
from vrammon.values.models import Key
from vrammon.values.saved import Baseline
from vrammon.values.text import GIB, MIB

FRUITLESS_LIMIT = 2
PAGE_POOL_S = 600.0
FILLED_S = 2.0  # memory has stopped filling when it has not moved for this long
NEARLY_OUT_BYTES = 256 * MIB
GROWTH_WINDOW_S, HORIZON_S = 2.0, 3.0  # the horizon is about twice the time that an unload takes
RELEASE_S = 2.0  # a driver can take 1.5 s to show freed memory
QUIET_S = 0.15  # Counters that have not fallen for this long have stopped falling.
MOST = 0.8  # With this share of its memory back, a model has been freed.
STEADY_BYTES = 256 * MIB  # Readings that differ by less describe the same state of the GPU.
ROOMY_BYTES = GIB  # with this much VRAM left, what is in GTT is there by choice


class PagePool:
    """What evictions have freed into the driver's pool, on a kernel that keeps it out of MemAvailable."""

    def __init__(self, gpu: Measure) -> None:
        self.size = 0  # below zero while MemAvailable is ahead of the counter
        self._began, self._used, self._most_available = gpu.at, gpu.used or 0, gpu.available or 0

    def see(self, gpu: Measure) -> bool:
        """Any growth may have come out of it. Returns whether it can still be believed."""
        used, available = gpu.used or 0, gpu.available or 0
        self.size -= max(0, used - self._used) + max(0, available - self._most_available)
        self._used, self._most_available = used, max(self._most_available, available)
        return gpu.at - self._began < PAGE_POOL_S and not has_grown(Baseline(self._most_available), gpu)


@dataclass
class Release:
    """The memory of models that have gone by themselves, which the counters may show only later."""

    used_before: int
    most: int = 0
    until: float = float("-inf")
    seen: int = 0


@dataclass
class Told:
    """What has been announced of a GPU, so that each thing is said once."""

    level: Level | None = None
    watching: bool = False
    unreadable: bool = False
    lost: bool = False
    ignored_limits: set[Threshold] = field(default_factory=set)
    reasons: set[object] = field(default_factory=set)  # for which nothing goes


class GpuTracker:
    def __init__(self, measure: Measure, thresholds: Thresholds) -> None:
        self.id = measure.card.id
        self.measure = measure
        self.thresholds = thresholds
        self.levels = Levels()
        self.baselines = Baselines()
        self.held: Holdings = {}
        self.pool: PagePool | None = None
        self.rehearsed: dict[Key, int | None] = {}  # a dry run's victims, with their sizes
        self.stalled_at: Baseline | None = None  # evictions freed nothing, so only growth from here evicts
        self.moved_at = self.fell_at = measure.at
        self.loads_stand_at: object = None  # A mark of how far its loads have come. None while there is none.
        self.loads_moved_at = measure.at
        self.rendered_at = float("-inf")
        self.unexplained: int | None = None  # What nobody was seen to hold, when the GPU was last settled.
        self.steady_since = measure.at  # The counters have stayed within STEADY_BYTES since then.
        self._steady_at_bytes = self.in_use
        self.is_gone = False
        self.told = Told()
        self._fruitless = self._moved_from = self._unspilled = 0
        self._release = Release(0)
        self._recent: deque[tuple[float, int]] = deque()

    @property
    def level(self) -> Level:
        return self.levels.level

    @property
    def taken(self) -> int:
        """Only its differences mean anything."""
        return (baseline_of(self.measure).spilled or 0) - (self.measure.available or 0)

    @property
    def has_filled(self) -> bool:
        is_still = self.measure.at - self.moved_at >= FILLED_S
        return is_still and self.baselines.taken(self.measure) >= SIGNIFICANT_BYTES

    @property
    def pooled(self) -> int:
        gpu = self.measure
        if not self.pool or gpu.limit != "host" or not gpu.gtt:
            return 0
        return max(0, min(self.pool.size, gpu.pool - (gpu.gtt.used or 0) - (gpu.available or 0)))

    @property
    def free(self) -> int | None:
        """What a new program would find."""
        available = self.measure.available
        return self.measure.available_on_waking if available is None else available + self.pooled

    @property
    def in_use(self) -> int:
        """All that is not free, including the host's part where the GPU shares its RAM."""
        return self.measure.pool - (self.free or 0)

    @property
    def used_by_gpu(self) -> int:
        if self.measure.available is None:
            return self.in_use
        return self.measure.span - self.measure.available

    @property
    def pending_release(self) -> int:
        """The bytes of models that have gone by themselves, and that the counters still show."""
        release = self._release
        is_pending = self.measure.at < release.until and release.seen < MOST * release.most
        return release.most - release.seen if is_pending else 0

    @property
    def awaits_release(self) -> bool:
        release, at = self._release, self.measure.at
        return at < release.until and (release.seen < MOST * release.most or at - self.fell_at < QUIET_S)

    def expect_release(self, size: int, before: Measure, now: float) -> None:
        """`before` is from when the model was last listed."""
        if now >= self._release.until:
            self._release = Release(before.used or 0)
            self.expect_pooling(before)
        self._release.most, self._release.until = self._release.most + size, now + RELEASE_S
        self._see_release()

    def expect_pooling(self, since: Measure) -> None:
        if self.measure.hidden_page_pool and self.measure.limit == since.limit == "host":
            kept, self.pool = self.pooled, PagePool(since)
            self.pool.size = kept
            self.pool.see(self.measure)

    def see(self, gpu: Measure, thresholds: Thresholds, holds_models: bool, now: float) -> None:
        self.measure, self.thresholds = gpu, thresholds
        self.levels.update(thresholds, gpu)
        has_just_loaded = self.baselines.awaits_reading
        self.baselines.see_reading(gpu, self.held, holds_models, now)
        if abs(self.in_use - self._steady_at_bytes) > STEADY_BYTES:
            self._steady_at_bytes = self.in_use
            self.steady_since = gpu.at
        if gpu.available is None:
            self._recent.clear()
            return
        if abs(self.taken - self._moved_from) >= STEP_BYTES:
            self.fell_at = now if self._moved_from - self.taken >= SIGNIFICANT_BYTES // 4 else self.fell_at
            self._moved_from, self.moved_at = self.taken, gpu.at
        if self.pool and not self.pool.see(gpu):
            self.pool = None
        if gpu.at < self._release.until:
            self._see_release()
        if self.stalled_at and has_grown(self.stalled_at, gpu):
            self.stalled_at = None
        in_gtt = baseline_of(gpu).spilled or 0
        self._unspilled = in_gtt if gpu.available >= ROOMY_BYTES or not self._recent else min(in_gtt, self._unspilled)
        self._recent.append((gpu.at, self.taken))
        while len(self._recent) > 1 and gpu.at - self._recent[1][0] >= GROWTH_WINDOW_S:
            self._recent.popleft()
        if has_just_loaded:
            self.forget_growth()

    def _see_release(self) -> None:
        release, used = self._release, self.measure.used
        more = 0 if used is None else max(0, min(release.most, release.used_before - used) - release.seen)
        release.seen += more
        if self.pool:
            self.pool.size += more

    def forget_growth(self) -> None:
        """A load or a render grows fast, and then stops."""
        self._recent = deque([(self.measure.at, self.taken)] if self._recent else [])

    def shortfall(self) -> int:
        """By how much it is about to run out. Moments in GTT cost little, so a card that spills needs no guess."""
        gpu, spilled = self.measure, baseline_of(self.measure).spilled
        if gpu.available is None or not self._recent:
            return 0
        if spilled is not None:
            return max(0, spilled - self._unspilled - NEARLY_OUT_BYTES)
        since, taken = self._recent[0]
        rate = max(0, self.taken - taken) / max(GROWTH_WINDOW_S, gpu.at - since)
        floor = self.thresholds.host_floor if gpu.limit == "host" else NEARLY_OUT_BYTES
        return max(0, int(floor + rate * HORIZON_S) - gpu.available - self.pooled)

    def calm_down(self) -> None:
        if not is_critical(self.level) and not self.shortfall():
            self.rehearsed.clear()
            self._fruitless, self.stalled_at = 0, None

    def count_eviction(self, *, fruitful: bool) -> bool:
        """Returns whether this was one too many that freed nothing."""
        self._fruitless, self.stalled_at = (0, None) if fruitful else (self._fruitless + 1, self.stalled_at)
        if self._fruitless < FRUITLESS_LIMIT or self.measure.available is None:
            return False
        self._fruitless, self.stalled_at = 0, baseline_of(self.measure, self.held)
        self.baselines.resume(self.stalled_at)
        return True
