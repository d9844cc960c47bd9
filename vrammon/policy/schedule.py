"""When to list, scan and read next: often while something is awaited, and seldom while nothing moves."""

from vrammon.policy.actions import ListModels, ScanProcesses, WakeAt
from vrammon.policy.gpus.levels import FASTEST_POLL_S, FILL_BYTES_PER_S
from vrammon.policy.models import attempts
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Request
from vrammon.values.models import Wanted

# How often a server is listed.
LEAVING_S = 0.1
LOADING_S = 0.25
AWAITED_S = 0.5
USUAL_S = 2.0
STILL_S = 10.0  # While no memory moves, for a list that loses nothing by waiting.
DATING_S = 3.0  # The same, for a list by whose time a use is dated.
STILL_INTERVALS = 10
EARLY_S = 0.05  # A list that is nearly due shares the reading's wake-up.

# How often the GPUs are read, where that is not `interval` or the fastest poll.
QUEUED_S = 0.5
JOB_S = 0.25  # A render's peak can last less than a second.

STUCK_SCAN_S = 2.0


def listing_of(state: State, server: ServerRecord, *, anew: bool = False) -> ListModels:
    server.asked_for_processes = _has_unmatched_processes(state, server)
    is_still = not anew and _is_still(state, server)
    may_call = any(other.traits.gated for other in state.servers.values() if other is not server)
    wanted = Wanted(state.pin_patterns, server.asked_for_processes, anew, is_still, may_call)
    return ListModels(server.traits.address, wanted)


def can_tell_more(state: State, server: ServerRecord) -> bool:
    """Whether another list could match the server's processes to its models."""
    return bool(server.up) and _has_unmatched_processes(state, server) and not server.asked_for_processes


def is_queued(demand: Demand) -> bool:
    """Whether it is a launch that waits for other programs to end, which may take hours."""
    return isinstance(demand.kind, Request) and not demand.devices


def plan_ahead(state: State) -> None:
    wake_at = state.read_at + _reading_period_s(state)
    for server in state.servers.values():
        if server.asking:
            continue
        due = server.asked_at + _listing_period_s(state, server)
        if due - EARLY_S <= state.now:
            server.asked_at = state.now
            server.asking = True
            state.do(listing_of(state, server))
        else:
            wake_at = min(wake_at, due)
    is_scanning = state.scan_asked_at > state.scanned_at and state.now - state.scan_asked_at <= STUCK_SCAN_S
    if not is_scanning and _awaits_scan(state):
        state.scan_asked_at = state.now
        state.do(ScanProcesses())
    if wake_at != state.wake_at:
        state.wake_at = wake_at
        state.do(WakeAt(wake_at))


def _has_unmatched_processes(state: State, server: ServerRecord) -> bool:
    return bool(state.ownership.shared.get(server.traits.address))


def _awaits_scan(state: State) -> bool:
    for model in state.leaving.values():
        if model.eviction and model.eviction.account and model.eviction.account.awaits_scan:
            return True
    if any(attempts.awaits_scan(state, model) for model in state.loading.values()):
        return True
    return any(gpu.baselines.awaits_scan_since is not None for gpu in state.gpus.values())


def _reading_period_s(state: State) -> float:
    periods = [state.settings.interval_s]
    for gpu in state.gpus.values():
        periods.append(gpu.levels.seconds_to_next(gpu.thresholds, gpu.measure))
        if gpu.measure.available is None:
            continue
        if gpu.baselines.awaits_reading:
            periods.append(FASTEST_POLL_S / 2)
        if state.settings.eviction.when == "running_out":
            periods.append(max(QUEUED_S, gpu.measure.available / FILL_BYTES_PER_S))
    for demand in state.demands.values():
        periods.append(QUEUED_S if is_queued(demand) else FASTEST_POLL_S)
    for model in state.leaving.values():
        if model.eviction and (not model.eviction.overdue or not model.listed):
            periods.append(FASTEST_POLL_S)
    for model in state.loading.values():
        is_being_checked = model.phase == "resident" and not model.traits.queues_jobs
        periods.append(FASTEST_POLL_S if is_being_checked else JOB_S)
    return min(periods)


def _listing_period_s(state: State, server: ServerRecord) -> float:
    models = server.models.values()
    if state.leaving and any(model.eviction and (not model.eviction.overdue or state.demands) for model in models):
        return LEAVING_S
    if (state.loading or state.demands) and any(_is_followed_closely(state, model) for model in models):
        return LOADING_S
    if state.demands and any(model.is_busy or model.phase == "loading" for model in models):
        return AWAITED_S
    if server.up and any(gpu.fell_at > server.asked_at for gpu in state.gpus.values()):
        return AWAITED_S  # One of its models may have gone by itself.
    if server.traits.remembers_use and _is_still(state, server):
        longest_s = DATING_S if _must_date_uses(server) else STILL_S
        return max(USUAL_S, min(longest_s, STILL_INTERVALS * state.settings.interval_s))
    return USUAL_S


def _is_followed_closely(state: State, model: ModelRecord) -> bool:
    if model.attempt is None:
        return bool(state.demands and model.listed and model.usage.keep_alive_s == 0)
    return bool(state.demands) or (model.attempt.is_granted and not model.traits.queues_jobs)


def _must_date_uses(server: ServerRecord) -> bool:
    """Whether its list shows that a model was used but not when, so that a late list would make the use seem recent."""
    if server.traits.gated or server.traits.asks_busy or server.traits.queues_jobs:
        return False
    return any(model.listed and model.listed.last_used is None for model in server.models.values())


def _is_still(state: State, server: ServerRecord) -> bool:
    if not server.up or state.demands or state.loading or state.leaving:
        return False
    return all(gpu.level == "ok" and gpu.moved_at < server.answered_at - USUAL_S for gpu in state.gpus.values())
