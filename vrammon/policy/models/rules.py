"""Why a model stays. Each rule is one function, and gives the words that the user sees."""

from collections.abc import Callable

from vrammon.policy.models import reservations
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.reasons import Reason, Waivers
from vrammon.policy.state.store import State
from vrammon.values.text import span_text

SHORTEST_DOUBLED_IDLE_S = 0.5  # Doubling a `min_idle` of zero would not break a loop.

BUSY = Reason("busy", "thresholds.emergency", passing=True)
CANNOT_SHOW_BUSY = Reason("its server cannot show whether it is busy", "servers[].interrupt")
ENGINE_STARTING = Reason("vLLM is starting, and fails if memory is freed meanwhile", "thresholds.emergency", True)
GPU_UNKNOWN = Reason("its GPU is not known", "servers[].gpus")
FRUITLESS = Reason("the last two evictions freed nothing, so only further growth evicts again")


def pinned(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if model.rule.pinned:
        return Reason("pinned", "models[].pinned")
    if any(map(model.is_called, state.pins)):
        return Reason("pinned by hand", "vrammon unpin")
    if model.listed and model.listed.pinned:
        return Reason("pinned by its server", "the server's own pin")
    return None


def may_be_pinned(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if state.pin_patterns and model.listed and (cause := model.listed.aliases_unknown):
        return Reason(f"it may be pinned under another name, and those cannot be read: {cause}")
    return None


def cannot_be_unloaded(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    obstacle = (model.listed and model.listed.obstacle) or model.history.obstacle or model.traits.obstacle
    return Reason(obstacle) if obstacle else None


def is_leaving(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if model.phase != "leaving":
        return None
    if model.is_busy:
        return Reason("it will be unloaded when its request ends", passing=True)
    return Reason("it is being unloaded", passing=True)


def may_be_busy(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    server = model.traits
    shows_busy = model.listed is None or model.listed.busy is not None or server.asks_busy or server.gated
    if shows_busy or server.drains or server.interrupt or waivers.busy:
        return None
    return CANNOT_SHOW_BUSY


def left_alone(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    pause = model.history.pause
    if pause is None or state.now >= pause.until:
        return None
    # A reason that names a setting is about requests, which an emergency may cut.
    if waivers.busy and pause.reason.setting:
        return None
    return pause.reason


def still_loading(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if model.phase == "loading" and not model.copy.hangs:
        return Reason("still loading", passing=True)
    return None


def busy(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    # The requests of a load that hangs would never be answered.
    if waivers.busy or model.copy.hangs:
        return None
    is_granted = model.attempt is not None and bool(model.attempt.promise.bytes)
    return BUSY if model.is_busy or is_granted else None


def beside_a_starting_engine(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if waivers.busy or not state.reservations:
        return None
    gpus = [gpu.id for gpu in state.gpus_of(model)]
    return ENGINE_STARTING if reservations.engine_is_starting(state, gpus) else None


def recently_used(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    min_idle_s = state.settings.eviction.min_idle_s
    if waivers.min_idle or state.now - model.usage.last_used >= min_idle_s:
        return None
    verb = "used" if model.usage.was_seen else "first seen"
    return Reason(f"{verb} in the last {span_text(min_idle_s)}", "eviction.min_idle")


def keeps_coming_back(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    returns = model.history.returns
    idle_s = max(state.settings.eviction.min_idle_s, SHORTEST_DOUBLED_IDLE_S) * 2**returns
    if waivers.doubling or not returns or state.now - model.usage.last_used >= idle_s:
        return None
    text = f"it came back after an eviction, so it must now be idle for {span_text(idle_s)}"
    return Reason(text, "eviction.min_idle")


RULES: tuple[Callable[[State, ModelRecord, Waivers], Reason | None], ...] = (
    pinned,
    may_be_pinned,
    cannot_be_unloaded,
    is_leaving,
    may_be_busy,
    left_alone,
    still_loading,
    busy,
    beside_a_starting_engine,
    recently_used,
    keeps_coming_back,
)


def why_it_stays(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    for rule in RULES:
        if reason := rule(state, model, waivers):
            return reason
    return None


def is_pinned(state: State, model: ModelRecord) -> bool:
    return bool(pinned(state, model, Waivers()) or may_be_pinned(state, model, Waivers()))


def eviction_order(model: ModelRecord, size: int | None) -> tuple[int, float, int]:
    """Sorts the lowest priority first, then the longest idle, then the largest."""
    return model.rule.priority, model.usage.last_used, -(size or 0)


def why_it_is_on_no_gpu(model: ModelRecord) -> Reason:
    if model.listed and model.listed.device == "remote":
        return Reason("its server is on another machine", "servers[].gpus")
    if model.listed and model.listed.device == "elsewhere":
        return Reason("it runs on an NPU or in the cloud")
    if model.place.on_cpu:
        return Reason("it runs on the CPU, and no GPU is limited by host RAM")
    if model.place.gpus:
        return Reason("its GPU is ignored", "gpus.ID.ignore")
    return GPU_UNKNOWN
