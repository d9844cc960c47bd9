"""One GPU over time."""

from collections import deque
from dataclasses import dataclass, field

from vrammon.policy.gpus.baselines import (
    SIGNIFICANT_BYTES,
    STEP_BYTES,
    Baselines,
    Holdings,
    baseline_of,
    gtt_spill,
    has_grown,
)
from vrammon.policy.gpus.levels import Levels, is_critical
from vrammon.settings.thresholds import Threshold, Thresholds
from vrammon.values.hardware import Level, Measure
from vrammon.values.models import Key
from vrammon.values.saved import Baseline
from vrammon.values.text import GIB, MIB

FRUITLESS_LIMIT = 2  # After this many evictions in a row that free nothing, only further growth evicts.
PAGE_POOL_S = 600.0  # The driver's pool of freed pages is believed in for this long.
FILLED_S = 2.0  # Memory has stopped filling when it has not moved for this long.
NEARLY_OUT_BYTES = 256 * MIB
GROWTH_WINDOW_S = 2.0  # The rate of growth is taken over this time.
HORIZON_S = 3.0  # About twice the time that an unload takes.
RELEASE_S = 2.0  # A driver can take 1.5 s to show freed memory.
QUIET_S = 0.15  # Counters that have not fallen for this long have stopped falling.
MOST = 0.8  # With this share of its memory back, a model has been freed.
STEADY_BYTES = 256 * MIB  # Readings that differ by less describe the same state of the GPU.
FALL_BYTES = 128 * MIB  # A fall of this much may be a model that has gone.
ROOMY_BYTES = GIB  # With this much VRAM left, what is in GTT is there by choice.


class PagePool:
    """What evictions have freed into the driver's pool, on a kernel that keeps it out of MemAvailable."""

    def __init__(self, gpu: Measure) -> None:
        self.size = 0  # It is below zero while MemAvailable is ahead of the GPU's counter.
        self._began_at = gpu.at
        self._used = gpu.used or 0
        self._most_available = gpu.available or 0

    def see(self, gpu: Measure) -> bool:
        """Takes in a reading, and returns whether the pool's size can still be believed."""
        used = gpu.used or 0
        available = gpu.available or 0
        self.size -= max(0, used - self._used)  # Any growth may have come out of the pool.
        self.size -= max(0, available - self._most_available)  # The kernel has taken these pages back.
        self._used = used
        self._most_available = max(self._most_available, available)
        return gpu.at - self._began_at < PAGE_POOL_S and not has_grown(Baseline(self._most_available), gpu)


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
    reasons: set[object] = field(default_factory=set)  # Why nothing is evicted.


class GpuTracker:
    def __init__(self, measure: Measure, thresholds: Thresholds) -> None:
        self.id = measure.card.id
        self.measure = measure
        self.thresholds = thresholds
        self.levels = Levels()
        self.baselines = Baselines()
        self.held: Holdings = {}
        self.pool: PagePool | None = None
        self.rehearsed: dict[Key, int | None] = {}  # A dry run's victims, with their sizes.
        self.stalled_at: Baseline | None = None  # Evictions freed nothing, so only growth from here evicts.
        self.known_at = float("-inf")  # When its free memory was last known.
        self.moved_at = measure.at
        self.fell_at = measure.at
        self.loads_stand_at: object = None  # A mark of how far its loads have come. None while there is none.
        self.loads_moved_at = measure.at
        self.rendered_at = float("-inf")
        self.unexplained: int | None = None  # What nobody was seen to hold, when the GPU was last settled.
        self.steady_since = measure.at  # The counters have stayed within STEADY_BYTES since then.
        self._steady_at_bytes = self.in_use
        self.is_gone = False
        self.told = Told()
        self._fruitless = 0
        self._moved_from = 0
        self._gtt_by_choice = 0
        self._release = Release(0)
        self._recent: deque[tuple[float, int]] = deque()

    @property
    def level(self) -> Level:
        return self.levels.level

    @property
    def taken(self) -> int:
        """A figure that rises with use, spills included. Only its differences mean anything."""
        return (gtt_spill(self.measure) or 0) - (self.measure.available or 0)

    @property
    def has_filled(self) -> bool:
        is_still = self.measure.at - self.moved_at >= FILLED_S
        return is_still and self.baselines.taken(self.measure) >= SIGNIFICANT_BYTES

    @property
    def pooled(self) -> int:
        """The freed bytes that the driver would hand out, although MemAvailable lacks them."""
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
        """Whether memory may still be coming back from a model that has gone by itself."""
        if self.measure.at >= self._release.until:
            return False
        return self.pending_release > 0 or self.measure.at - self.fell_at < QUIET_S

    def expect_release(self, size: int, before: Measure, now: float) -> None:
        """Expects the memory of a model that has gone. `before` is the reading from when it was last listed."""
        if now >= self._release.until:
            self._release = Release(before.used or 0)
            self.expect_pooling(before)
        self._release.most += size
        self._release.until = now + RELEASE_S
        self._see_release()

    def limit_release(self, most: int) -> None:
        """Expects no more than this to come back. A load that grew meanwhile can hide a release from the counters."""
        self._release.most = min(self._release.most, self._release.seen + most)

    def expect_pooling(self, since: Measure) -> None:
        if self.measure.hidden_page_pool and self.measure.limit == since.limit == "host":
            kept = self.pooled
            self.pool = PagePool(since)
            self.pool.size = kept
            self.pool.see(self.measure)

    def see(self, gpu: Measure, thresholds: Thresholds, holds_models: bool, now: float) -> None:
        self.measure = gpu
        self.thresholds = thresholds
        self.levels.update(thresholds, gpu)
        has_just_loaded = self.baselines.awaits_reading
        self.baselines.see_reading(gpu, self.held, holds_models, now)
        if abs(self.in_use - self._steady_at_bytes) > STEADY_BYTES:
            self._steady_at_bytes = self.in_use
            self.steady_since = gpu.at
        if self.free is not None:
            self.known_at = now
        if gpu.available is None:
            self._recent.clear()
            return
        self._see_movement(now)
        if self.pool and not self.pool.see(gpu):
            self.pool = None
        if gpu.at < self._release.until:
            self._see_release()
        if self.stalled_at and has_grown(self.stalled_at, gpu):
            self.stalled_at = None
        self._see_growth()
        if has_just_loaded:
            self.forget_growth()

    def forget_growth(self) -> None:
        """Starts the rate of growth anew, since a load or a render grows fast and then stops."""
        if self._recent:
            self._recent = deque([(self.measure.at, self.taken)])

    def shortfall(self) -> int:
        """Returns by how much the GPU is about to run out."""
        gpu = self.measure
        if gpu.available is None or not self._recent:
            return 0
        # A moment in GTT costs little, so nothing has to be foreseen on a card that spills.
        if (spilled := gtt_spill(gpu)) is not None:
            return max(0, spilled - self._gtt_by_choice - NEARLY_OUT_BYTES)
        since, taken = self._recent[0]
        rate = max(0, self.taken - taken) / max(GROWTH_WINDOW_S, gpu.at - since)
        floor = self.thresholds.host_floor if gpu.limit == "host" else NEARLY_OUT_BYTES
        return max(0, int(floor + rate * HORIZON_S) - gpu.available - self.pooled)

    def calm_down(self) -> None:
        """Forgets the last shortage, if it is over."""
        if not is_critical(self.level) and not self.shortfall():
            self.rehearsed.clear()
            self._fruitless = 0
            self.stalled_at = None

    def count_eviction(self, *, fruitful: bool) -> bool:
        """Counts an eviction, and returns whether it was one too many that freed nothing."""
        if fruitful:
            self._fruitless = 0
            self.stalled_at = None
            return False
        self._fruitless += 1
        if self._fruitless < FRUITLESS_LIMIT or self.measure.available is None:
            return False
        self._fruitless = 0
        self.stalled_at = baseline_of(self.measure, self.held)
        self.baselines.resume(self.stalled_at)
        return True

    def _see_movement(self, now: float) -> None:
        if self._moved_from - self.taken >= FALL_BYTES:
            self.fell_at = now
        if abs(self.taken - self._moved_from) >= STEP_BYTES:
            self._moved_from = self.taken
            self.moved_at = self.measure.at

    def _see_growth(self) -> None:
        gpu = self.measure
        in_gtt = gtt_spill(gpu) or 0
        if (gpu.available or 0) >= ROOMY_BYTES or not self._recent:
            self._gtt_by_choice = in_gtt
        self._gtt_by_choice = min(in_gtt, self._gtt_by_choice)
        self._recent.append((gpu.at, self.taken))
        while len(self._recent) > 1 and gpu.at - self._recent[1][0] >= GROWTH_WINDOW_S:
            self._recent.popleft()

    def _see_release(self) -> None:
        release = self._release
        if self.measure.used is None:
            return
        returned = min(release.most, release.used_before - self.measure.used)
        more = max(0, returned - release.seen)
        release.seen += more
        if self.pool:
            self.pool.size += more
