"""A request at a gate demands room for the model that it would load, and models in its way take turns with it."""

from typing import NamedTuple

from vrammon.policy import reservations, rules, sizes, visits
from vrammon.policy.actions import Examine
from vrammon.policy.demands import Evict, Plan, Queue, Wait, leaving_from, look, needed, on_their_way, waiting_for
from vrammon.policy.gpus import GpuState
from vrammon.policy.records import Demand, Model, Server
from vrammon.policy.sizes import Need
from vrammon.policy.state import State
from vrammon.values.models import Load
from vrammon.values.text import MIB, size_text
from vrammon.values.wishes import Visit

MARGIN_BYTES = 320 * MIB  # a runtime's own context, which no estimate has


class Space(NamedTuple):
    """What one GPU could give to a load."""

    gpu: GpuState
    free: int  # what it holds itself included
    movable: dict[Model, int]  # the models that may go sooner or later, in order, and what each holds or is about to
    reserved: dict[str, int]  # by launches, each under its command's name

    @property
    def reachable(self) -> int:
        return self.free + sum(self.movable.values())


def plan(state: State, demand: Demand, visit: Visit, queue: Queue) -> Plan:
    server = state.servers.get(visit.server)
    if server is None or (demand.examined and demand.load is None):
        return visits.forward(state, demand, None)
    if demand.examined is False or (demand.looking and not demand.reason):  # later looks must not cost it its place
        return Wait()
    model = visits.find(server, demand.load.model if demand.load else visit.use.model)
    if model and (wait := _why_it_must_wait(state, demand, model, queue)):
        return wait
    if model and visits.serves(model, visit.use):
        return visits.forward(state, demand, model)
    if model and (older := queue.awaited.get(model.key)):  # whatever lets that one in lets this one in too
        demand.bytes = older.bytes
        return Wait(older.waiting_for or f"Waiting for room for {model.name}")
    if demand.load is None:
        demand.examined = False
        state.do(Examine(demand.ticket, sum(gpu.measure.pool for gpu in state.home_of(server))))
        return Wait()
    if demand.looked_at is None:
        return look(state, demand)
    model = model or state.record_for(server, demand.load.model)
    need = sizes.need_of(state, model, demand.load)
    gpus = _gpus_for(state, server, demand.load, need)
    if state.is_paused or state.settings.eviction.dry_run or not gpus or any(gpu.free is None for gpu in gpus):
        return visits.let_it_load(state, demand, model, {}, should_fit=False)
    if any(gpu.measure.card.sharing == "exclusive" for gpu in gpus):
        need = need._replace(bytes=None)
    return _make_room(state, demand, model, need, [_space(state, demand, model, gpu, queue) for gpu in gpus], queue)


def _why_it_must_wait(state: State, demand: Demand, model: Model, queue: Queue) -> Wait | None:
    eviction = model.eviction
    if eviction and (not eviction.overdue or not model.listed or model.is_busy):
        demand.bytes = dict.fromkeys(eviction.gpus, model.place.size)
        return Wait(f"Waiting for {model.name} to go, so that it can load again")
    if model.key in queue.closed:
        demand.bytes = dict(model.place.gpus)
        return Wait(f"Waiting for {queue.closed[model.key]}, whose turn it is")
    return Wait(f"Waiting for {model.name} to wake") if model.restoring else None


def _gpus_for(state: State, server: Server, load: Load, need: Need) -> list[GpuState]:
    if load.device == "cpu":
        return [gpu for gpu in state.gpus.values() if gpu.measure.limit == "host"][:1]
    remembered = [state.gpus[name] for name in need.split if name in state.gpus and not server.traits.gpus]
    return (remembered or state.home_of(server)) if load.device == "gpu" else []


def _space(state: State, demand: Demand, wanted: Model, gpu: GpuState, queue: Queue) -> Space:
    outstanding, own = reservations.outstanding(state, gpu), wanted.place.bytes_on(gpu.id) if wanted.listed else 0
    loading = (model for name, model in state.loads.items() if name in outstanding)
    movable = {}
    for model in dict.fromkeys([*state.models_in(gpu), *leaving_from(state, gpu), *loading]):
        reason = rules.why_it_stays(state, model, demand.waivers)
        has_had_its_go = model.key in demand.outcomes and not model.eviction
        if model is not wanted and not has_had_its_go and (reason is None or reason.passing):
            taken = reservations.taken(state, gpu).get(model.reservation or "", 0)
            held = state.most_held([model], gpu) if model.listed or model.eviction else taken
            movable[model] = held + outstanding.get(model.reservation or "", 0)
    in_order = sorted(movable, key=lambda model: (not model.eviction, model.is_busy, *rules.eviction_order(model, gpu)))
    reserved = {
        each.who: each.bytes[gpu.id] if each.hold else outstanding[each.id]
        for each in reservations.launches(state)
        if outstanding.get(each.id) or (each.hold and each.bytes.get(gpu.id))
    }
    spoken_for = sum(outstanding.values()) - outstanding.get(wanted.reservation or "", 0) + queue.claimed[gpu.id]
    return Space(
        gpu, (gpu.free or 0) + (own or 0) - spoken_for, {model: movable[model] for model in in_order}, reserved
    )


def _shares(need: Need, spaces: list[Space]) -> list[float]:
    """As it was divided last time, else by what is free, or else by what could be."""
    by_free = sum(max(0, space.free) for space in spaces) >= (need.bytes or 0) + MARGIN_BYTES
    weights = [need.split.get(space.gpu.id, 0) for space in spaces]
    weights = weights if all(weights) else [max(1, space.free if by_free else space.reachable) for space in spaces]
    return [weight / sum(weights) for weight in weights]


def _make_room(state: State, demand: Demand, wanted: Model, need: Need, spaces: list[Space], queue: Queue) -> Plan:
    in_the_way: dict[Model, GpuState] = {}
    wants, should_fit = dict[str, int](), True
    for space, share in zip(spaces, _shares(need, spaces), strict=True):
        gpu, least = space.gpu, share * need.least
        margin = max(MARGIN_BYTES, gpu.thresholds.host_floor if gpu.measure.limit == "host" else 0)
        want = float("inf") if need.bytes is None else share * (need.bytes + margin)
        wants[gpu.id] = int(max(0, min(want, space.reachable)))
        demand.bytes[gpu.id] = None if need.bytes is None else int(share * need.bytes)
        if space.free >= want:
            continue
        if queue.claimed[gpu.id]:
            return Wait(f"Waiting behind an earlier request, for {_users_of(state, space)}")
        if space.reserved and space.reachable < want:
            return Wait(f"Waiting for {', '.join(space.reserved)}, for which memory is reserved")
        should_fit = should_fit and space.reachable >= least
        if space.reachable >= least or wanted.traits.spills:
            in_the_way |= dict.fromkeys(needed(space.movable, want - space.free), gpu)
    if not should_fit and not wanted.traits.spills:
        if wanted.traits.needs_restore:  # woken without room it may crash, and asleep it would hang the request
            return Wait(f"Waiting for room, which is held by {_users_of(state, spaces[0])}")
        in_the_way = {}
    victims = {
        model: gpu for model, gpu in in_the_way.items() if not (wanted.traits.swaps and model.server is wanted.server)
    }
    if not victims and not any(model.eviction for model in in_the_way):
        return visits.let_it_load(state, demand, wanted, wants, should_fit=should_fit)
    queue.awaited[wanted.key] = demand
    queue.claimed.update({name: max(1, size) for name, size in wants.items()})
    demand.reason = f"room for {demand.who}{f' ({size_text(need.bytes)})' * bool(need.bytes)} was asked for"
    demand.because = f"{demand.who} was asked for at the gate of {wanted.traits.name}"
    return _take_turns(state, demand, victims or in_the_way, spaces, queue)


def _take_turns(
    state: State, demand: Demand, victims: dict[Model, GpuState], spaces: list[Space], queue: Queue
) -> Plan:
    """Nothing goes until all that must go can."""
    settings, staying = state.settings.eviction, [model for model in victims if not model.eviction]

    def is_due(model: Model) -> bool:
        is_idle = not model.is_busy and state.now - model.last_used >= settings.min_idle_s
        return model.life == "resident" and (is_idle or state.now - model.turn_from >= settings.turn_s)

    if not demand.outcomes and (using := [model for model in staying if not is_due(model)]):
        return Wait(f"Waiting for {using[0].name} to {'load' if using[0].life == 'loading' else 'have its turn'}")
    queue.closed |= {model.key: demand.who or "" for model in staying}
    for model in staying:
        if reason := rules.why_it_stays(state, model, demand.waivers):
            return Wait(f"Waiting for {model.name}: {reason.text}")
    awaited = [model for space in spaces for model in on_their_way(state, space.gpu, patiently=True)]
    if not awaited and not staying:  # one that has not gone in its time is passed over, if others will do
        overdue = next(iter(victims))
        spaces = [
            space._replace(movable={model: size for model, size in space.movable.items() if not model.eviction})
            for space in spaces
        ]
        others = [
            (model, space.gpu) for space in spaces for model in space.movable if is_due(model) and not model.is_busy
        ]
        has_enough = all(space.reachable >= (demand.bytes[space.gpu.id] or 0) for space in spaces)
        return Evict([others[0]]) if others and has_enough else Wait(f"Waiting for {overdue.name} to go")
    if awaited:
        return Wait(waiting_for(awaited[0]).reason or f"Waiting for {awaited[0].name} to go")
    return Evict([(model, victims[model]) for model in staying])


def _users_of(state: State, space: Space) -> str:
    holders = (holder.name for holder in state.ownership.holders_of(space.gpu.measure)[0][:2])
    names = dict.fromkeys([*space.reserved, *(model.name for model in space.movable), *holders])
    return ", ".join(list(names)[:3]) or "other programs"
