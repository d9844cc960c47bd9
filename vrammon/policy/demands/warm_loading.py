"""Finds room for one try to load a `warm` model. The try takes only what nobody else wants, and never waits."""

from vrammon.policy.demands import loading, plans, restore, running, swapping
from vrammon.policy.demands.plans import Plan
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations, sizes
from vrammon.policy.room import ledger, queue, victims
from vrammon.policy.room.fitting import Fit
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.model import ModelRecord, ServerRecord, Warming
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Answer, Request
from vrammon.values.models import Load

NO_ROOM = "there is no room for it"


def plan(state: State, demand: Demand, request: GateRequest, model: ModelRecord, waiting: Queue) -> Plan:
    """Loads the model if it fits, or if only idle models of a lower priority are in its way."""
    load = demand.load
    assert load
    warming = _warming_of(state, request)
    is_new_name = warming.model is None
    warming.model = load.model
    # Only now is it known which model an alias stands for, and so with which options that was last loaded.
    has_other_options = last_options(state, model.server, request.name) not in (None, request.use.options)
    if (is_new_name and has_other_options) or model.key in state.kept_cold or model.listed or _others_wait(state):
        return give_up(state, request)
    if not queue.rule_of(state, demand).warm:
        return _refuse(state, request, model, "an earlier rule under `models` matches it, and is not warm")
    fit = loading.assess(state, demand, model, load, waiting)
    if fit is None:
        if _may_load_blindly(state, load):
            return loading.plan(state, demand, model, load, waiting)
        return _refuse(state, request, model, "it is not known whether there is room for it")
    for books in fit.ledgers:
        books.grantable -= _wanted_by_launches(state, books.gpu)
    chosen = _victims_for(state, demand, fit)
    if chosen is None:
        return _refuse(state, request, model, NO_ROOM)
    return _make_room(state, demand, request, fit, chosen)


def give_up(state: State, request: GateRequest) -> Answer:
    """Ends a try that something else got in the way of. It does not count against the model."""
    warming = _warming_of(state, request)
    warming.setbacks = max(0, warming.setbacks - 1)
    return Answer(refusal=("other requests are served first",))


def finish(state: State, demand: Demand, request: GateRequest) -> Answer:
    """Ends a try whose model is there."""
    if demand.load:
        _warming_of(state, request).model = demand.load.model
    return Answer()


def last_options(state: State, server: ServerRecord, name: str) -> str | None:
    """Returns the options with which the model was last loaded. They outlast a restart as part of its size."""
    warming = server.warming[name]
    if warming.options is not None:
        return warming.options
    known = sizes.all_remembered(state, server.traits.key(warming.model or name))
    return known[-1].options if known else None


def room_for(state: State, priority: int) -> int:
    """Returns the room that a warm model of this priority could have on all the GPUs together."""
    room = 0
    for gpu in state.gpus.values():
        if gpu.free is not None:
            books = ledger.ledger_of(state, gpu)
            lesser = [model for model in books.commitments if _gives_way(state, model, priority)]
            room += max(0, books.grantable + books.freed_by(lesser) - _wanted_by_launches(state, gpu))
    return room


def _warming_of(state: State, request: GateRequest) -> Warming:
    return state.servers[request.server].warming.setdefault(request.name, Warming())


def _make_room(state: State, demand: Demand, request: GateRequest, fit: Fit, chosen: list[ModelRecord]) -> Plan:
    model = fit.model
    gpus = [books.gpu for books in fit.ledgers]
    demand.reason = f"room for {model.name}, which is kept warm, was needed"
    demand.because = f"{model.name} is kept warm, and has a higher priority"
    if chosen:
        return plans.evict_next(state, chosen, gpus)
    if any(books.returning for books in fit.ledgers):
        return Wait()
    if not demand.observation.is_fresh:
        return plans.observe(state, demand)
    if not _leaves_enough(state, fit):
        return _refuse(state, request, model, "the program that it was evicted for still has the memory")
    for gpu in gpus:
        ledger.prepare_grant(state, gpu)
    _warming_of(state, request).told = None
    return running.admit(state, demand, model, fit.need, fit.promise((), is_enough=True))


def _refuse(state: State, request: GateRequest, model: ModelRecord, cause: str) -> Answer:
    """Ends a try for which there is no room. The next waits until there is more."""
    warming = _warming_of(state, request)
    warming.setbacks = max(0, warming.setbacks - 1)
    warming.refused_room = room_for(state, state.rule_for([request.name]).priority)
    if warming.told != cause:
        warming.told = cause
        state.log("info", "a warm model stays unloaded", server=model.traits.name, model=model.name, cause=cause)
    return Answer(refusal=(cause,))


def _others_wait(state: State) -> bool:
    """Whether another request waits at a gate, or a launch is making room."""
    kinds = [demand.kind for demand in state.demands.values()]
    is_launching = any(demand.devices for demand in state.demands.values())
    return is_launching or sum(isinstance(kind, GateRequest) for kind in kinds) > 1


def _may_load_blindly(state: State, load: Load) -> bool:
    """Whether a model may be loaded although its GPU, or that GPU's memory, is not known."""
    if load.device != "gpu" or not state.gpus:
        return True
    return not state.reservations and any(gpu.free is not None for gpu in state.gpus.values())


def _wanted_by_launches(state: State, gpu: GpuTracker) -> int:
    """Returns what launches want beyond the ledger's promises. One that is queued wants all that comes free."""
    for demand in state.demands.values():
        if isinstance(demand.kind, Request) and demand.waiting_for and gpu.id in demand.bytes:
            return gpu.measure.pool
    return reservations.lapsed_bytes(state, gpu, ledger.unowned_bytes(state, gpu))


def _gives_way(state: State, model: ModelRecord, priority: int) -> bool:
    """Warm models do not evict each other, or they would take turns for ever."""
    is_lesser = model.rule.priority < priority and not model.rule.warm
    return is_lesser and queue.is_idle_for(state, model, state.settings.eviction.turn_s)


def _victims_for(state: State, demand: Demand, fit: Fit) -> list[ModelRecord] | None:
    """Returns the models to evict, or None if the model cannot be warmed now."""
    priority = queue.rule_of(state, demand).priority
    outgoing = _swapped_out(state, demand, fit)
    if not all(
        _gives_way(state, model, priority) and not victims.why_it_stays(state, demand, model) for model in outgoing
    ):
        return None
    if _may_drop_a_model_in_use(state, fit.model.server):
        return None
    idle = victims.candidates(state, demand, fit.ledgers, is_worth_waiting_for=lambda _: False)
    lesser = [model for model in idle if _gives_way(state, model, priority) and model not in outgoing]
    if fit.need.bytes is None:
        return [*outgoing, *lesser] if _suits_unknown_size(fit, [*outgoing, *lesser]) else None
    chosen = victims.choose(lesser, lambda models: fit.fits_later([*outgoing, *models]))
    return None if chosen is None else [*outgoing, *chosen]


def _swapped_out(state: State, demand: Demand, fit: Fit) -> list[ModelRecord]:
    """Returns the models that its server would drop for this load, by its own word or as earlier loads have shown."""
    server = fit.model.server
    seen = [other for other in server.models.values() if frozenset((other.key, fit.model.key)) in server.swapped]
    models = [*swapping.expect(state, demand, fit).outgoing, *seen]
    return [model for model in dict.fromkeys(models) if model.phase in ("loading", "resident")]


def _may_drop_a_model_in_use(state: State, server: ServerRecord) -> bool:
    """A server that swaps by groups may drop any of its models for a load."""
    if server.traits.drops != "groups":
        return False
    staying = [model for model in server.models.values() if model.listed and not model.eviction]
    return not all(queue.is_idle_for(state, model, state.settings.eviction.turn_s) for model in staying)


def _suits_unknown_size(fit: Fit, evicted: list[ModelRecord]) -> bool:
    """Half a GPU is likely to do for a first load, which tells the size. A sleeping server must be sure of its room."""
    if loading.must_have_room(fit.model) and any(set(books.commitments) - set(evicted) for books in fit.ledgers):
        return False
    room = fit.room(evicted, later=True)
    return all(room[books.gpu.id] >= books.gpu.measure.pool // 2 for books in fit.ledgers)


def _leaves_enough(state: State, fit: Fit) -> bool:
    """Whether the model can load without taking memory that a program which displaced it still wants."""
    spare = fit.model.history.spare
    for name, size in fit.promise((), is_enough=True).lasting.items():
        if name in spare and not restore.would_not_be_short(state, state.gpus[name], size, spare[name]):
            return False
    return True
