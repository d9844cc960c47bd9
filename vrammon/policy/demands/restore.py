"""When to bring back a model that does not come back by itself."""

from vrammon.policy import notifications
from vrammon.policy.actions import Restore
from vrammon.policy.gpus.levels import is_critical, level_of, under_floor, with_more_available
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations
from vrammon.policy.state.records import NEVER, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.saved import Stopped
from vrammon.values.text import span_text

FIRST_RETRY_S, LAST_RETRY_S = 30.0, 3600.0


def patrol(state: State) -> None:
    stopped = [model for model in state.models() if model.phase == "stopped"]
    for model in stopped:
        has_room = model.stopped and model.server.up and _has_room(state, model.stopped)
        model.roomy_since = (model.roomy_since or state.now) if has_room else None
    if not stopped or any(model.restoring for model in stopped):
        return None
    is_calm = not state.demands and not state.leaving and not _commands_run(state)
    for model in (model for model in stopped if model.stopped and state.now >= model.restore_not_before):
        waited = (
            model.roomy_since is not None and state.now - model.roomy_since >= state.settings.eviction.restore_after_s
        )
        # One that freed nothing needs no room, and hangs its requests meanwhile.
        if model.obstacle or (is_calm and waited and model.stopped and not model.stopped.on_request):
            return restore(state, model)
    return None


def restore(state: State, model: ModelRecord) -> None:
    model.restoring, model.restore_error = True, None
    state.do(Restore(model.key, model.name))


def answered(state: State, model: ModelRecord, error: str | None) -> None:
    """It is stopped until it is listed again. Meanwhile tries grow rarer."""
    retry_s = min(FIRST_RETRY_S * 2 ** min(model.restore_tries, 8), LAST_RETRY_S)
    model.restoring, model.restore_error, model.server.asked_at = False, error, NEVER
    model.restore_tries, model.restore_not_before = model.restore_tries + 1, state.now + retry_s
    interrupt(state)  # the others may have counted on the same bytes
    if error:
        state.log("warning", "restore failed", server=model.traits.name, model=model.name, cause=error)
    else:
        gpu = state.gpus.get(next(iter(model.place.gpus), "")) or notifications.gpu_of(state, model.server)
        notifications.announce(
            state, "restored", gpu, f"Restored {model.name}, now that there is room", model.server, model.name
        )


def interrupt(state: State) -> None:
    for model in state.models():
        model.roomy_since = None


def why_it_waits(state: State, stopped: Stopped) -> str:
    if stopped.on_request:
        return "unloaded until a request at its gate wakes it"
    reason = f"unloaded until its memory has been available for {span_text(state.settings.eviction.restore_after_s)}"
    return reason + ", and commands started by `exec` have ended" * bool(reservations.launches(state))


def _has_room(state: State, stopped: Stopped) -> bool:
    gpus = ((state.gpus.get(name), size, stopped.spare.get(name)) for name, size in stopped.bytes.items())
    return all(gpu and _would_not_be_short(state, gpu, size, spare) for gpu, size, spare in gpus)


def _would_not_be_short(state: State, gpu: GpuTracker, size: int, spare: int | None) -> bool:
    """Both now fit below critical, or what it gave way to has been released."""
    if gpu.free is None or is_critical(gpu.level):
        return False
    left = gpu.free - sum(reservations.outstanding(state, gpu).values()) - size
    if left < 0 or gpu.measure.available is None:
        return left >= 0
    with_it = with_more_available(with_more_available(gpu.measure, gpu.pooled, counted_as_used=False), left - gpu.free)
    level = level_of(gpu.thresholds, with_it)
    would_go_anyway = (
        level == "emergency" or under_floor(gpu.thresholds, with_it) or state.settings.eviction.when == "always"
    )
    return not is_critical(level) or (not would_go_anyway and left >= (spare or 0))


def _commands_run(state: State) -> bool:
    """One that is itself a listed server does not count: a sleeping vLLM still runs."""
    served = (process for processes in state.ownership.served.values() for process in processes)
    servers = {pid for process in served for pid in (process.pid, *process.ancestors)}
    return any(servers.isdisjoint(command.pid for command in each.commands) for each in reservations.launches(state))
