"""The plans that a demand can make, and how each is carried out.

Every eviction serves a demand, and goes the same way: observe the machine afresh, ask the servers that must be asked
whether a model is busy, unload one model, and plan again.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from vrammon.policy import schedule
from vrammon.policy.actions import AskBusy, Conclude, Observe, Progress
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import evictions, holdings, receipts, rules
from vrammon.policy.room import victims
from vrammon.policy.state.demand import COUNTDOWN, Demand, Wait
from vrammon.policy.state.model import ModelRecord, Pause
from vrammon.policy.state.reasons import Reason, Waivers
from vrammon.policy.state.store import State
from vrammon.values.demands import DemandKind, PressureDemand
from vrammon.values.launches import Answer, Request

# How soon a server is asked again whether a model is busy.
BUSY_AGAIN_S = 2.0
UNREACHABLE_AGAIN_S = 10.0
BLIND_AGAIN_S = 60.0

DRY_RUN = "Nothing was evicted, because this is a dry run; see eviction.dry_run, and `run --dry-run`."


class Victim(NamedTuple):
    model: ModelRecord
    gpu: GpuTracker | None  # The GPU whose counters judge the eviction.


class Evict(NamedTuple):
    victims: list[Victim]  # All that must be evicted, in order.


class Done(NamedTuple):
    """Ends a demand that needs no answer."""


Plan = Evict | Wait | Answer | Done


def make(state: State, ticket: int, kind: DemandKind, who: str | None, waivers: Waivers, wait_s: float = 0.0) -> Demand:
    deadline = state.now + (wait_s or state.settings.eviction.max_wait_s)
    demand = Demand(ticket, kind, who, since=state.now, deadline=deadline, waivers=waivers, made_at=state.now)
    state.demands[ticket] = demand
    return demand


def make_own(state: State, kind: DemandKind, waivers: Waivers) -> Demand:
    state.serial += 1
    return make(state, -state.serial, kind, None, waivers)


def observe(state: State, demand: Demand, awaited: Collection[str] = ()) -> Wait:
    """Has the servers listed and the counters read anew. Only the `awaited` servers are waited for if they are slow."""
    observation = demand.observation
    if observation.is_running:
        return Wait()
    is_brief = _is_brief(demand)
    servers = () if is_brief else state.servers.values()
    unheard = {server.traits.address for server in servers if server.up is None}
    lists = tuple(schedule.listing_of(state, server, anew=True) for server in servers)
    scan = not is_brief or not state.cards or any(card.sharing != "shared" for card in state.cards.values())
    devices = demand.kind.devices if isinstance(demand.kind, Request) else ()
    vendors = frozenset(device.vendor for device in devices)
    observation.is_running = True
    observation.is_fresh = False
    observation.began_at = state.now
    state.do(Observe(demand.ticket, lists, frozenset({*awaited, *unheard}), scan, vendors))
    return Wait()


def see_observed(state: State, demand: Demand) -> None:
    observation = demand.observation
    if not observation.is_running:
        return
    observation.is_running = False
    if not _is_brief(demand) and any(schedule.can_tell_more(state, server) for server in state.servers.values()):
        observe(state, demand)
    else:
        observation.is_fresh = True
        observation.count += 1


def follow(state: State, demand: Demand, plan: Plan) -> None:
    match plan:
        case Done():
            del state.demands[demand.ticket]
        case Answer():
            del state.demands[demand.ticket]
            state.do(Conclude(demand.ticket, plan))
        case Evict():
            _evict(state, demand, plan.victims)
        case Wait():
            demand.observation.is_fresh = False
            if plan.is_for_others:
                demand.waited_for = plan.reason
                demand.doubted_at = None  # When the others end, their memory may be slow to come back.
            if plan.reason:
                _say_why(state, demand, plan.reason)


def _say_why(state: State, demand: Demand, reason: str) -> None:
    """The status follows a countdown, but the one who waits is told of it only once."""
    is_news = reason.partition(COUNTDOWN)[0] != (demand.waiting_for or "").partition(COUNTDOWN)[0]
    demand.waiting_for = reason
    if is_news:
        state.do(Progress(demand.ticket, reason))


def take_turns(
    state: State, demand: Demand, models: Sequence[ModelRecord], why_not_due: Callable[[ModelRecord], str | None]
) -> Wait | None:
    """Returns what must be waited for before these models can give way. None does until all of them can."""
    staying = [model for model in models if not model.eviction]
    if not demand.outcomes:
        for model in staying:
            if reason := why_not_due(model):
                return Wait(reason, is_for_others=True)
    demand.closes |= {model.key for model in staying}
    for model in staying:
        if (model.phase == "loading" or model.is_busy) and not model.copy.hangs:
            return wait_for_work(model)
        obstacle = victims.why_it_stays(state, demand, model)
        if obstacle and obstacle.passing:
            return Wait(f"Waiting for {model.name}: {obstacle.text}", is_for_others=True)
    return None


def evict_next(state: State, models: Sequence[ModelRecord], gpus: Sequence[GpuTracker]) -> Evict | Wait:
    """Evicts these models one at a time, since each eviction may free more than was thought."""
    for gpu in gpus:
        if leaving := on_their_way(state, gpu, patiently=True):
            return wait_for_unload(leaving[0])
    staying = [model for model in models if not model.eviction]
    if not staying:
        return wait_for_unload(models[0])
    return Evict([Victim(model, main_gpu(model, gpus)) for model in staying])


def main_gpu(model: ModelRecord, gpus: Sequence[GpuTracker]) -> GpuTracker | None:
    """Returns the one of these GPUs on which the model holds most."""
    own = [gpu for gpu in gpus if gpu.id in model.place.gpus] or gpus
    return max(own, key=lambda gpu: holdings.held_by(model, gpu), default=None)


def is_cleared(state: State, demand: Demand, models: Collection[ModelRecord]) -> bool:
    """Checks every victim before the first is unloaded, so that a demand which cannot be met evicts nothing."""
    observation = demand.observation
    since = observation.began_at
    if since is None or not observation.is_fresh or any(model.server.answered_at < since for model in models):
        observe(state, demand, {model.traits.address for model in models})
        return False
    if demand.waivers.busy:
        return True
    unasked = [model for model in models if model.traits.asks_busy and model.usage.idle_at < since]
    for model in unasked:
        if not model.usage.asking_busy:
            model.usage.asking_busy = True
            state.do(AskBusy(model.key, model.name))
    return not unasked


def see_busy_answer(state: State, model: ModelRecord, busy: bool | None, error: str | None) -> None:
    model.usage.asking_busy = False
    if model.copy.hangs:
        model.usage.idle_at = state.now
    elif error:
        reason = Reason(f"asking whether it is busy failed: {error}", "thresholds.emergency")
        model.history.pause = Pause(state.now + UNREACHABLE_AGAIN_S, reason)
    elif busy:
        model.usage.last_used = state.now
        model.usage.was_seen = True
        model.history.pause = Pause(state.now + BUSY_AGAIN_S, rules.BUSY)
    elif busy is None and not model.traits.interrupt and not model.traits.gated:
        model.history.pause = Pause(state.now + BLIND_AGAIN_S, rules.CANNOT_SHOW_BUSY)
    else:
        model.usage.idle_at = state.now


def on_their_way(state: State, gpu: GpuTracker, *, patiently: bool = False) -> list[ModelRecord]:
    """Returns the leaving models whose bytes can be counted on.

    That is so for `settle` or, to whoever waits `patiently`, for as long as they are finishing an answer.
    """
    models = []
    for model in state.leaving.values():
        eviction = model.eviction
        if eviction is None or gpu.id not in eviction.gpus:
            continue
        if not eviction.overdue or eviction.delisted_at is not None or (patiently and model.is_busy):
            models.append(model)
    return models


def wait_for_work(model: ModelRecord) -> Wait:
    if model.phase == "loading" and not model.traits.queues_jobs:
        return Wait(f"Waiting for {model.name} to load", is_for_others=True)
    return Wait(f"Waiting for {model.name} to finish {_work_of(model)}", is_for_others=True)


def wait_for_unload(model: ModelRecord) -> Wait:
    is_overdue = bool(model.eviction and model.eviction.overdue)
    # Ollama lists even an idle model as busy for the moment that its unload takes.
    if model.is_busy and (is_overdue or model.usage.requests):
        return Wait(f"Waiting for {model.name} to finish {_work_of(model)} and unload", is_for_others=True)
    return Wait(f"Waiting for {model.name} to unload", is_for_others=model.is_busy or is_overdue)


def _work_of(model: ModelRecord) -> str:
    return "its jobs" if model.traits.queues_jobs else "its answer"


def _is_brief(demand: Demand) -> bool:
    """A launch that names no size has nothing to learn from a server, and a slow one would only delay it."""
    return isinstance(demand.kind, Request) and not demand.kind.wants_room


def _evict(state: State, demand: Demand, chosen: list[Victim]) -> None:
    if not is_cleared(state, demand, [victim.model for victim in chosen]):
        return
    model, gpu = chosen[0]
    demand.observation.is_fresh = False
    if state.settings.eviction.dry_run:  # Only the daemon's own demands get this far.
        _rehearse(state, demand, model, gpu)
    else:
        evictions.begin(state, model, gpu, demand)
    if isinstance(demand.kind, PressureDemand):
        del state.demands[demand.ticket]


def _rehearse(state: State, demand: Demand, model: ModelRecord, gpu: GpuTracker | None) -> None:
    receipts.rehearse(state, model, gpu, demand)
    demand.outcomes[model.key] = "dry_run"
    model.history.rehearsed_at = state.now
    if isinstance(demand.kind, PressureDemand):
        for each in state.gpus_named({*model.place.gpus, demand.kind.gpu}):
            each.rehearsed[model.key] = model.place.bytes_on(each.id)
