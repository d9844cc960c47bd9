"""Every eviction serves a demand. Each kind of kind makes its plan, and what follows from a plan is the same for all:

look afresh, ask the servers that must be asked about busy, unload one model, and plan again.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vrammon.policy import schedule
from vrammon.policy.actions import AskBusy, Conclude, Observe, Progress
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import lifecycle, receipts, rules
from vrammon.policy.state.records import Demand, ModelRecord, Reason, Waivers
from vrammon.policy.state.store import State
from vrammon.values.demands import DemandKind, PressureDemand
from vrammon.values.launches import Answer, Request
from vrammon.values.models import Key

BUSY_AGAIN_S, UNREACHABLE_AGAIN_S, BLIND_AGAIN_S = 2.0, 10.0, 60.0  # how soon a server is asked about busy again

Victims = list[tuple[ModelRecord, GpuTracker | None]]


class Evict(NamedTuple):
    victims: Victims  # all that must go, in order


class Wait(NamedTuple):
    reason: str = ""  # empty if it is over in a moment


Plan = Evict | Wait | Answer | None  # the last two end it


@dataclass
class Queue:
    """What the older demands are waiting for, in one pass over them."""

    claimed: Counter[str] = field(default_factory=Counter)  # bytes, by GPU
    closed: dict[Key, str] = field(default_factory=dict)  # models whose turn is over, and whose turn is next
    awaited: dict[Key, Demand] = field(default_factory=dict)  # the oldest request that waits for each model
    queued_on: list[tuple[str, set[str]]] = field(default_factory=list)  # each launch that waits, with its GPUs


def make(state: State, ticket: int, kind: DemandKind, who: str | None, waivers: Waivers, wait_s: float = 0.0) -> Demand:
    deadline = state.now + (wait_s or state.settings.eviction.max_wait_s)
    state.demands[ticket] = Demand(ticket, kind, who, state.now, deadline, waivers)
    return state.demands[ticket]


def make_own(state: State, kind: DemandKind, waivers: Waivers) -> Demand:
    state.own_tickets -= 1
    return make(state, state.own_tickets, kind, None, waivers)


def look(state: State, demand: Demand, awaited: Collection[str] = ()) -> Wait:
    """A launch that names no size has nothing to learn from a server, and a slow one would only delay it."""
    kind = demand.kind
    devices = kind.devices if isinstance(kind, Request) else ()
    is_brief = isinstance(kind, Request) and not kind.need
    servers = () if is_brief else state.servers.values()
    unheard = {server.traits.address for server in servers if server.up is None}
    lists = tuple(schedule.listing_of(state, server, anew=True) for server in servers)
    scan = not is_brief or any(card.sharing != "shared" for card in state.cards.values()) or not state.cards
    vendors = frozenset(device.vendor for device in devices)
    demand.looking, demand.looked_at = True, state.now
    state.do(Observe(demand.ticket, lists, frozenset({*awaited, *unheard}), scan, vendors))
    return Wait()


def looked(state: State, demand: Demand) -> None:
    demand.looking, demand.fresh = False, True
    is_brief = isinstance(demand.kind, Request) and not demand.kind.need
    if not is_brief and any(schedule.can_tell_more(state, server) for server in state.servers.values()):
        look(state, demand)


def follow(state: State, demand: Demand, plan: Plan) -> None:
    if plan is None or isinstance(plan, Answer):
        del state.demands[demand.ticket]
        state.actions += [Conclude(demand.ticket, plan)] if plan else []
    elif isinstance(plan, Evict):
        _evict(state, demand, plan.victims)
    elif not demand.looking:
        demand.fresh = False
        if plan.reason and plan.reason != demand.waiting_for:
            demand.waiting_for = plan.reason
            state.do(Progress(demand.ticket, plan.reason))


def is_cleared(state: State, demand: Demand, victims: Victims) -> bool:
    """Every victim is checked before the first goes, so that a demand which cannot be met evicts nothing."""
    since, models = demand.looked_at, [model for model, _ in victims]
    if demand.looking:
        return False
    if since is None or not demand.fresh or any(model.server.answered_at < since for model in models):
        look(state, demand, {model.traits.address for model in models})
        return False
    unasked = [
        model for model in models if model.traits.asks_busy and model.idle_at < since and not demand.waivers.busy
    ]
    for model in unasked:
        if not model.asking_busy:
            model.asking_busy = True
            state.do(AskBusy(model.key, model.name))
    return not unasked


def busy_answered(state: State, model: ModelRecord, busy: bool | None, error: str | None) -> None:
    model.asking_busy = False
    if error:
        reason = Reason(f"asking whether it is busy failed: {error}", "thresholds.emergency")
        model.left_alone = state.now + UNREACHABLE_AGAIN_S, reason
    elif busy:
        model.last_used, model.use_seen, model.left_alone = state.now, True, (state.now + BUSY_AGAIN_S, rules.BUSY)
    elif busy is None and not (model.traits.interrupt or model.traits.gated):
        model.left_alone = state.now + BLIND_AGAIN_S, rules.CANNOT_SHOW_BUSY
    else:
        model.idle_at = state.now


def leaving_from(state: State, gpu: GpuTracker) -> list[ModelRecord]:
    return [model for model in state.leaving.values() if model.eviction and gpu.id in model.eviction.gpus]


def on_their_way(state: State, gpu: GpuTracker, *, patiently: bool = False) -> list[ModelRecord]:
    """Their bytes count for `settle` or, to whoever has a deadline, for as long as they are finishing an answer."""
    return [
        model
        for model in leaving_from(state, gpu)
        if model.eviction
        and (not model.eviction.overdue or model.eviction.delisted_at is not None or (patiently and model.is_busy))
    ]


def waiting_for(model: ModelRecord) -> Wait:
    if model.is_busy or (model.eviction and model.eviction.overdue):
        return Wait(f"Waiting for {model.name} to {'finish its answer and ' * model.is_busy}go")
    return Wait()


def needed(sizes: Mapping[ModelRecord, int], missing: float) -> list[ModelRecord]:
    """The first of them that cover `missing`, less any that a later, larger one makes needless."""
    chosen: dict[ModelRecord, int] = {}
    for model, size in sizes.items():
        if missing > 0:
            chosen[model], missing = size, missing - size
    for model, size in reversed(list(chosen.items())[:-1]):
        if missing + size <= 0:
            missing += chosen.pop(model)
    return list(chosen)


def _evict(state: State, demand: Demand, victims: Victims) -> None:
    if not is_cleared(state, demand, victims):
        return
    (model, gpu), demand.fresh = victims[0], False
    if not state.settings.eviction.dry_run:
        lifecycle.evict(state, model, gpu, demand)
    else:  # only the daemon's own demands get this far
        receipts.rehearse(state, model, gpu, demand)
        demand.outcomes[model.key], model.rehearsed_at = "dry_run", state.now
        for name in {*model.place.gpus, gpu and gpu.id} if isinstance(demand.kind, PressureDemand) else ():
            if name in state.gpus:
                state.gpus[name].rehearsed[model.key] = model.place.bytes_on(name)
    if isinstance(demand.kind, PressureDemand):
        del state.demands[demand.ticket]
