"""A request that a gate lets through, from then until its end."""

from vrammon.policy import notifications
from vrammon.policy.actions import Conclude, Forward
from vrammon.policy.demands import plans, restore
from vrammon.policy.demands.plans import Done, Plan
from vrammon.policy.models import attempts
from vrammon.policy.state.demand import Demand, Examination, Observation, Retry
from vrammon.policy.state.loads import LoadAttempt, Need, Promise, Requester
from vrammon.policy.state.model import GaveWay, LoadedCopy, ModelRecord, RunningRequest, ServerRecord
from vrammon.policy.state.reasons import ASKED_FOR
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Answer
from vrammon.values.models import Load

REQUESTERS = {"request": "a request", "load": "vrammon load", "warm": "its warm rule"}


def admit(state: State, demand: Demand, model: ModelRecord, need: Need, promise: Promise) -> Plan:
    """Grants the room and lets the load begin. A stopped model is restored, and its request waits for that."""
    request = demand.kind
    load = demand.load
    assert load
    assert isinstance(request, GateRequest)
    attempt = attempts.begin(state, model, load, need, promise, _requester(state, demand, request))
    attempt.is_granted = True
    attempt.is_use = request.purpose == "request"
    attempt.is_filling = model.traits.is_service and model.listed is not None
    options = set() if request.use.options is None else {request.use.options}
    # The old copy, if there is one, holds its memory until its server replaces it.
    old = model.copy if model.listed else LoadedCopy()
    model.copy = LoadedCopy(load, options, counted=old.counted, gpus=old.gpus, is_borrowed=promise.is_borrowed)
    if not model.listed:
        model.rule = state.rule_for((model.name, *load.aliases))
        model.usage.keep_alive_s = None
    model.advance("load_expected")
    for victim in filter(None, map(state.model, {*demand.outcomes, *promise.displaces})):
        victim.history.gave_way = GaveWay(model.key, state.now)
    for other in state.demands.values():
        other.outcomes.pop(model.key, None)  # It has come back with a grant, so they may evict it again.
    if model.traits.needs_restore and not model.listed:
        return restore.start_for(state, demand, model)
    return forward(state, demand, model)


def forward(state: State, demand: Demand, model: ModelRecord | None) -> Plan:
    """Lets the request through, which ends its demand."""
    _register(state, demand, model, None)
    state.do(Forward(demand.ticket, model.name if model else None))
    return Done()


def forward_unexamined(state: State, demand: Demand, server: ServerRecord, error: str | None) -> Plan:
    """Forwards a request that loads nothing or, given an `error`, one that may be for any model of its server."""
    may_be_for_any = error is not None and bool(server.up)
    if may_be_for_any:
        tell_of_no_room(state, demand, server, f"it is not known what the request would load: {error}")
    _register(state, demand, None, server if may_be_for_any else None)
    state.do(Forward(demand.ticket, None))
    return Done()


def see_running(state: State, ticket: int, request: GateRequest, model_name: str | None) -> None:
    """Takes in a request that is already running, and that the policy was not asked about."""
    server = state.servers.get(request.server)
    if server is None:
        return
    demand = Demand(ticket, request, model_name, state.now, state.now, ASKED_FOR, made_at=state.now)
    model = None
    if model_name is not None:
        model = server.find(model_name)
        # A rebuilt policy has no list yet, and is told only of names that the server has confirmed.
        if model is None and server.listing is None:
            model = state.record_for(server, model_name)
    _register(state, demand, model, server if model_name is None else None)


def tell_of_no_room(state: State, demand: Demand, server: ServerRecord, cause: str) -> None:
    model = demand.load.model if demand.load else None  # What only the request says is not logged.
    if server.told_of_no_room != (model, cause):
        server.told_of_no_room = model, cause
        state.log("warning", "no room was made for a request", server=server.traits.name, model=model, cause=cause)


def end(state: State, ticket: int) -> None:
    request = state.running.pop(ticket)
    used = list(request.models)
    for model in request.models:
        model.usage.requests -= 1
    if server := request.server:
        server.requests -= 1
        server.request_ended_at = state.now
        used += [model for model in server.models.values() if model.listed]
    for model in used:
        model.usage.request_ended_at = state.now
        if _is_use(request.demand):
            model.usage.last_used = state.now
        # A model that is unloaded after each request may never be listed, but its turn has begun all the same.
        if model.usage.turn_from is None and model.usage.keep_alive_s == 0:
            model.usage.turn_from = state.now


def see_failure(state: State, ticket: int, *, may_retry: bool) -> None:
    """Takes in a reply that says that the load failed. The request waits again if more room may help."""
    request = state.running.get(ticket)
    if request is None or not request.models:
        state.do(Conclude(ticket, Answer()))
        return
    model = request.models[0]
    attempt = request.attempt or model.attempt
    if attempt and model.last_load.at < attempt.began_at:
        notifications.load_failed(state, model.server, model.name)
        if attempt is model.attempt:
            attempts.end(state, model, "failed")
    retry = _retry_after(attempt)
    if may_retry and retry:
        request.demand.retry = retry
        _wait_again(state, ticket)
    else:
        state.do(Conclude(ticket, Answer()))


def see_reading(state: State) -> None:
    """Wakes a server that someone put to sleep just before a request reached it, which would hang for ever."""
    for ticket, request in list(state.running.items()):
        demand = request.demand
        if request.models and _was_found_asleep(request.models[0]) and not demand.awaits_restore:
            model = request.models[0]
            attempts.discard(state, model)
            demand.examination = Examination(state.now, is_running=False, load=Load(model.name))
            _wait_again(state, ticket)


def _register(state: State, demand: Demand, model: ModelRecord | None, server: ServerRecord | None) -> None:
    """Counts the request as running on the model, or else on all of the server's models."""
    assert isinstance(demand.kind, GateRequest)
    use = demand.kind.use
    models = []
    if model:
        companions = map(model.server.find, demand.load.companions if demand.load else ())
        models = [model, *(each for each in companions if each and each.listed)]
        if use.keep_alive_s is not None:
            model.usage.keep_alive_s = use.keep_alive_s
        if model.attempt:
            model.attempt.calls |= use.calls
            model.attempt.is_use |= demand.kind.purpose == "request"
            model.attempt.has_work |= demand.kind.purpose == "request" and not use.may_be_light
    for each in models:
        each.usage.requests += 1
        if _is_use(demand):
            each.usage.last_used = state.now
            each.usage.was_seen = True
            state.kept_cold -= {each.key}
    if server:
        server.requests += 1
    state.running[demand.ticket] = RunningRequest(demand, server, tuple(models), model.attempt if model else None)


def _is_use(demand: Demand) -> bool:
    return not (isinstance(demand.kind, GateRequest) and demand.kind.purpose == "warm")


def _requester(state: State, demand: Demand, request: GateRequest) -> Requester:
    waited_s = state.now - demand.made_at
    waited_for = demand.waited_for or demand.waiting_for or None
    evicted = tuple(demand.evicted)
    demand.evicted.clear()  # A second try has a record of its own.
    return Requester(REQUESTERS[request.purpose], request.client, waited_s, waited_for, evicted)


def _retry_after(attempt: LoadAttempt | None) -> Retry | None:
    """Returns None if the load was known not to fit, so that another try would fare no better."""
    if attempt is None or not attempt.is_granted:
        return Retry(None)  # The model was thought to be resident, and may have gone since the last list.
    if attempt.promise.room is None:
        return None
    return Retry(None if attempt.was_disturbed else attempt.promise.room)


def _wait_again(state: State, ticket: int) -> None:
    demand = state.running[ticket].demand
    end(state, ticket)
    demand.outcomes = {}
    demand.observation = Observation()
    state.demands[ticket] = demand
    assert isinstance(demand.kind, GateRequest)
    plans.observe(state, demand, {demand.kind.server})


def _was_found_asleep(model: ModelRecord) -> bool:
    if not model.traits.needs_restore or model.traits.is_service:
        return False
    is_absent = not model.listed and not model.eviction and not model.restoration.is_running
    return is_absent and model.server.answered_at > model.usage.last_used
