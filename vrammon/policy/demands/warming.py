"""Decides when to try to load a `warm` model again. `warm_loading` decides whether a try gets room."""

from collections.abc import Sequence

from vrammon.policy.actions import ListCatalogue, Warm
from vrammon.policy.demands import warm_loading
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES
from vrammon.policy.models import reservations
from vrammon.policy.state.model import ModelRecord, ServerRecord, Warming
from vrammon.policy.state.store import State

CALM_S = 5.0  # Nothing has waited, loaded or left for this long. A client's next request often follows sooner.
CATALOGUE_S = 300.0  # How often a server is asked which models it has.
UNANSWERED_CATALOGUE_S = 15.0  # The same until it has named one, since it may still be starting.
RECHECK_S = 300.0  # A model for which there was no room is tried again after this long, even if nothing has changed.
MORE_ROOM_BYTES = SIGNIFICANT_BYTES // 4  # Less than this is a desktop's wandering, and not worth a try.
UNDONE_S = 60.0  # A model that is unloaded this soon after it was warmed, and unused, was warmed in vain.
FIRST_PAUSE_S = 15.0  # The pause after a try in vain, which doubles each time.
LAST_PAUSE_S = 600.0
RESPITE_S = 45.0  # The pause ends once the work that undid the try has stopped for this long.
MOST_NAMES = 100  # For each server. A pattern may match its whole catalogue.


def see_catalogue(state: State, server: ServerRecord, names: Sequence[str]) -> None:
    server.catalogue = tuple(names)
    warm_names = [name for name in names if state.rule_for([name]).warm][:MOST_NAMES]
    server.warming = {name: server.warming.get(name) or Warming() for name in warm_names}


def patrol(state: State) -> None:
    """Asks for one warm model that is missing to be loaded."""
    if not any(rule.warm for rule in state.settings.models):
        return
    missing = []
    for server in state.servers.values():
        if not server.up or not server.traits.loadable:
            continue
        _ask_for_catalogue(state, server)
        for name, warming in server.warming.items():
            model = server.find(warming.model or name)
            if model and model.phase not in ("gone", "stopped"):
                _see_present(state, model, warming)
            elif not _is_second_name(server, name, warming):
                missing.append((server, name, model))
    if not _is_calm(state):
        return
    missing.sort(key=lambda each: -state.rule_for([each[1]]).priority)
    for server, name, model in missing:
        if _should_try(state, server, name, model):
            _try(state, server, name)
            return


def _ask_for_catalogue(state: State, server: ServerRecord) -> None:
    period_s = CATALOGUE_S if server.catalogue else UNANSWERED_CATALOGUE_S
    if state.now - server.catalogue_asked_at >= period_s:
        server.catalogue_asked_at = state.now
        state.do(ListCatalogue(server.traits.address))


def _see_present(state: State, model: ModelRecord, warming: Warming) -> None:
    warming.model = model.name
    warming.refused_room = None
    if state.now - warming.tried_at >= UNDONE_S or model.usage.last_used > warming.tried_at:
        warming.setbacks = 0
    if model.listed and not model.attempt:
        warming.options = min(model.copy.options, default=model.listed.options)


def _is_second_name(server: ServerRecord, name: str, warming: Warming) -> bool:
    """Whether the name is an alias of a model that is also kept warm under its own name."""
    return warming.model != name and warming.model in server.warming


def _is_calm(state: State) -> bool:
    if state.is_paused or state.settings.eviction.dry_run or state.now - state.busy_at < CALM_S:
        return False
    if any(state.now - model.attempt_ended_at < CALM_S for model in state.models()):
        return False
    # The program that `make-room` was run for cannot be followed, so it gets as long as a launch does.
    return state.now - state.room_made_at >= reservations.LAPSE_S


def _should_try(state: State, server: ServerRecord, name: str, model: ModelRecord | None) -> bool:
    warming = server.warming[name]
    if model and model.key in state.kept_cold:
        return False
    if model and model.usage.last_used > warming.tried_at:
        warming.setbacks = 0
    if warming.refused_room is not None:
        return _may_have_room_now(state, server, name, warming.refused_room)
    if not warming.setbacks or (model and _has_respite(state, model, warming)):
        return True
    pause_s = min(LAST_PAUSE_S, FIRST_PAUSE_S * 2 ** min(warming.setbacks - 1, 8))
    return state.now - warming.tried_at >= pause_s


def _has_respite(state: State, model: ModelRecord, warming: Warming) -> bool:
    """Whether the model gave way to another after its last try, and that other has since been left alone."""
    gave_way = model.history.gave_way
    if gave_way is None or gave_way.at < warming.tried_at:
        return False
    rival = state.model(gave_way.to)
    if rival is None:
        return True
    return not rival.is_busy and state.now - max(gave_way.at, rival.usage.last_used) >= RESPITE_S


def _may_have_room_now(state: State, server: ServerRecord, name: str, refused_room: int) -> bool:
    tried_at = server.warming[name].tried_at
    if state.now - tried_at >= RECHECK_S:
        return True
    # A server that swaps by count or by groups may have a model in the way that holds almost no memory.
    turn_s = state.settings.eviction.turn_s
    if any(tried_at < other.usage.last_used + turn_s <= state.now for other in server.models.values()):
        return True
    return warm_loading.room_for(state, state.rule_for([name]).priority) >= refused_room + MORE_ROOM_BYTES


def _try(state: State, server: ServerRecord, name: str) -> None:
    warming = server.warming[name]
    warming.tried_at = state.now
    warming.refused_room = None
    warming.setbacks += 1  # This stands unless the model stays.
    state.busy_at = state.now
    state.do(Warm(server.traits.address, name, warm_loading.last_options(state, server, name)))
