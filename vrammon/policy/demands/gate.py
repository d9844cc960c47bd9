"""A request at a gate demands room for the model that it would load, and models in its way take turns with it."""

from vrammon.policy.actions import Examine
from vrammon.policy.demands import running, sizes
from vrammon.policy.demands.plans import Evict, Plan, Queue, Wait, look, needed, on_their_way, waiting_for
from vrammon.policy.demands.sizes import Need
from vrammon.policy.demands.spaces import MARGIN_BYTES, Space, gpus_for, replaced_by, shares_of, space_on, users_of
from vrammon.policy.gpus.baselines import STEP_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations, rules
from vrammon.policy.state.records import Demand, ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.text import size_text

SILENCE_S = 30.0


def plan(state: State, demand: Demand, visit: GateRequest, queue: Queue) -> Plan:
    server = state.servers.get(visit.server)
    if server is None:
        return running.forward(state, demand, None)
    if demand.examined and demand.load is None:
        return running.forward_blindly(state, demand, server, demand.doubt)
    if demand.examined is False or (demand.looking and not demand.reason):  # later looks must not cost it its place
        return Wait()
    model = running.find(server, demand.load.model if demand.load else visit.use.model)
    if model and (wait := _why_it_must_wait(state, demand, model, queue)):
        return wait
    if model and running.serves(model, visit.use):
        return running.forward(state, demand, model)
    if model and (older := queue.awaited.get(model.key)):  # whatever lets that one in lets this one in too
        demand.bytes = older.bytes
        return Wait(older.waiting_for or f"Waiting for room for {model.name}")
    if demand.load is None or server.failed_at > demand.examined_at:  # nothing may go for a server that has gone
        demand.examined, demand.examined_at = False, state.now
        state.do(Examine(demand.ticket, sum(gpu.measure.pool for gpu in state.home_of(server))))
        return Wait()
    if demand.looked_at is None:
        return look(state, demand)
    model = model or state.record_for(server, demand.load.model)
    need = sizes.need_of(state, model, demand.load)
    gpus = gpus_for(state, server, demand.load, need)
    if (_is_passive(state) and not _is_asleep(model)) or not gpus or any(gpu.free is None for gpu in gpus):
        return running.let_it_load(state, demand, model, {}, None)
    spaces = [space_on(state, demand, model, gpu, queue) for gpu in gpus]
    is_exclusive = any(gpu.measure.card.sharing == "exclusive" for gpu in gpus)
    if is_exclusive or sizes.is_disproved(model, sum(space.reachable for space in spaces)):
        need = need._replace(bytes=None)
    return _make_room(state, demand, model, need, spaces, queue)


def _is_passive(state: State) -> bool:
    return state.is_paused or state.settings.eviction.dry_run


def _is_asleep(model: ModelRecord) -> bool:
    """Woken without room it may crash, and asleep it would hang the request."""
    return model.traits.needs_restore and not model.listed


def _why_it_must_wait(state: State, demand: Demand, model: ModelRecord, queue: Queue) -> Wait | None:
    eviction = model.eviction
    if eviction and (not eviction.overdue or not model.listed or model.is_busy):
        demand.bytes = dict.fromkeys(eviction.gpus, model.place.size)
        return Wait(f"Waiting for {model.name} to go, so that it can load again")
    swapped_for = (each.name for each in state.loads.values() if _holds_up(state, model, each))
    if whose := queue.closed.get(model.key) or next(swapped_for, None):
        demand.bytes = dict(model.place.gpus)
        return Wait(f"Waiting for {whose}, whose turn it is")
    return Wait(f"Waiting for {model.name} to wake") if model.restoring else None


def _holds_up(state: State, model: ModelRecord, loading: ModelRecord) -> bool:
    """A server swaps a model out only between its requests, and may never see such a moment.

    It may also swap for reasons of its own, which shows in a load that does not begin.
    """
    if (
        loading.server is not model.server
        or model.traits.drops in ("count", "never")
        or not _has_had_turn(state, model)
    ):
        return False
    reservation = state.reservations[loading.reservation or ""]
    gpus = (state.gpus[gpu] for gpu in reservation.bytes if gpu in state.gpus)
    has_begun = max((reservations.taken(state, gpu)[reservation.id] for gpu in gpus), default=STEP_BYTES) >= STEP_BYTES
    is_stuck = not has_begun and state.now - reservation.since >= state.settings.eviction.turn_s
    return not loading.listed and (model.key in loading.displaces or is_stuck)


def _has_had_turn(state: State, model: ModelRecord) -> bool:
    return model.phase == "resident" and state.now - model.turn_from >= state.settings.eviction.turn_s


def _make_room(
    state: State, demand: Demand, wanted: ModelRecord, need: Need, spaces: list[Space], queue: Queue
) -> Plan:
    in_the_way: dict[ModelRecord, GpuTracker] = {}
    wants, should_fit = dict[str, int](), True
    for space, share in zip(spaces, shares_of(need, spaces), strict=True):
        gpu, least = space.gpu, share * need.least
        margin = max(MARGIN_BYTES, gpu.thresholds.host_floor if gpu.measure.limit == "host" else 0)
        want = float("inf") if need.bytes is None else share * (need.bytes + margin)
        wants[gpu.id] = int(max(0, min(want, space.reachable)))
        demand.bytes[gpu.id] = None if need.bytes is None else int(share * need.bytes)
        if space.free >= want:
            continue
        if queue.claimed[gpu.id]:
            return Wait(f"Waiting behind an earlier request, for {users_of(state, space)}")
        if gpu.awaits_release:
            return Wait("Waiting for the memory of a model that has just gone")
        if space.reserved and space.reachable < want:
            unknown = "; its own size is unknown, so it needs the whole GPU (see models[].needs)" * (need.bytes is None)
            return Wait(f"Waiting for {', '.join(space.reserved)}, for which memory is reserved{unknown}")
        should_fit = should_fit and space.reachable >= least
        if space.reachable >= least or wanted.traits.spills:
            in_the_way |= dict.fromkeys(needed(space.movable, want - space.free), gpu)
    if not should_fit and (silent := _just_fallen_silent(state, spaces)):
        return Wait(f"Waiting for {silent.traits.name} to answer")
    if not should_fit and not wanted.traits.spills:
        if _is_asleep(wanted):
            return Wait(f"Waiting for room, which is held by {users_of(state, spaces[0])}")
        in_the_way = {}
    left_to_it = wanted.server.models.values() if _may_choose(state, demand, wanted.server) else ()
    victims = {model: gpu for model, gpu in in_the_way.items() if model not in left_to_it}
    if not victims and not any(model.eviction for model in in_the_way):
        if not should_fit:
            most = size_text(max(0, sum(space.reachable for space in spaces)))
            cause = f"it seems to need {size_text(need.least)}, and {most} can be had; models[].needs overrules that"
            running.tell_of_no_room(state, demand, wanted.server, cause)
        given = sum(space.free + sum(space.movable.get(model, 0) for model in left_to_it) for space in spaces)
        wanted.displaces = [model.key for model in (*in_the_way, *replaced_by(demand, wanted.server))]
        more = {space.gpu.id: max(0, wants[space.gpu.id] - space.own) for space in spaces}
        return running.let_it_load(state, demand, wanted, more, given if should_fit else None)
    if _is_passive(state):
        return Wait(f"Waiting for room, which is not made during a {'pause' if state.is_paused else 'dry run'}")
    queue.awaited[wanted.key] = demand
    for space in spaces:  # what is free beyond its need, once they have gone, may go to a later request
        coming = sum(space.movable.get(model, 0) for model in in_the_way)
        queue.claimed[space.gpu.id] += max(1, wants[space.gpu.id] - space.own - coming)
    demand.reason = f"room for {demand.who}{f' ({size_text(need.bytes)})' * bool(need.bytes)} was asked for"
    demand.because = f"{demand.who} was asked for at the gate of {wanted.traits.name}"
    return _take_turns(state, demand, victims or in_the_way, spaces, queue)


def _just_fallen_silent(state: State, spaces: list[Space]) -> ServerRecord | None:
    """Its models cannot go while it does not answer, but one slow list is no reason to fail a load."""
    gpus = {space.gpu.id for space in spaces}
    silent = (
        model for model in state.models() if model.listed and not model.server.up and gpus & model.place.gpus.keys()
    )
    return next((model.server for model in silent if state.now - model.server.answered_at < SILENCE_S), None)


def _may_choose(state: State, demand: Demand, server: ServerRecord) -> bool:
    """A server that swaps its own models knows nothing of pins and priorities."""
    models = [model for model in server.models.values() if model.listed]
    has_pin = any(
        rule(state, model, demand.waivers) for model in models for rule in (rules.pinned, rules.may_be_pinned)
    )
    return (
        server.traits.drops in ("memory", "groups")
        and not has_pin
        and len({model.rule.priority for model in models}) <= 1
    )


def _take_turns(
    state: State, demand: Demand, victims: dict[ModelRecord, GpuTracker], spaces: list[Space], queue: Queue
) -> Plan:
    """Nothing goes until all that must go can."""
    settings, staying = state.settings.eviction, [model for model in victims if not model.eviction]

    def is_due(model: ModelRecord) -> bool:
        is_idle = not model.is_busy and state.now - model.last_used >= settings.min_idle_s
        return (model.phase == "resident" and is_idle) or _has_had_turn(state, model)

    if not demand.outcomes and (using := [model for model in staying if not is_due(model)]):
        return Wait(f"Waiting for {using[0].name} to {'load' if using[0].phase == 'loading' else 'have its turn'}")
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
