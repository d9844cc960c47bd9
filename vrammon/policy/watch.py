"""One GPU over time, and the reasons for which nothing on it goes."""

from msgspec import structs

from vrammon.policy import rules
from vrammon.policy.levels import Levels, is_critical, level_of, under_floor
from vrammon.policy.notes import SIGNIFICANT_BYTES, Notebook, has_grown, note_of, spill_since
from vrammon.policy.rules import Hold, Waivers
from vrammon.policy.settlement import Settlement
from vrammon.settings.thresholds import Thresholds
from vrammon.values.hardware import Level, Measure
from vrammon.values.models import Key
from vrammon.values.saved import Note
from vrammon.values.text import MIB

FRUITLESS_LIMIT = 2
NOT_FITTING_BYTES = 256 * MIB
PAGE_POOL_S = 600.0

UNKNOWN = Hold("the GPU's memory is unknown", passing=True)
CALM = Hold("pressure is below critical", passing=True)
NOT_YET = Hold("pressure has not been critical for long enough", passing=True)
SETTLING = Hold("an unload is under way", passing=True)
JUST_LOADED = Hold("a model has just loaded", passing=True)
UNCONTENDED = Hold("nothing has taken memory since the last load", "eviction.when")
LOADING = Hold("a model is loading, and so far it fits", "eviction.when")
FRUITLESS = Hold("the last two evictions freed nothing, so only further growth evicts again")
POOLED = Hold("enough was freed, but this kernel keeps freed pages out of MemAvailable until they are needed")
REHEARSED = Hold("what the dry run would have evicted is enough", "eviction.dry_run", passing=True)
ENGINE_STARTING = Hold("vLLM is starting, and fails if memory is freed meanwhile", "thresholds.emergency")


class Watch:
    def __init__(self, gpu: Measure, thresholds: Thresholds) -> None:
        self.gpu, self.thresholds = gpu, thresholds
        self.levels, self.notebook = Levels(), Notebook()
        self.announced: Level | None = None
        self.fresh_after = float("-inf")  # the next decision needs a reading made after this
        self.rehearsed: dict[Key, int | None] = {}  # a dry run's victims, with their sizes
        self._fruitless = 0
        self._stalled_at: Note | None = None
        self._pooled: tuple[int, Measure] | None = None  # freed bytes that MemAvailable does not show, and since when

    @property
    def level(self) -> Level:
        return self.levels.level

    def update(self, gpu: Measure, thresholds: Thresholds, holds_models: bool, now: float) -> None:
        self.gpu, self.thresholds = gpu, thresholds
        self.levels.update(thresholds, gpu)
        self.notebook.update(gpu, holds_models, now)
        if gpu.available is None:
            return
        if not is_critical(self.level):
            self.rehearsed.clear()
            self._fruitless, self._stalled_at = 0, None
        elif self._stalled_at and has_grown(self._stalled_at, gpu):
            self._stalled_at = None
        if self._pooled and (has_grown(note_of(self._pooled[1]), gpu) or gpu.at - self._pooled[1].at > PAGE_POOL_S):
            self._pooled = None

    def waivers(self, always: bool) -> Waivers:
        if self.level == "emergency":
            return rules.EMERGENCY
        return rules.UNDER_FLOOR if under_floor(self.thresholds, self.gpu) else Waivers(contention=always)

    def is_contended(self, always: bool) -> bool | None:
        if self.level == "unknown":
            return None
        return is_critical(self.level) and (self.waivers(always).contention or self.notebook.is_contended(self.gpu))

    def pooled_bytes(self) -> int:
        """What evictions freed into the driver's page pool, less what has been used or has shown up since."""
        if not self._pooled or not self.gpu.gtt or self.gpu.limit != "host":
            return 0
        size, then = self._pooled
        reused = max(0, (self.gpu.used or 0) - (then.used or 0))
        shown = max(0, (self.gpu.available or 0) - (then.available or 0))
        gtt_room = (self.gpu.gtt.size or 0) - (self.gpu.gtt.used or 0) - (self.gpu.available or 0)
        return max(0, min(size - reused - shown, gtt_room))

    def why_nothing_goes(self, always: bool, loading: bool) -> Hold | None:
        if self.level == "unknown":
            return UNKNOWN
        if not is_critical(self.level):
            return NOT_YET if is_critical(level_of(self.thresholds, self.gpu)) else CALM
        if self.gpu.at <= self.fresh_after:
            return SETTLING
        if self._stalled_at:
            return FRUITLESS
        if not self.waivers(always).contention:
            if self.notebook.awaits_reading:
                return JUST_LOADED
            if not self.notebook.is_contended(self.gpu):
                return UNCONTENDED
            if loading and self._is_fitting():
                return LOADING
        if (pooled := self.pooled_bytes()) and self._would_be_calm(pooled, still_counted=0):
            return POOLED
        sizes = self.rehearsed.values()
        if sizes and (None in sizes or self._would_be_calm(total := sum(filter(None, sizes)), still_counted=total)):
            return REHEARSED
        return None

    def settled(self, settlement: Settlement) -> bool:
        """Returns whether this eviction was one too many that freed nothing."""
        if settlement.had_effect:
            self._fruitless, self._stalled_at = 0, None
            risen = max(0, (self.gpu.available or 0) - (settlement.before.available or 0))
            if self.gpu.hidden_page_pool and self.gpu.limit == "host":
                self._pooled = self.pooled_bytes() + max(0, (settlement.freed or 0) - risen), self.gpu
            return False
        self._fruitless += 1
        if self._fruitless < FRUITLESS_LIMIT:
            return False
        self._fruitless = 0
        if self.gpu.available is not None:
            self.notebook.resume(note_of(self.gpu))
        self._stalled_at = self.notebook.note
        return True

    def _is_fitting(self) -> bool:
        spilled = spill_since(self.notebook.note, self.gpu) if self.notebook.note else 0
        return (self.gpu.available or 0) >= NOT_FITTING_BYTES and spilled < SIGNIFICANT_BYTES

    def _would_be_calm(self, extra: int, still_counted: int) -> bool:
        """With `extra` more bytes available, of which the counters show `still_counted` as used."""
        gpu = self.gpu
        span = gpu.span + extra - still_counted
        if not span or gpu.available is None or gpu.pressure is None:
            return True
        pressure = max(0.0, (gpu.pressure * gpu.span - still_counted) / span)
        relieved = structs.replace(gpu, available=gpu.available + extra, pressure=pressure)
        return not is_critical(level_of(self.thresholds, relieved, self.thresholds.hysteresis))
