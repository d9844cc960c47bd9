"""Levels: entered once a condition has held for its time, left once the reading is well clear of it."""

from msgspec import structs

from vrammon.settings.thresholds import Threshold, Thresholds
from vrammon.values.hardware import Level, Measure
from vrammon.values.text import GIB

FILL_BYTES_PER_S = 8 * GIB  # How fast a loading model is assumed to take memory.
FASTEST_POLL_S = 0.1
RANKS: dict[Level, int] = {"unknown": 0, "ok": 0, "warning": 1, "critical": 2, "emergency": 3}


def is_critical(level: Level) -> bool:
    return RANKS[level] >= RANKS["critical"]


def byte_limit(threshold: Threshold, gpu: Measure) -> int | None:
    """Returns the threshold's limit in bytes, unless it is larger than the pool and so would always be met."""
    limit = threshold.available_below
    return limit if limit is not None and limit <= gpu.pool else None


def ignored_limits(thresholds: Thresholds, gpu: Measure) -> list[Threshold]:
    return [threshold for threshold in thresholds.levels if 0 < gpu.pool < (threshold.available_below or 0)]


def is_met(threshold: Threshold, gpu: Measure, margin: float = 0.0) -> bool:
    if threshold.above is not None and gpu.pressure is not None and gpu.pressure > threshold.above - margin:
        return True
    limit = byte_limit(threshold, gpu)
    if not limit or gpu.available is None:
        return False
    return gpu.available < limit + margin * gpu.pool


def under_floor(thresholds: Thresholds, gpu: Measure, margin: float = 0.0) -> bool:
    if gpu.limit != "host" or gpu.available is None or not thresholds.host_floor:
        return False
    return gpu.available < thresholds.host_floor + margin * gpu.pool


def level_of(thresholds: Thresholds, gpu: Measure, margin: float = 0.0) -> Level:
    """Returns the level of one reading, without any waiting time."""
    if gpu.pressure is None:
        return "unknown"
    met: list[Level] = [threshold.level for threshold in thresholds.levels if is_met(threshold, gpu, margin)]
    if under_floor(thresholds, gpu, margin):
        met.append("critical")
    return max(met, key=RANKS.__getitem__, default="ok")


def with_more_available(gpu: Measure, extra: int, *, counted_as_used: bool = True) -> Measure:
    """Returns the reading as it would be with `extra` more bytes available, or fewer."""
    span = gpu.span
    used = (gpu.pressure or 0) * gpu.span
    if counted_as_used:
        used -= extra
    else:
        span += extra
    pressure = max(0.0, used / span) if span else 1.0
    return structs.replace(gpu, available=(gpu.available or 0) + extra, pressure=pressure)


def threshold_ratios(thresholds: Thresholds, gpu: Measure) -> dict[str, float]:
    """Returns the pressure at which each level is entered. For a limit in bytes, that moves with what can be had."""
    ratios = {}
    for threshold in thresholds.levels:
        candidates = []
        if threshold.above is not None:
            candidates.append(threshold.above)
        if (limit := byte_limit(threshold, gpu)) and gpu.span:
            candidates.append(max(0.0, 1 - limit / gpu.span))
        if candidates:
            ratios[str(threshold.level)] = min(candidates)
    return ratios


class Levels:
    """One GPU's level over time."""

    def __init__(self) -> None:
        self.level: Level = "unknown"
        self._met_since: dict[Level, float] = {}
        self._entered: set[Level] = set()
        self._floor_entered = False
        self._thresholds: Thresholds | None = None

    def interrupt(self) -> None:
        """Starts every waiting time anew, after a gap in which no condition is known to have held."""
        self._met_since.clear()

    def update(self, thresholds: Thresholds, gpu: Measure) -> None:
        """Takes in a reading. The time is the reading's own, so that a reading which is served again proves nothing."""
        if gpu.pressure is None:
            # What was entered is kept, so that a short blindness does not end in a false "ok".
            self.level = "unknown"
            self.interrupt()
            return
        # A level that was entered under other thresholds has no claim to their hysteresis.
        margin = thresholds.hysteresis if thresholds == self._thresholds else 0.0
        self._thresholds = thresholds
        self._met_since = {
            threshold.level: self._met_since.get(threshold.level, gpu.at)
            for threshold in thresholds.levels
            if is_met(threshold, gpu)
        }
        self._entered = {
            threshold.level
            for threshold in thresholds.levels
            if gpu.at - self._met_since.get(threshold.level, float("inf")) >= threshold.hold_s
            or (threshold.level in self._entered and is_met(threshold, gpu, margin))
        }
        self._floor_entered = under_floor(thresholds, gpu, margin if self._floor_entered else 0.0)
        levels: list[Level] = ["critical" if self._floor_entered else "ok", *self._entered]
        self.level = max(levels, key=RANKS.__getitem__)

    def seconds_to_next(self, thresholds: Thresholds, gpu: Measure) -> float:
        """Returns how soon a loading model could bring the next level."""
        if gpu.pressure is None or gpu.available is None:
            return float("inf")
        distances = [float("inf")]
        for threshold in thresholds.levels:
            if RANKS[threshold.level] > RANKS[self.level]:
                if threshold.above is not None:
                    distances.append((threshold.above - gpu.pressure) * gpu.span)
                if limit := byte_limit(threshold, gpu):
                    distances.append(gpu.available - limit)
        if gpu.limit == "host" and not is_critical(self.level):
            distances.append(gpu.available - thresholds.host_floor)
        return max(FASTEST_POLL_S, min(distances) / FILL_BYTES_PER_S)
