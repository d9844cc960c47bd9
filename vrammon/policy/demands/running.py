"""A request that a gate has let through, from then until its end."""

from collections.abc import Mapping

from vrammon.policy import notifications
from vrammon.policy.actions import Conclude, Forward
from vrammon.policy.demands import restore, sizes
from vrammon.policy.demands.plans import Plan, Wait, look
from vrammon.policy.models import lifecycle, reservations
from vrammon.policy.state.records import Demand, ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Answer
from vrammon.values.models import Load, Use

LONGEST_RELOAD_S = 120.0  # a model that is still listed as it was has not needed one


def find(server: ServerRecord, name: str) -> ModelRecord | None:
    model = server.models.get(server.traits.key(name))
    if model and model.phase != "gone":
        return model
    return next((each for each in server.models.values() if each.listed and name in each.listed.aliases), model)


def serves(model: ModelRecord, use: Use) -> bool:
    """As it is, without taking more memory."""
    if model.phase in ("gone", "stopped") or model.restore_error:
        return False
    if model.traits.queues_jobs:
        return model.reservation is not None
    known = model.options, model.listed and model.listed.options
    return use.options is None or use.options in known or (model.options is None and not use.options)


def forward(state: State, demand: Demand, model: ModelRecord | None) -> Plan:
    if model:
        model.requests, model.last_used, model.use_seen = model.requests + 1, state.now, True
        demand.forwarded_at = state.now if model.reservation else None
    demand.model, state.in_flight[demand.ticket] = model, demand
    state.do(Forward(demand.ticket))
    return None


def forward_blindly(state: State, demand: Demand, server: ServerRecord, cause: str | None) -> Plan:
    """With a `cause`, it is not known what it is for, so it may be for any model."""
    if cause and server.up:
        tell_of_no_room(state, demand, server, f"it is not known what it would load: {cause}")
        demand.server, server.requests = server, server.requests + 1
    return forward(state, demand, None)


def tell_of_no_room(state: State, demand: Demand, server: ServerRecord, cause: str) -> None:
    model = demand.load.model if demand.load else None  # what a request says is not logged
    if server.told_of_no_room != (model, cause):
        server.told_of_no_room = model, cause
        state.log("warning", "no room was made for a request", server=server.traits.name, model=model, cause=cause)


def let_it_load(state: State, demand: Demand, model: ModelRecord, wants: Mapping[str, int], given: int | None) -> Plan:
    assert demand.load and isinstance(demand.kind, GateRequest)
    is_no_better = given is None or (model.failed_with is not None and not sizes.is_disproved(model, given))
    if demand.retrying and is_no_better:  # so the first answer stands
        return Answer()
    if model.restore_error and demand.woke_it:
        return Answer(refusal=(f"{model.name} could not be woken: {model.restore_error}",))
    reservations.reserve(state, model.name, wants, model)
    model.options, model.variant, model.given = demand.kind.use.options, demand.load.variant, given
    model.rule = model.rule if model.listed else state.rule_for((model.name, *demand.load.aliases))
    lifecycle.expect_load(state, model)
    if model.traits.needs_restore and not model.listed:
        demand.woke_it = True
        restore.restore(state, model)
        return Wait(f"Waiting for {model.name} to wake")
    return forward(state, demand, model)


def ended(state: State, demand: Demand) -> None:
    if model := demand.model:
        model.requests, model.last_used, model.request_ended_at = model.requests - 1, state.now, state.now
        demand.model = None
    if server := demand.server:
        demand.server, server.requests = None, server.requests - 1


def load_failed(state: State, demand: Demand, *, may_retry: bool) -> None:
    """It waits its turn again, now for all of the GPU, unless it was known not to fit."""
    model, forwarded_at = demand.model, demand.forwarded_at
    if model and forwarded_at is not None and model.loaded_at < forwarded_at:
        notifications.load_failed(state, model.server, model.name)
        reservation = state.reservations.get(model.reservation or "")
        if reservation is None or reservation.since <= forwarded_at:  # else it is being tried again
            sizes.learn_from_failure(model)
            lifecycle.end_load(state, model)
    # One that was thought to be resident may have gone since the last list.
    if model and may_retry and (forwarded_at is None or model.given is not None):
        demand.retrying = True
        _wait_again(state, demand)
    else:
        state.do(Conclude(demand.ticket, Answer()))


def _wait_again(state: State, demand: Demand) -> None:
    ended(state, state.in_flight.pop(demand.ticket))
    demand.outcomes, demand.reason = {}, ""
    state.demands = dict(sorted((state.demands | {demand.ticket: demand}).items(), key=lambda item: item[1].since))
    look(state, demand)


def _was_found_asleep(model: ModelRecord) -> bool:
    is_absent = not (model.listed or model.eviction or model.restoring) and model.server.answered_at > model.last_used
    return model.traits.needs_restore and is_absent


def see_reading(state: State) -> None:
    """A load's reservation ends once the counters show what it took, or its server shows that nothing is coming."""
    for demand in list(state.in_flight.values()):
        if (model := demand.model) and not demand.woke_it and _was_found_asleep(model):
            lifecycle.end_load(state, model)
            demand.load, demand.examined_at = Load(model.name), state.now  # it has gone on, and would hang for ever
            _wait_again(state, demand)
    for name, model in list(state.loads.items()):
        reservation, listed = state.reservations[name], model.listed
        sizes.learn(state, model)
        asked_at = model.server.answered_at if model.server.up else model.server.failed_at
        is_over = not (model.requests or model.restoring) and asked_at > max(model.request_ended_at, reservation.since)
        if model.traits.queues_jobs:
            is_done = is_over and not (listed and listed.busy and model.server.up)
        elif listed and not listed.loading:
            has_loaded = model.loaded_at >= reservation.since or state.now - reservation.since > LONGEST_RELOAD_S
            gpus = (state.gpus[gpu] for gpu in reservation.bytes if gpu in state.gpus)
            is_done = (has_loaded or is_over) and all(gpu.measure.at > model.loaded_at for gpu in gpus)
        else:
            is_done = is_over and not (listed and model.server.up)
        if is_done:
            lifecycle.end_load(state, model)
