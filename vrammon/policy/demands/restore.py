"""Brings back a model that does not come back by itself: for a request, or once there has been room for long enough."""

import math

from vrammon.policy import notifications
from vrammon.policy.actions import Restore
from vrammon.policy.gpus.levels import is_critical, level_of, under_floor, with_more_available
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import attempts, sizes
from vrammon.policy.room import ledger
from vrammon.policy.state.demand import NEVER, Demand, Wait
from vrammon.policy.state.loads import Promise, Requester
from vrammon.policy.state.model import LoadedCopy, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Answer
from vrammon.values.models import Load
from vrammon.values.saved import Stopped
from vrammon.values.text import span_text

# The pause after a try, and the longest that it doubles to. Requests are refused during a service's shorter pause.
RETRY_S = 30.0
LAST_RETRY_S = 3600.0
REQUEST_RETRY_S = 5.0
LAST_REQUEST_RETRY_S = 300.0


def patrol(state: State) -> None:
    stopped = [model for model in state.models() if model.phase == "stopped"]
    for model in stopped:
        if model.stopped and model.server.up and _has_room(state, model.stopped):
            model.restoration.roomy_since = model.restoration.roomy_since or state.now
        else:
            model.restoration.roomy_since = None
    if not stopped or any(model.restoration.is_running for model in state.models()):
        return
    for model in stopped:
        if _is_due(state, model):
            _start_unasked(state, model)
            return


def start_for(state: State, demand: Demand, model: ModelRecord) -> Wait:
    """Restores the model for a request, which waits for the answer."""
    demand.awaits_restore = True
    _start(state, model)
    return _wait_for_start(model)


def why_it_is_not_ready(state: State, demand: Demand, model: ModelRecord) -> Wait | Answer | None:
    """Returns the wait of a request for a model that is starting, or its refusal if the start has failed."""
    restoration = model.restoration
    if restoration.is_running:
        demand.bytes = dict.fromkeys(model.attempt.promise.bytes if model.attempt else (), None)
        return _wait_for_start(model)
    if restoration.error and (demand.awaits_restore or _is_backing_off(state, demand, model)):
        verb = "started" if model.traits.is_service else "woken"
        refusal = f"{model.name} could not be {verb}: {restoration.error}"
        if not demand.awaits_restore:
            left_s = math.ceil(_end_of_pause(model, REQUEST_RETRY_S, LAST_REQUEST_RETRY_S) - state.now)
            refusal += f". A request can start it again in {span_text(left_s)}, and `vrammon load` at once"
        return Answer(refusal=(refusal,))
    if model.traits.is_service and model.listed and model.listed.loading and not demand.awaits_restore:
        return start_for(state, demand, model)  # Something else has started it. A restore waits until it is ready.
    return None


def see_answer(state: State, model: ModelRecord, error: str | None) -> None:
    restoration = model.restoration
    restoration.is_running = False
    restoration.error = error
    restoration.tries += 1
    restoration.answered_at = state.now
    model.server.asked_at = NEVER  # It is listed again at once.
    interrupt(state)  # The other stopped models may have counted on the same bytes.
    if error:
        state.log("warning", "restore failed", server=model.traits.name, model=model.name, cause=error)
        if model.traits.is_service:
            notifications.load_failed(state, model.server, model.name)
        attempts.end(state, model, "failed")
        return
    gpus = state.gpus_of(model) or state.home_of(model.server)
    verb = "Started" if model.traits.is_service else "Restored"
    message = f"{verb} {model.name}, now that there is room"
    notifications.announce(state, "restored", gpus[0] if gpus else None, message, model.server, model.name)
    if model.listed:
        model.stopped = None
        restoration.tries = 0


def interrupt(state: State) -> None:
    """Begins every wait for room anew."""
    for model in state.models():
        model.restoration.roomy_since = None


def why_it_waits(state: State, model: ModelRecord, stopped: Stopped) -> str:
    if model.restoration.error:
        return f"its last start failed: {model.restoration.error}"
    if model.rule.warm and model.key not in state.kept_cold:
        return "warm, so it is loaded again when there is room"
    if _waits_for_request(model, stopped):
        return f"unloaded until a request at its gate {'starts' if model.traits.is_service else 'wakes'} it"
    reason = f"unloaded until its memory has been available for {span_text(state.settings.eviction.restore_after_s)}"
    if state.reservations:
        reason += ", and commands started by `exec` have ended"
    return reason


def would_not_be_short(state: State, gpu: GpuTracker, size: int, spare: int | None) -> bool:
    """Whether a model can return: both it and the rest now fit below critical, or what it gave way to has gone."""
    if gpu.free is None or is_critical(gpu.level):
        return False
    left = ledger.ledger_of(state, gpu).grantable - size
    if left < 0 or gpu.measure.available is None:
        return left >= 0
    with_pool = with_more_available(gpu.measure, gpu.pooled, counted_as_used=False)
    with_model = with_more_available(with_pool, left - gpu.free)
    level = level_of(gpu.thresholds, with_model)
    if not is_critical(level):
        return True
    if level == "emergency" or under_floor(gpu.thresholds, with_model) or state.settings.eviction.when == "always":
        return False  # It would be evicted again whether or not anything else has taken memory.
    return left >= (spare or 0)


def _start(state: State, model: ModelRecord) -> None:
    model.restoration.is_running = True
    model.restoration.error = None
    state.do(Restore(model.key, model.name))


def _start_unasked(state: State, model: ModelRecord) -> None:
    """Restores the model, and keeps its room from others until it is back."""
    assert model.stopped
    load = Load(model.name)
    granted = {gpu.id: model.stopped.bytes[gpu.id] for gpu in state.gpus_named(model.stopped.bytes)}
    for gpu in state.gpus_named(granted):
        ledger.prepare_grant(state, gpu)
    need = sizes.need_of(state, model, load)
    attempt = attempts.begin(state, model, load, need, Promise(granted, dict(granted)), Requester("restore_after"))
    attempt.is_granted = True
    model.copy = LoadedCopy(load)
    model.advance("load_expected")
    _start(state, model)


def _wait_for_start(model: ModelRecord) -> Wait:
    return Wait(f"Waiting for {model.name} to {'start' if model.traits.is_service else 'wake'}")


def _is_backing_off(state: State, demand: Demand, model: ModelRecord) -> bool:
    """Whether a service's start has failed too recently to be tried for a request. `vrammon load` always tries."""
    if not model.traits.is_service or model.listed:
        return False
    if isinstance(demand.kind, GateRequest) and demand.kind.purpose == "load":
        return False
    return state.now < _end_of_pause(model, REQUEST_RETRY_S, LAST_REQUEST_RETRY_S)


def _end_of_pause(model: ModelRecord, first_s: float, longest_s: float) -> float:
    restoration = model.restoration
    if not restoration.tries:
        return NEVER
    pause_s: float = min(first_s * 2 ** min(restoration.tries - 1, 8), longest_s)
    return restoration.answered_at + pause_s


def _is_due(state: State, model: ModelRecord) -> bool:
    if model.stopped is None or state.now < _end_of_pause(model, RETRY_S, LAST_RETRY_S):
        return False
    if model.history.obstacle:
        return True  # It freed nothing, so it needs no room, and it hangs its requests meanwhile.
    roomy_since = model.restoration.roomy_since
    if roomy_since is None or _waits_for_request(model, model.stopped):
        return False
    is_calm = not state.demands and not state.leaving and not _commands_run(state)
    return is_calm and state.now - roomy_since >= state.settings.eviction.restore_after_s


def _waits_for_request(model: ModelRecord, stopped: Stopped) -> bool:
    if model.traits.is_service:
        return model.traits.gated
    return stopped.on_request


def _has_room(state: State, stopped: Stopped) -> bool:
    for name, size in stopped.bytes.items():
        gpu = state.gpus.get(name)
        if gpu is None or not would_not_be_short(state, gpu, size, stopped.spare.get(name)):
            return False
    return True


def _commands_run(state: State) -> bool:
    """Whether a command that `exec` started is running. One that is itself a listed server does not count."""
    servers: set[int] = set()
    for processes in state.ownership.served.values():
        for process in processes:
            servers.update((process.pid, *process.ancestors))
    reservations = state.reservations.values()
    return any(servers.isdisjoint(command.pid for command in each.commands) for each in reservations)
