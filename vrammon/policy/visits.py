"""A request that a gate has let through, from then until its end."""

from collections.abc import Mapping

from vrammon.policy import life, reservations, restoring, sizes, telling
from vrammon.policy.actions import Conclude, Forward
from vrammon.policy.demands import Plan, Wait, look
from vrammon.policy.records import Demand, Model, Server
from vrammon.policy.state import State
from vrammon.values.launches import Answer
from vrammon.values.models import Use
from vrammon.values.wishes import Visit

LONGEST_RELOAD_S = 120.0  # a model that is still listed as it was has not needed one


def find(server: Server, name: str) -> Model | None:
    model = server.models.get(server.traits.key(name))
    if model and model.life != "gone":
        return model
    return next((each for each in server.models.values() if each.listed and name in each.listed.aliases), model)


def serves(model: Model, use: Use) -> bool:
    """As it is, without taking more memory."""
    if model.life in ("gone", "stopped") or model.restore_error:
        return False
    if model.traits.queues_jobs:
        return model.reservation is not None
    known = model.options, model.listed and model.listed.options
    return use.options is None or use.options in known or (model.options is None and not use.options)


def forward(state: State, demand: Demand, model: Model | None) -> Plan:
    if model:
        model.requests, model.last_used, model.use_seen = model.requests + 1, state.now, True
        demand.forwarded_at = state.now if model.reservation else None
    demand.model, state.in_flight[demand.ticket] = model, demand
    state.do(Forward(demand.ticket))
    return None


def let_it_load(state: State, demand: Demand, model: Model, wants: Mapping[str, int], *, should_fit: bool) -> Plan:
    assert demand.load and isinstance(demand.wish, Visit)
    if demand.retrying and not demand.outcomes:  # nothing more can go, so the first answer stands
        return Answer()
    if model.restore_error and demand.woke_it:
        return Answer(refusal=(f"{model.name} could not be woken: {model.restore_error}",))
    held = {gpu: (model.place.bytes_on(gpu) or 0) if model.listed else 0 for gpu in wants}
    reservations.reserve(state, model.name, {gpu: max(0, size - held[gpu]) for gpu, size in wants.items()}, model)
    model.options, model.variant, model.should_fit = demand.wish.use.options, demand.load.variant, should_fit
    model.rule = model.rule if model.listed else state.rule_for((model.name, *demand.load.aliases))
    life.expect_load(state, model)
    if model.traits.needs_restore and not model.listed:
        demand.woke_it = True
        restoring.restore(state, model)
        return Wait(f"Waiting for {model.name} to wake")
    return forward(state, demand, model)


def ended(state: State, demand: Demand) -> None:
    if model := demand.model:
        model.requests, model.last_used, model.request_ended_at = model.requests - 1, state.now, state.now
        demand.model = None


def load_failed(state: State, demand: Demand, *, may_retry: bool) -> None:
    """It waits its turn again, now for all of the GPU, unless it was known not to fit."""
    model = demand.model if demand.forwarded_at is not None else None
    if model:
        telling.load_failed(state, model.server, model.name)
        reservation = state.reservations.get(model.reservation or "")
        if reservation is None or reservation.since <= (demand.forwarded_at or 0):  # else it is being tried again
            model.ran_out = model.should_fit
            life.end_load(state, model)
    if not (model and model.should_fit and may_retry):
        return state.do(Conclude(demand.ticket, Answer()))
    ended(state, state.in_flight.pop(demand.ticket))
    demand.retrying, demand.outcomes, demand.reason = True, {}, ""
    state.demands = dict(sorted((state.demands | {demand.ticket: demand}).items(), key=lambda item: item[1].since))
    look(state, demand)
    return None


def see_reading(state: State) -> None:
    """A load's reservation ends once the counters show what it took, or its server shows that nothing is coming."""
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
            life.end_load(state, model)
