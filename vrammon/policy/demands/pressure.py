"""A GPU that is short of memory demands an eviction: which model is next, or why none is."""

from typing import NamedTuple

from vrammon.policy import contention, notifications
from vrammon.policy.demands.plans import Done, Evict, Plan, Victim, make_own, on_their_way
from vrammon.policy.gpus.levels import is_critical, level_of, with_more_available
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import rules, tallies
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.reasons import Reason
from vrammon.policy.state.store import State
from vrammon.values.demands import PressureDemand
from vrammon.values.text import GIB, size_text

SMALL_BYTES = GIB  # A GPU that is running out gains only moments from a smaller model.

UNKNOWN = Reason("the GPU's memory is unknown", passing=True)
CALM = Reason("pressure is below critical", passing=True)
NOT_RUNNING_OUT = Reason("the GPU is not running out", passing=True)
NOT_YET = Reason("pressure has not been critical for long enough", passing=True)
UNDER_WAY = Reason("an unload is under way", passing=True)
JUST_LOADED = Reason("a model has just loaded", passing=True)
REHEARSED = Reason("what the dry run would have evicted is enough", "eviction.dry_run", passing=True)
WOULD_BE_GONE = Reason("a dry run would have evicted it", "eviction.dry_run")
PAUSED = Reason("eviction is paused", "vrammon resume")
UNCONTENDED = Reason("nothing has taken memory since the last load", "eviction.when")
LOADING = Reason("a model is loading, and so far it fits", "eviction.when")
POOLED = Reason("enough was freed, but this kernel keeps freed pages out of MemAvailable until they are needed")
NOTHING_LISTED = Reason("no listed model is in this memory", "servers")


class Decision(NamedTuple):
    reason: Reason | None  # Why nothing on this GPU is evicted now.
    queue: list[ModelRecord]  # The models that may be evicted, in order.
    staying: list[tuple[ModelRecord, Reason]]

    @property
    def victim(self) -> ModelRecord | None:
        return self.queue[0] if self.queue and not self.reason else None


def decide(state: State, gpu: GpuTracker) -> Decision:
    models = state.models_in(gpu)
    waivers = contention.waivers_on(state, gpu)
    queue = []
    staying = []
    for model in models:
        if model.key in gpu.rehearsed:
            staying.append((model, WOULD_BE_GONE))
        elif reason := rules.why_it_stays(state, model, waivers):
            staying.append((model, reason))
        else:
            queue.append(model)

    why_not = _why_it_is_not_short(state, gpu)
    crowded = set(models if why_not or waivers.contention else contention.crowded(state, gpu, models))
    too_small = 0 if contention.goes_by_level(state, gpu) else max(SMALL_BYTES, gpu.shortfall())

    def order(model: ModelRecord) -> tuple[object, ...]:
        size = model.place.bytes_on(gpu.id)
        is_too_small = size is not None and size < too_small
        return model not in crowded, is_too_small, *rules.eviction_order(model, size)

    queue.sort(key=order)
    is_crowded = queue[0] in crowded if queue else bool(crowded) or not models
    return Decision(why_not or _why_nothing_is_evicted(state, gpu, is_crowded), queue, staying)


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


def plan(state: State, demand: Demand, kind: PressureDemand) -> Plan:
    """Evicts one model. The next patrol then decides anew."""
    gpu = state.gpus.get(kind.gpu)
    if gpu is None or demand.outcomes:
        return Done()
    victim = decide(state, gpu).victim
    if victim is None:
        return Done()
    demand.waivers = contention.waivers_on(state, gpu)
    _describe(state, demand, gpu, victim)
    return Evict([Victim(victim, gpu)])


def _describe(state: State, demand: Demand, gpu: GpuTracker, victim: ModelRecord) -> None:
    """Gives the demand the most telling cause that is known, for its receipt."""
    title = notifications.title_of(state, gpu)
    available = size_text(gpu.measure.available)
    standing = gpu.level if contention.goes_by_level(state, gpu) else "running out"
    demand.who = None
    demand.reason = f"{standing} with {available} available"
    demand.because = f"the {title} had only {available} left"
    baseline = gpu.baselines.current
    if baseline and gpu.baselines.is_contended(gpu.measure, 0):
        demand.reason += f", down from {size_text(baseline.available)}"
        demand.because = f"something took {size_text(gpu.baselines.taken(gpu.measure))} of the {title}"
    if grower := contention.grower(state, gpu, victim):
        demand.who = grower.name
        demand.because = f"{grower.name} took {size_text(grower.bytes)} of the {title}"


def _why_it_is_not_short(state: State, gpu: GpuTracker) -> Reason | None:
    if gpu.level == "unknown":
        return UNKNOWN
    if contention.is_short(state, gpu):
        return None
    if not contention.goes_by_level(state, gpu):
        return NOT_RUNNING_OUT
    return NOT_YET if is_critical(level_of(gpu.thresholds, gpu.measure)) else CALM


def _why_nothing_is_evicted(state: State, gpu: GpuTracker, is_crowded: bool) -> Reason | None:
    waivers = contention.waivers_on(state, gpu)
    if on_their_way(state, gpu) or (gpu.awaits_release and not waivers.busy):
        return UNDER_WAY
    # Doubling is waived only under the floor and in an emergency, and those hold through a pause.
    if state.is_paused and not waivers.doubling:
        return PAUSED
    if gpu.stalled_at:
        return rules.FRUITLESS
    if not waivers.contention and (reason := _why_it_is_not_contended(state, gpu, is_crowded)):
        return reason
    if gpu.pooled and _would_be_calm(state, gpu, gpu.pooled, counted_as_used=False):
        return POOLED
    sizes = gpu.rehearsed.values()
    if sizes and (None in sizes or _would_be_calm(state, gpu, sum(filter(None, sizes)), counted_as_used=True)):
        return REHEARSED
    return None


def _why_it_is_not_contended(state: State, gpu: GpuTracker, is_crowded: bool) -> Reason | None:
    if gpu.baselines.awaits_reading and contention.goes_by_level(state, gpu):
        return JUST_LOADED
    is_expected = contention.load_makes_progress(state, gpu) or _job_is_within_its_grant(state, gpu)
    if is_expected and contention.fits(gpu):
        return LOADING
    return None if is_crowded else UNCONTENDED


def _job_is_within_its_grant(state: State, gpu: GpuTracker) -> bool:
    """Whether a job is running here, and all that was taken since it began is what a gate granted to it."""
    for model in state.loading.values():
        attempt = model.attempt
        if attempt and attempt.is_granted and model.traits.queues_jobs and attempt.need.bytes is not None:
            grown = tallies.growth(state, model, attempt.tally).get(gpu.id, 0)
            if 0 < grown <= attempt.promise.bytes.get(gpu.id, 0):
                return True
    return False


def _would_be_calm(state: State, gpu: GpuTracker, extra: int, *, counted_as_used: bool) -> bool:
    if state.settings.eviction.when == "running_out" and gpu.level != "emergency":
        # The shortfall already allows for the page pool.
        return gpu.shortfall() <= (extra if counted_as_used else 0)
    relieved = with_more_available(gpu.measure, extra, counted_as_used=counted_as_used)
    return not is_critical(level_of(gpu.thresholds, relieved, gpu.thresholds.hysteresis))


def _explain(state: State, gpu: GpuTracker, decision: Decision) -> None:
    """Logs why nothing is evicted, once for each reason for as long as the GPU is short."""
    if decision.reason and decision.reason.passing:
        return
    reasons = _reasons_of_models(state, decision) or _reasons_of_servers(state)
    if not gpu.told.reasons.issuperset(reasons):
        gpu.told.reasons.update(reasons)
        settings = ", ".join(dict.fromkeys(reason.setting for reason in reasons if reason.setting))
        text = "; ".join(reason.text for reason in reasons)
        state.log("warning", "nothing may be evicted", gpu=gpu.id, reason=text, setting=settings or None)


def _reasons_of_models(state: State, decision: Decision) -> list[Reason]:
    reasons = [reason for _, reason in decision.staying]
    if decision.reason and (decision.queue or reasons):
        reasons = [decision.reason]
    listed = (model for model in state.models() if model.listed and model.server.up)
    if any(rules.why_it_is_on_no_gpu(model) is rules.GPU_UNKNOWN for model in listed):
        reasons.append(rules.GPU_UNKNOWN)
    return list(dict.fromkeys(reasons))


def _reasons_of_servers(state: State) -> list[Reason]:
    servers = state.servers.values()
    if down := [Reason(f"server {server.traits.name} is down") for server in servers if server.up is False]:
        return down
    return [] if any(server.up is None for server in servers) else [NOTHING_LISTED]
