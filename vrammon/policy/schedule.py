"""When to list, scan and read next: often while something is awaited, and seldom while nothing moves."""

from vrammon.policy.actions import ListModels, ScanProcesses, WakeAt
from vrammon.policy.gpus.levels import FASTEST_POLL_S, FILL_BYTES_PER_S
from vrammon.policy.state.records import ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Request
from vrammon.values.models import Wanted

LEAVING_S, LOADING_S, USUAL_S = 0.1, 0.25, 2.0
STILL_S, STILL_INTERVALS = 10.0, 10  # for a list that loses nothing by waiting, while no memory moves
EARLY_S = 0.05  # a list that is nearly due shares the reading's wake-up
QUEUED_S = 0.5
STUCK_SCAN_S = 2.0


def listing_of(state: State, server: ServerRecord, *, anew: bool = False) -> ListModels:
    server.asked_for_processes = bool(state.ownership.shared.get(server.traits.address))
    wanted = Wanted(state.pin_patterns, server.asked_for_processes, anew, not anew and _is_still(state, server))
    return ListModels(server.traits.address, wanted)


def can_tell_more(state: State, server: ServerRecord) -> bool:
    """A scan has found processes of its that match none of its models."""
    has_strays = bool(state.ownership.shared.get(server.traits.address))
    return bool(server.up) and has_strays and not server.asked_for_processes


def plan_ahead(state: State) -> None:
    wake_at = state.read_at + _reading_period_s(state)
    for server in state.servers.values():
        if not server.asking:
            due = server.asked_at + _listing_period_s(state, server)
            if due - EARLY_S <= state.now:
                server.asked_at, server.asking = state.now, True
                state.do(listing_of(state, server))
            else:
                wake_at = min(wake_at, due)
    evictions = filter(None, (model.eviction for model in state.leaving.values()))
    wants_scan = any(each.account and each.account.awaits_scan for each in evictions)
    wants_scan = wants_scan or any(gpu.baselines.awaits_scan_since is not None for gpu in state.gpus.values())
    if wants_scan and (state.scan_asked_at <= state.scanned_at or state.now - state.scan_asked_at > STUCK_SCAN_S):
        state.scan_asked_at = state.now
        state.do(ScanProcesses())
    if wake_at != state.wake_at:
        state.wake_at = wake_at
        state.do(WakeAt(wake_at))


def _reading_period_s(state: State) -> float:
    period_s = state.settings.interval_s
    for gpu in state.gpus.values():
        period_s = min(period_s, gpu.levels.seconds_to_next(gpu.thresholds, gpu.measure))
        if gpu.measure.available is not None and gpu.baselines.awaits_reading:
            period_s = min(period_s, FASTEST_POLL_S / 2)
        if gpu.measure.available is not None and state.settings.eviction.when == "running_out":
            period_s = min(period_s, max(QUEUED_S, gpu.measure.available / FILL_BYTES_PER_S))
    for demand in state.demands.values():
        is_queued = isinstance(demand.kind, Request) and not demand.devices
        period_s = min(period_s, QUEUED_S if is_queued else FASTEST_POLL_S)
    if any(model.eviction and (not model.eviction.overdue or not model.listed) for model in state.leaving.values()):
        period_s = min(period_s, FASTEST_POLL_S)
    return period_s


def _listing_period_s(state: State, server: ServerRecord) -> float:
    for model in state.leaving.values():
        if model.server is server and model.eviction and (not model.eviction.overdue or state.demands):
            return LEAVING_S
    if any(
        model.server is server and (state.demands or not model.traits.queues_jobs) for model in state.loads.values()
    ):
        return LOADING_S
    if state.demands and any(model.is_busy or model.phase == "loading" for model in server.models.values()):
        return 2 * LOADING_S
    if server.up and any(gpu.fell_at > server.asked_at for gpu in state.gpus.values()):  # one may have gone by itself
        return 2 * LOADING_S
    if _is_still(state, server) and server.traits.remembers_use:
        return max(USUAL_S, min(STILL_S, STILL_INTERVALS * state.settings.interval_s))
    return USUAL_S


def _is_still(state: State, server: ServerRecord) -> bool:
    is_calm = all(gpu.level == "ok" and gpu.moved_at < server.answered_at - USUAL_S for gpu in state.gpus.values())
    return is_calm and bool(server.up) and not (state.demands or state.loads or state.leaving)
