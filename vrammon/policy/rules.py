"""Why a model stays. Each rule is one function, and gives the words that the user sees.

docs/eviction.md numbers the rules. Rule 2, which memory a model is in, is in ownership.py.
"""

from collections.abc import Callable
from typing import NamedTuple

from vrammon.policy.ownership import Resident
from vrammon.policy.usage import Use
from vrammon.values.text import span_text


class Hold(NamedTuple):
    reason: str
    setting: str | None = None  # what would change it
    passing: bool = False  # it ends within moments, so it is not worth a line in the log


class Waivers(NamedTuple):
    busy: bool = False
    min_idle: bool = False
    contention: bool = False
    doubling: bool = False


UNDER_FLOOR = Waivers(contention=True, doubling=True)
MAKING_ROOM = Waivers(min_idle=True, contention=True, doubling=True)
EMERGENCY = Waivers(busy=True, min_idle=True, contention=True, doubling=True)


class Case(NamedTuple):
    resident: Resident
    use: Use
    waivers: Waivers
    min_idle_s: float
    watching: bool  # False for a command that looks once and leaves
    now: float


def pinned(case: Case) -> Hold | None:
    if case.use.rule.pinned:
        return Hold("pinned", "models[].pinned")
    return Hold("pinned by its server", "the server's own pin") if case.use.listed.pinned else None


def cannot_be_unloaded(case: Case) -> Hold | None:
    return Hold(case.use.listed.obstacle) if case.use.listed.obstacle else None


def could_not_be_restored(case: Case) -> Hold | None:
    if case.resident.server.needs_restore and not case.watching:
        return Hold("it does not come back by itself, and no daemon is running to restore it")
    return None


def still_loading(case: Case) -> Hold | None:
    return Hold("still loading") if case.use.listed.loading else None


def busy(case: Case) -> Hold | None:
    return Hold("busy", "thresholds.emergency") if case.use.listed.busy and not case.waivers.busy else None


def may_be_busy(case: Case) -> Hold | None:
    server = case.resident.server
    if case.use.listed.busy is not None or case.waivers.busy or server.drains or server.asks_busy or server.interrupt:
        return None
    return CANNOT_SHOW_BUSY


def left_alone(case: Case) -> Hold | None:
    pause = case.use.pause
    if pause is None or case.now >= pause.until or (case.waivers.busy and pause.for_being_busy):
        return None
    return Hold(pause.reason, pause.setting)


def recently_used(case: Case) -> Hold | None:
    if case.waivers.min_idle or not (case.use.known or case.watching):
        return None
    if case.now - case.use.last_used >= case.min_idle_s:
        return None
    seen = "used" if case.use.known else "first seen"
    return Hold(f"{seen} in the last {span_text(case.min_idle_s)}", "eviction.min_idle")


def keeps_coming_back(case: Case) -> Hold | None:
    if case.waivers.doubling or not case.use.doublings:
        return None
    idle_s = max(case.min_idle_s, 0.5) * 2**case.use.doublings  # twice nothing would not break a loop
    if case.now - case.use.last_used >= idle_s:
        return None
    return Hold(f"it came back after an eviction, so it must now be idle for {span_text(idle_s)}", "eviction.min_idle")


CANNOT_SHOW_BUSY = Hold("its server cannot show whether it is busy", "servers[].interrupt")
GPU_UNKNOWN = Hold("its GPU is not known", "servers[].gpus")
RULES: tuple[Callable[[Case], Hold | None], ...] = (
    pinned,
    cannot_be_unloaded,
    could_not_be_restored,
    still_loading,
    busy,
    may_be_busy,
    left_alone,
    recently_used,
    keeps_coming_back,
)


def why_it_stays(case: Case) -> Hold | None:
    return next((hold for rule in RULES if (hold := rule(case))), None)


def eviction_order(case: Case, gpu: str) -> tuple[int, float, int]:
    """Rule 5: lowest priority, then longest idle, then largest."""
    return case.use.rule.priority, case.use.last_used, -(case.resident.bytes_on(gpu) or 0)


def why_it_is_on_no_gpu(resident: Resident, use: Use) -> Hold:
    if use.listed.device == "elsewhere":
        return Hold("it runs on an NPU or in the cloud")
    if resident.on_cpu:
        return Hold("it runs on the CPU, and no GPU is limited by host RAM")
    if resident.gpus:
        return Hold("its GPU is ignored", "gpus.ID.ignore")
    return GPU_UNKNOWN
