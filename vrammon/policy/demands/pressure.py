"""A GPU that is short demands relief: who goes next, or why nobody does."""

from typing import NamedTuple

from vrammon.policy import contention, notifications
from vrammon.policy.demands.plans import Evict, Plan, Queue, make_own, on_their_way
from vrammon.policy.gpus.levels import is_critical, level_of, with_more_available
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import rules
from vrammon.policy.state.records import Demand, ModelRecord, Reason
from vrammon.policy.state.store import State
from vrammon.values.demands import PressureDemand
from vrammon.values.text import GIB, size_text

SMALL_BYTES = GIB  # a GPU that is running out gains only moments from less

UNKNOWN = Reason("the GPU's memory is unknown", passing=True)
CALM = Reason("pressure is below critical", passing=True)
NOT_RUNNING_OUT = Reason("the GPU is not running out", passing=True)
NOT_YET = Reason("pressure has not been critical for long enough", passing=True)
UNDER_WAY = Reason("an unload is under way", passing=True)
JUST_LOADED = Reason("a model has just loaded", passing=True)
REHEARSED = Reason("what the dry run would have evicted is enough", "eviction.dry_run", passing=True)
PAUSED = Reason("eviction is paused", "vrammon resume")
UNCONTENDED = Reason("nothing has taken memory since the last load", "eviction.when")
LOADING = Reason("a model is loading, and so far it fits", "eviction.when")
POOLED = Reason("enough was freed, but this kernel keeps freed pages out of MemAvailable until they are needed")
NOTHING_LISTED = Reason("no listed model is in this memory", "servers")


class Decision(NamedTuple):
    reason: Reason | None  # why nothing on this GPU goes now
    queue: list[ModelRecord]  # who may go, in order
    staying: list[tuple[ModelRecord, Reason]]

    @property
    def victim(self) -> ModelRecord | None:
        return self.queue[0] if self.queue and not self.reason else None


def decide(state: State, gpu: GpuTracker) -> Decision:
    models, waivers = state.models_in(gpu), contention.waivers_on(state, gpu)
    queue, staying = [], []
    for model in models:
        rehearsed = (
            Reason("a dry run would have evicted it", "eviction.dry_run") if model.key in gpu.rehearsed else None
        )
        if reason := rehearsed or rules.why_it_stays(state, model, waivers):
            staying.append((model, reason))
        else:
            queue.append(model)
    reason = _why_it_is_not_short(state, gpu)
    crowded = set(models if reason or waivers.contention else contention.crowded(state, gpu, models))
    too_small = 0 if contention.goes_by_level(state, gpu) else max(SMALL_BYTES, gpu.shortfall())

    def order(model: ModelRecord) -> tuple[object, ...]:
        size = model.place.bytes_on(gpu.id)
        return model not in crowded, size is not None and size < too_small, *rules.eviction_order(model, gpu)

    queue.sort(key=order)
    is_crowded = queue[0] in crowded if queue else bool(crowded) or not models
    return Decision(reason or _why_nothing_goes(state, gpu, is_crowded), queue, staying)


def patrol(state: State) -> None:
    for gpu in state.gpus.values():
        if not contention.is_short(state, gpu):
            gpu.told.reasons.clear()
            gpu.calm_down()
        elif all(demand.kind != PressureDemand(gpu.id) for demand in state.demands.values()):
            decision = decide(state, gpu)
            if decision.victim:
                make_own(state, PressureDemand(gpu.id), contention.waivers_on(state, gpu))
            else:
                _explain(state, gpu, decision)


def plan(state: State, demand: Demand, kind: PressureDemand, queue: Queue) -> Plan:
    """One model, and then it decides anew."""
    gpu = state.gpus.get(kind.gpu)
    victim = decide(state, gpu).victim if gpu and not demand.outcomes else None
    if gpu is None or victim is None:
        return None
    measure, baseline, grower = gpu.measure, gpu.baselines.current, contention.grower(state, gpu, victim)
    title = notifications.title_of(state, gpu)
    demand.waivers, demand.who = contention.waivers_on(state, gpu), grower and grower[0]
    standing = gpu.level if contention.goes_by_level(state, gpu) else "running out"
    demand.reason = f"{standing} with {size_text(measure.available)} available"
    demand.because = f"the {title} had only {size_text(measure.available)} left"
    if baseline and gpu.baselines.is_contended(measure, 0):
        demand.reason += f", down from {size_text(baseline.available)}"
        demand.because = f"something took {size_text(gpu.baselines.taken(measure))} of the {title}"
    if grower:
        demand.because = f"{grower[0]} took {size_text(grower[1])} of the {title}"
    return Evict([(victim, gpu)])


def _why_it_is_not_short(state: State, gpu: GpuTracker) -> Reason | None:
    if gpu.level == "unknown":
        return UNKNOWN
    if contention.is_short(state, gpu):
        return None
    if not contention.goes_by_level(state, gpu):
        return NOT_RUNNING_OUT
    return NOT_YET if is_critical(level_of(gpu.thresholds, gpu.measure)) else CALM


def _why_nothing_goes(state: State, gpu: GpuTracker, is_crowded: bool) -> Reason | None:
    waivers = contention.waivers_on(state, gpu)
    if on_their_way(state, gpu) or (gpu.awaits_release and not waivers.busy):
        return UNDER_WAY
    if state.is_paused and not waivers.doubling:  # which is waived only under the floor and in an emergency
        return PAUSED
    if gpu.stalled_at:
        return rules.FRUITLESS
    if not waivers.contention:
        if gpu.baselines.awaits_reading and contention.goes_by_level(state, gpu):
            return JUST_LOADED
        if contention.load_makes_progress(state, gpu) and contention.fits(gpu):
            return LOADING
        if not is_crowded:
            return UNCONTENDED
    if gpu.pooled and _would_be_calm(state, gpu, gpu.pooled, counted_as_used=False):
        return POOLED
    sizes = gpu.rehearsed.values()
    if sizes and (None in sizes or _would_be_calm(state, gpu, sum(filter(None, sizes)), counted_as_used=True)):
        return REHEARSED
    return None


def _would_be_calm(state: State, gpu: GpuTracker, extra: int, *, counted_as_used: bool) -> bool:
    if state.settings.eviction.when == "running_out" and gpu.level != "emergency":
        return gpu.shortfall() <= (extra if counted_as_used else 0)  # it allows for the pool itself
    relieved = with_more_available(gpu.measure, extra, counted_as_used=counted_as_used)
    return not is_critical(level_of(gpu.thresholds, relieved, gpu.thresholds.hysteresis))


def _explain(state: State, gpu: GpuTracker, decision: Decision) -> None:
    """Once for each reason, for as long as the GPU is short."""
    if decision.reason and decision.reason.passing:
        return
    servers, reasons = state.servers.values(), [reason for _, reason in decision.staying]
    if decision.reason and (decision.queue or reasons):
        reasons = [decision.reason]
    listed = (model for model in state.models() if model.listed and model.server.up)
    reasons += [rules.GPU_UNKNOWN for model in listed if rules.why_it_is_on_no_gpu(model) is rules.GPU_UNKNOWN]
    down = [Reason(f"server {server.traits.name} is down") for server in servers if server.up is False]
    unheard = any(server.up is None for server in servers)
    reasons = list(dict.fromkeys(reasons)) or down or ([] if unheard else [NOTHING_LISTED])
    if not gpu.told.reasons.issuperset(reasons):
        gpu.told.reasons.update(reasons)
        settings = ", ".join(dict.fromkeys(reason.setting for reason in reasons if reason.setting)) or None
        text = "; ".join(reason.text for reason in reasons)
        state.log("warning", "nothing may be evicted", gpu=gpu.id, reason=text, setting=settings)
