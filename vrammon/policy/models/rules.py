"""Why a model stays. Each rule is one function, and gives the words that the user sees."""

from collections.abc import Callable

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations
from vrammon.policy.state.records import ModelRecord, Reason, Waivers
from vrammon.policy.state.store import State
from vrammon.values.text import span_text

BUSY = Reason("busy", "thresholds.emergency", passing=True)
CANNOT_SHOW_BUSY = Reason("its server cannot show whether it is busy", "servers[].interrupt")
ENGINE_STARTING = Reason("vLLM is starting, and fails if memory is freed meanwhile", "thresholds.emergency", True)
GPU_UNKNOWN = Reason("its GPU is not known", "servers[].gpus")
FRUITLESS = Reason("the last two evictions freed nothing, so only further growth evicts again")


def pinned(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if model.rule.pinned:
        return Reason("pinned", "models[].pinned")
    if state.pins and any(model.is_called(name) for name in state.pins):
        return Reason("pinned by hand", "vrammon unpin")
    return Reason("pinned by its server", "the server's own pin") if model.listed and model.listed.pinned else None


def may_be_pinned(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    cause = model.listed.aliases_unknown if model.listed and state.pin_patterns else None
    return Reason(f"it may be pinned under another name, and those cannot be read: {cause}") if cause else None


def cannot_be_unloaded(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    obstacle = (model.listed and model.listed.obstacle) or model.obstacle or model.traits.obstacle
    return Reason(obstacle) if obstacle else None


def is_leaving(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    words = "it was asked to go when its request ends" if model.is_busy else "it was asked to go"
    return Reason(words, passing=True) if model.phase == "leaving" else None


def left_alone(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    if model.left_alone is None or state.now >= model.left_alone[0]:
        return None
    return None if waivers.busy and model.left_alone[1].setting else model.left_alone[1]


def may_be_busy(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    server, can_show = model.traits, model.listed is None or model.listed.busy is not None
    is_safe = can_show or waivers.busy or server.drains or server.asks_busy or server.gated or server.interrupt
    return None if is_safe else CANNOT_SHOW_BUSY


def still_loading(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    return Reason("still loading", passing=True) if model.phase == "loading" else None


def busy(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    return BUSY if (model.is_busy or model.reservation) and not waivers.busy else None


def beside_a_starting_engine(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    gpus = (
        [gpu.id for gpu in state.gpus.values() if gpu.measure.limit == "host"]
        if model.place.on_cpu
        else model.place.gpus
    )
    return ENGINE_STARTING if not waivers.busy and reservations.engine_is_starting(state, gpus) else None


def recently_used(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    min_idle_s = state.settings.eviction.min_idle_s
    if waivers.min_idle or state.now - model.last_used >= min_idle_s:
        return None
    return Reason(
        f"{'used' if model.use_seen else 'first seen'} in the last {span_text(min_idle_s)}", "eviction.min_idle"
    )


def keeps_coming_back(state: State, model: ModelRecord, waivers: Waivers) -> Reason | None:
    idle_s = max(state.settings.eviction.min_idle_s, 0.5) * 2**model.returns  # twice nothing would not break a loop
    if waivers.doubling or not model.returns or state.now - model.last_used >= idle_s:
        return None
    return Reason(
        f"it came back after an eviction, so it must now be idle for {span_text(idle_s)}", "eviction.min_idle"
    )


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
    return next((reason for rule in RULES if (reason := rule(state, model, waivers))), None)


def eviction_order(model: ModelRecord, gpu: GpuTracker) -> tuple[int, float, int]:
    """Lowest priority, then longest idle, then largest."""
    return model.rule.priority, model.last_used, -(model.place.bytes_on(gpu.id) or 0)


def why_it_is_on_no_gpu(model: ModelRecord) -> Reason:
    if model.listed and model.listed.device == "remote":
        return Reason("its server is on another machine", "servers[].gpus")
    if model.listed and model.listed.device == "elsewhere":
        return Reason("it runs on an NPU or in the cloud")
    if model.place.on_cpu:
        return Reason("it runs on the CPU, and no GPU is limited by host RAM")
    return Reason("its GPU is ignored", "gpus.ID.ignore") if model.place.gpus else GPU_UNKNOWN
