"""Loads a `warm` model again when nothing else wants the room."""

from vrammon.policy.actions import ListCatalogue, Warm
from vrammon.policy.demands import loading, plans, restore, running, swapping
from vrammon.policy.demands.plans import Plan
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES
from vrammon.policy.models import reservations, sizes
from vrammon.policy.room import ledger, queue, victims
from vrammon.policy.room.fitting import Fit
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.model import ModelRecord, ServerRecord, Warming
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Answer

CALM_S = 5.0  # Nothing has waited, loaded or left for this long. A client's next request often follows sooner.
CATALOGUE_S = 300.0  # How often a server is asked which models it has.
UNDONE_S = 60.0  # A model that is unloaded this soon after it was warmed, and unused, was warmed in vain.
FIRST_PAUSE_S = 15.0  # The pause after a try in vain, which doubles each time.
LAST_PAUSE_S = 600.0
MOST_NAMES = 100  # For each server. A pattern may match its whole catalogue.


def patrol(state: State) -> None:
    """Asks for one warm model that is missing to be loaded."""
    if not any(rule.warm for rule in state.settings.models):
        return
    servers = [server for server in state.servers.values() if server.up and server.traits.loadable]
    for server in servers:
        if state.now - server.catalogue_asked_at >= CATALOGUE_S:
            server.catalogue_asked_at = state.now
            state.do(ListCatalogue(server.traits.address))
    if not _is_calm(state):
        return
    missing = [(server, name) for server in servers for name in _warm_names(state, server)]
    missing.sort(key=lambda each: -state.rule_for([each[1]]).priority)
    for server, name in missing:
        warming = server.warming.setdefault(name, Warming())
        model = server.find(warming.load.model if warming.load else name)
        if _should_try(state, server, name, model, warming):
            warming.tried_at = state.now
            warming.setbacks += 1  # This stands unless the model stays.
            state.busy_at = state.now
            state.do(Warm(server.traits.address, name, _last_options(state, server, name, warming)))
            return


def plan(state: State, demand: Demand, request: GateRequest, model: ModelRecord, waiting: Queue) -> Plan:
    """Loads the model if it fits, or if only idle models of a lower priority are in its way."""
    load = demand.load
    assert load
    _warming_of(state, request).load = load
    if model.key in state.kept_cold or model.listed or len(state.demands) > 1:
        return give_up(state, demand, request)
    fit = loading.assess(state, demand, model, load, waiting)
    if fit is None:
        if load.device == "gpu" and state.gpus and all(gpu.free is None for gpu in state.gpus.values()):
            return _refuse(state, request, model)
        return loading.plan(state, demand, model, load, waiting)
    swap = swapping.expect(state, demand, fit)
    chosen = _victims_for(state, demand, fit, swap)
    if chosen is None:
        return _refuse(state, request, model)
    gpus = [books.gpu for books in fit.ledgers]
    demand.reason = f"room for {model.name}, which is kept warm, was needed"
    demand.because = f"{model.name} is kept warm, and has a higher priority"
    if chosen:
        demand.closes |= {each.key for each in chosen}
        return plans.evict_next(state, chosen, gpus)
    if any(books.returning for books in fit.ledgers):
        return Wait()
    if not demand.observation.is_fresh:
        return plans.observe(state, demand)
    if not _leaves_enough(state, fit):
        return _refuse(state, request, model)
    for gpu in gpus:
        ledger.prepare_grant(state, gpu)
    return running.admit(state, demand, model, fit.need, fit.promise((), is_enough=True))


def give_up(state: State, demand: Demand, request: GateRequest) -> Answer:
    """Ends a try that something else got in the way of. It does not count against the model."""
    warming = _warming_of(state, request)
    warming.setbacks = max(0, warming.setbacks - 1)
    return Answer(refusal=("other requests go first",))


def finish(state: State, demand: Demand, request: GateRequest) -> Answer:
    """Ends a try whose model is there."""
    if demand.load:
        _warming_of(state, request).load = demand.load
    return Answer()


def _warming_of(state: State, request: GateRequest) -> Warming:
    return state.servers[request.server].warming.setdefault(request.name, Warming())


def _refuse(state: State, request: GateRequest, model: ModelRecord) -> Answer:
    """Ends a try for which there is no room. The next waits until there is more."""
    warming = _warming_of(state, request)
    warming.setbacks = max(0, warming.setbacks - 1)
    warming.refused_room = _room_for(state, model.rule.priority)
    return Answer(refusal=("there is no room",))


def _is_calm(state: State) -> bool:
    if state.is_paused or state.settings.eviction.dry_run or state.now - state.busy_at < CALM_S:
        return False
    # The program that `make-room` was run for cannot be followed, so it gets as long as a launch does.
    return state.now - state.room_made_at >= reservations.LAPSE_S


def _warm_names(state: State, server: ServerRecord) -> list[str]:
    return [name for name in server.catalogue if state.rule_for([name]).warm][:MOST_NAMES]


def _should_try(state: State, server: ServerRecord, name: str, model: ModelRecord | None, warming: Warming) -> bool:
    if model and model.phase not in ("gone", "stopped"):
        warming.refused_room = None
        if state.now - warming.tried_at >= UNDONE_S or model.usage.last_used > warming.tried_at:
            warming.setbacks = 0
        return False
    if server.traits.key(warming.load.model if warming.load else name) in state.kept_cold:
        return False
    if model and model.usage.last_used > warming.tried_at:
        warming.setbacks = 0
    pause_s = min(LAST_PAUSE_S, FIRST_PAUSE_S * 2 ** min(warming.setbacks - 1, 8)) if warming.setbacks else 0.0
    if state.now - warming.tried_at < pause_s:
        return False
    if warming.refused_room is None or state.now - warming.tried_at >= CATALOGUE_S:
        return True
    return _room_for(state, state.rule_for([name]).priority) >= warming.refused_room + SIGNIFICANT_BYTES // 4


def _room_for(state: State, priority: int) -> int:
    """Returns the room that a warm model of this priority could have on all the GPUs together."""
    room = 0
    for gpu in state.gpus.values():
        if gpu.free is not None and not _is_cleared_for_command(state, gpu.id):
            books = ledger.ledger_of(state, gpu)
            room += books.grantable
            room += books.freed_by([model for model in books.commitments if _gives_way(state, model, priority)])
    return room


def _gives_way(state: State, model: ModelRecord, priority: int) -> bool:
    """Warm models do not evict each other, or they would take turns for ever."""
    is_lesser = model.rule.priority < priority and not model.rule.warm
    return is_lesser and queue.is_idle_for(state, model, state.settings.eviction.turn_s)


def _is_cleared_for_command(state: State, gpu: str) -> bool:
    """Whether models were evicted there for a command that is still running."""
    return any(each.has_evicted and gpu in each.bytes for each in state.reservations.values())


def _victims_for(state: State, demand: Demand, fit: Fit, swap: swapping.Swap) -> list[ModelRecord] | None:
    """Returns the models to evict, or None if the model cannot be warmed now."""
    if any(_is_cleared_for_command(state, books.gpu.id) for books in fit.ledgers):
        return None
    priority = queue.rule_of(state, demand).priority
    idle = victims.candidates(state, demand, fit.ledgers, is_worth_waiting_for=lambda _: False)
    lesser = [model for model in idle if _gives_way(state, model, priority)]
    if any(model not in lesser for model in swap.outgoing):
        return None
    others = [model for model in lesser if model not in swap.outgoing]
    if fit.need.bytes is None:
        # Its first load tells its size. Half a GPU is likely to do, and two such models could never both start alone.
        room = fit.room(swap.outgoing, later=True)
        has_room = all(room[books.gpu.id] >= books.gpu.measure.pool // 2 for books in fit.ledgers)
        return swap.outgoing if has_room else None
    chosen = victims.choose(others, lambda models: fit.fits_later([*swap.outgoing, *models]))
    return None if chosen is None else [*swap.outgoing, *chosen]


def _leaves_enough(state: State, fit: Fit) -> bool:
    """Whether the model can load without taking memory that a program which displaced it still wants."""
    spare = fit.model.history.spare
    for name, size in fit.promise((), is_enough=True).lasting.items():
        if name in spare and not restore.would_not_be_short(state, state.gpus[name], size, spare[name]):
            return False
    return True


def _last_options(state: State, server: ServerRecord, name: str, warming: Warming) -> str | None:
    """Returns the options of the model's last load, which are remembered with its size."""
    known = sizes.all_remembered(state, server.traits.key(warming.load.model if warming.load else name))
    return known[-1].options if known else None
