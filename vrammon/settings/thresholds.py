"""The levels' conditions: the defaults, under the file's own, under one GPU's."""

from itertools import combinations

from msgspec import Struct, structs

from vrammon.settings import units
from vrammon.settings.section import Section, duration_between
from vrammon.values.hardware import Level
from vrammon.values.text import GIB, size_text

LEVELS: tuple[Level, ...] = ("warning", "critical", "emergency")
KEYS = (*LEVELS, "host_floor", "hysteresis")
LEVEL_KEYS = ("above", "available_below", "for")


class Threshold(Struct, frozen=True):
    level: Level
    above: float | None = None
    available_below: int | None = None
    hold_s: float = 0.0


DEFAULTS = (
    Threshold("warning", 0.8, hold_s=1.0),
    Threshold("critical", 0.9, hold_s=1.0),
    Threshold("emergency"),
)


class Thresholds(Struct, frozen=True):
    levels: tuple[Threshold, ...] = DEFAULTS[:2]  # those in force, lowest first
    host_floor: int = GIB
    hysteresis: float = 0.03
    overtaken: tuple[Level, ...] = ()  # defaults that were dropped for an explicit level beyond them


def read_thresholds(*layers: Section) -> Thresholds:
    levels = {default.level: default for default in DEFAULTS}
    explicit: set[Level] = set()
    floor, hysteresis = Thresholds().host_floor, Thresholds().hysteresis
    for layer in layers:
        floor = layer.get("host_floor", units.size, floor)
        hysteresis = layer.get("hysteresis", units.margin, hysteresis)
        for level in LEVELS:
            levels[level], own_condition = _read_level(layer, levels[level])
            if own_condition:
                explicit.add(level)

    dropped = {level for level, threshold in levels.items() if not _has_condition(threshold)}
    overtaken: set[Level] = set()
    for lower, higher in combinations(levels.values(), 2):
        if disorder := _disorder(lower, higher):
            if {lower.level, higher.level} <= explicit:
                raise layers[-1].error(None, f"out of order: {disorder}")
            overtaken |= {lower.level, higher.level} - explicit
    kept = tuple(threshold for level, threshold in levels.items() if level not in dropped | overtaken)
    for threshold in kept:
        if threshold.above is not None and threshold.above <= hysteresis:
            problem = f"{threshold.level} could never be left; keep it under {threshold.level}.above"
            raise layers[-1].error("hysteresis", f"at {hysteresis:.0%}, {problem} ({threshold.above:.1%})")
    return Thresholds(kept, floor, hysteresis, tuple(sorted(overtaken)))


def _read_level(layer: Section, inherited: Threshold) -> tuple[Threshold, bool]:
    typed = layer.values.get(inherited.level)
    if str(typed).lower() in units.NO:
        return Threshold(inherited.level), True
    if isinstance(typed, str | int | float):
        raise layer.error(inherited.level, "must be like {above: 90%} or {available_below: 2GiB}, or off")
    own = layer.section(inherited.level, LEVEL_KEYS)
    threshold = Threshold(
        inherited.level,
        own.get("above", units.ratio, None),
        own.get("available_below", units.size, None),
        own.get("for", duration_between("0s", "1d"), inherited.hold_s),
    )
    if _has_condition(threshold):
        return threshold, True
    if own.has("for") and not _has_condition(inherited):
        raise own.error(None, "needs a condition; add `above` or `available_below`")
    return structs.replace(inherited, hold_s=threshold.hold_s), False


def _has_condition(threshold: Threshold) -> bool:
    return threshold.above is not None or threshold.available_below is not None


def _disorder(lower: Threshold, higher: Threshold) -> str | None:
    if lower.above is not None and higher.above is not None and lower.above > higher.above:
        return (
            f"{lower.level}.above ({lower.above * 100:g}%) must be lower than "
            f"{higher.level}.above ({higher.above * 100:g}%)"
        )
    low, high = lower.available_below, higher.available_below
    if low is not None and high is not None and low < high:
        return (
            f"{lower.level}.available_below ({size_text(low)}) must be larger than "
            f"{higher.level}.available_below ({size_text(high)})"
        )
    return None
