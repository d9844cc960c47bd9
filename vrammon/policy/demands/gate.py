"""A request at a gate: it is forwarded if its model is there, and otherwise `loading` makes room for that model."""

from vrammon.policy import notifications
from vrammon.policy.actions import Examine
from vrammon.policy.demands import loading, restore, running, waits, warm_loading
from vrammon.policy.demands.plans import Evict, Plan, observe, wait_for_unload
from vrammon.policy.models import holdings, sizes
from vrammon.policy.room import queue
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Examination, Wait
from vrammon.policy.state.loads import Promise
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Answer
from vrammon.values.models import Load, Use

EXPIRY_S = 2.0  # A server unloads a model within this time of its expiry.
UNFILLED_SHARE = 0.5  # A service that holds less than this share of its size has yet to load its weights.


def plan(state: State, demand: Demand, request: GateRequest, waiting: Queue) -> Plan:
    server = state.servers.get(request.server)
    if server is None:
        return running.forward(state, demand, None)
    own_limit_s = queue.rule_of(state, demand).max_wait_s
    if own_limit_s is not None:
        demand.deadline = max(demand.deadline, demand.made_at + own_limit_s)
    result = _plan(state, demand, request, server, waiting)
    if not isinstance(result, Wait):
        return result
    if request.purpose == "warm" and result.is_for_others:
        return warm_loading.give_up(state, request)
    is_out_of_time = state.now >= demand.deadline and bool(demand.waiting_for)
    if is_out_of_time or (result.is_for_others and loading.is_past_own_limit(state, demand)):
        return _time_out(state, demand, server, result)
    return result


def _plan(state: State, demand: Demand, request: GateRequest, server: ServerRecord, waiting: Queue) -> Plan:
    examination = demand.examination
    if examination and examination.is_running:
        return Wait()
    if examination and examination.load is None:
        return running.forward_unexamined(state, demand, server, examination.error)
    load = demand.load
    model = server.find(load.model if load else request.use.model)
    if model and (obstacle := _why_it_takes_no_request(state, demand, model)):
        return obstacle
    if model and _serves(model, request.use, load) and not _may_fill(state, model, request):
        return _plan_for_resident(state, demand, request, model, waiting)
    if model and model.key in waiting.awaited:
        return _follow(demand, model, waiting)
    if load and not server.up and state.now - server.answered_at >= waits.SILENCE_S:
        return _plan_without_list(state, demand, server)
    # Nothing is evicted for a server that has stopped answering since it was asked.
    if examination is None or load is None or server.failed_at > examination.asked_at:
        return _examine(state, demand, server)
    if not demand.observation.count:
        return observe(state, demand)
    model = model or state.record_for(server, load.model)
    if request.purpose == "warm":
        return warm_loading.plan(state, demand, request, model, waiting)
    result = loading.plan(state, demand, model, load, waiting)
    if isinstance(result, Evict | Wait):
        waiting.awaited[model.key] = demand, result if isinstance(result, Wait) else Wait()
    return result


def _plan_without_list(state: State, demand: Demand, server: ServerRecord) -> Plan:
    """Serves a client whose server answers it but not vrammon, as when only the client has the key."""
    if server.failed_at < demand.made_at or not demand.observation.count:
        return observe(state, demand, {server.traits.address})  # The server may only just have started.
    # The model may be loaded already, and every request would then evict for nothing.
    running.tell_of_no_room(state, demand, server, f"its server's models cannot be listed: {server.cause}")
    return running.forward(state, demand, None)


def _examine(state: State, demand: Demand, server: ServerRecord) -> Wait:
    demand.examination = Examination(state.now)
    state.do(Examine(demand.ticket, sum(gpu.measure.pool for gpu in state.home_of(server))))
    return Wait()


def _follow(demand: Demand, model: ModelRecord, waiting: Queue) -> Wait:
    """Whatever lets an earlier request for the same model in lets this one in too."""
    earlier, wait = waiting.awaited[model.key]
    demand.bytes = earlier.bytes
    return wait


def _why_it_takes_no_request(state: State, demand: Demand, model: ModelRecord) -> Wait | Answer | None:
    eviction = model.eviction
    if eviction and (not eviction.overdue or not model.listed or model.is_busy):
        demand.bytes = dict.fromkeys(eviction.gpus, model.place.size)
        wait = wait_for_unload(model)
        return wait._replace(reason=f"{wait.reason}, so that it can load again")
    # A job's own call must not wait for whoever is waiting for that job.
    is_own_call = queue.lending_job(state, demand) is not None
    if not is_own_call and (closer := queue.closer_of(state, model, demand)):
        demand.bytes = dict(model.place.gpus)
        return Wait(f"Waiting for {closer}, whose turn it is", is_for_others=True)
    if not is_own_call and not queue.lending_launch(state, demand) and loading.is_overdrawn(state, model):
        demand.bytes = dict(model.place.gpus)
        return Wait(f"Waiting for the job whose memory {model.name} has borrowed", is_for_others=True)
    return restore.why_it_is_not_ready(state, demand, model)


def _serves(model: ModelRecord, use: Use, load: Load | None) -> bool:
    """Whether the model can answer the request without a further load."""
    if model.phase in ("gone", "stopped"):
        return False
    copy = model.copy
    if model.traits.queues_jobs:
        return model.attempt is not None and (use.options or "") in model.attempt.variants
    if use.options is None or use.options in copy.options:
        return True
    listed_options = model.listed.options if model.listed and not model.attempt else None
    if load is None:
        return copy.load is None and use.options == listed_options
    if copy.load and copy.load.variant == load.variant and load.variant:
        return True
    if load.options is not None:
        return load.options == listed_options
    return copy.load is None and not use.options  # Nothing tells how it was loaded, so the defaults are assumed.


def _may_fill(state: State, model: ModelRecord, request: GateRequest) -> bool:
    """Whether the request needs room although its service runs, since many load their weights at their first use."""
    if not model.traits.is_service or request.purpose != "request" or model.attempt or model.usage.requests:
        return False
    gpus = state.gpus_of(model)
    if model.copy.has_worked and not any(holdings.is_sized(model, gpu) for gpu in gpus):
        return False
    size = sizes.need_of(state, model, Load(model.name)).bytes or 0
    return sum(holdings.held_by(model, gpu) for gpu in gpus) < UNFILLED_SHARE * size


def _plan_for_resident(state: State, demand: Demand, request: GateRequest, model: ModelRecord, waiting: Queue) -> Plan:
    if request.purpose == "warm":
        return warm_loading.finish(state, demand, request)
    if demand.retry and not demand.observation.count:
        return observe(state, demand, {model.traits.address})
    is_list_outdated = bool(model.server.up) and model.server.answered_at < model.attempt_ended_at
    if model.phase == "loading" and not model.attempt and is_list_outdated:
        return observe(state, demand, {model.traits.address})  # Its load has failed since its server listed it.
    if not model.usage.requests and not model.attempt:
        if _may_have_gone(state, model) and not demand.observation.count:
            return observe(state, demand, {model.traits.address})
        if _is_expiring(state, model):
            return Wait()
        if reload := loading.plan_reload(state, demand, model, waiting):
            return reload
    if request.use.options is not None and not model.traits.queues_jobs:
        model.copy.options.add(request.use.options)
    return running.forward(state, demand, model)


def _may_have_gone(state: State, model: ModelRecord) -> bool:
    """Whether anything suggests that the model has gone since its server last listed it."""
    if not model.server.up:
        return True
    expires_at = model.expires_at
    if expires_at is not None and model.server.answered_at < expires_at + EXPIRY_S <= state.now + EXPIRY_S:
        return True
    return holdings.has_fallen_since_list(model, state.gpus_of(model))


def _is_expiring(state: State, model: ModelRecord) -> bool:
    """Whether its server is unloading it now. A request that crossed that would load it without room being made."""
    expires_at = model.expires_at
    return expires_at is not None and expires_at <= state.now < expires_at + EXPIRY_S


def _time_out(state: State, demand: Demand, server: ServerRecord, wait: Wait) -> Plan:
    """Refuses the request, or forwards it where that is asked for, or where its server would have kept it waiting."""
    rule = queue.rule_of(state, demand)
    is_passed_on = wait.is_for_own_server and rule.max_wait_s is None
    assert isinstance(demand.kind, GateRequest)
    load = demand.load
    model = server.find(load.model if load else demand.kind.use.model)
    is_asleep = model is not None and loading.must_have_room(model)
    if demand.retry or is_asleep or not (rule.on_timeout == "forward" or is_passed_on):
        return Answer(refusal=(notifications.wait_expired(state, demand, wait.reason or demand.waiting_for),))
    if model and (model.eviction or model.attempt or _serves(model, demand.kind.use, load)):
        return running.forward(state, demand, model)
    if load is None:
        return wait if demand.examination else _examine(state, demand, server)
    model = model or state.record_for(server, load.model)
    running.tell_of_no_room(state, demand, server, "its wait has ended, so it is forwarded as it is")
    return running.admit(state, demand, model, sizes.need_of(state, model, load), Promise())
