"""Tells from a GPU's counters what one load took, and whether anything else moved them meanwhile."""

from vrammon.policy.gpus.baselines import STEP_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, reservations
from vrammon.policy.state.loads import Promise, Tally
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State


def begin(state: State, model: ModelRecord, promise: Promise) -> Tally:
    start = {}
    unmeasured = set()
    held_before = 0
    for gpu in _readable(state):
        held = holdings.held_by(model, gpu)
        held_before += held
        start[gpu.id] = beyond_other_models(state, model, gpu) - held
        for other in holdings.models_on(state, gpu):
            account = other.account_on(gpu.id)
            has_been_freed = account is not None and account.had_effect
            if not holdings.is_measured(other, gpu) and not has_been_freed:
                unmeasured.add(other.key)
    tally = Tally(start, frozenset(unmeasured), held_before)
    tally.least_free = {gpu.id: gpu.free or 0 for gpu in _readable(state)}
    # The old copy is freed during a reload. A job's server keeps what it holds, so that only the growth matters.
    tally.is_clean = model.key not in unmeasured or model.traits.queues_jobs or model.copy.is_empty
    if any(gpu.pending_release for gpu in _readable(state)):
        tally.is_clean = False  # The counters may have shown that release already.
    # A scan from before the counters last moved gives other models the wrong sizes.
    if state.processes and any(state.scanned_at < gpu.moved_at for gpu in state.gpus_named(promise.bytes)):
        tally.is_clean = False
    # Memory that is expected back may have come back already, before its model left the list.
    if any(gpu.pending_release for gpu in state.gpus_named(promise.bytes)):
        tally.is_clean = False
    for other in state.loading.values():
        if other.attempt and _may_overlap(promise, other.attempt.promise):
            other.attempt.tally.is_clean = False
            tally.is_clean = False
    return tally


def see_reading(state: State, model: ModelRecord, tally: Tally) -> bool:
    """Takes in a reading, and returns whether the load has taken more memory."""
    has_grown = False
    for name, size in growth(state, model, tally).items():
        has_grown |= size // STEP_BYTES > tally.peak.get(name, 0) // STEP_BYTES
        tally.peak[name] = max(size, tally.peak.get(name, 0))
    for gpu in _readable(state):
        free = gpu.free or 0
        tally.least_free[gpu.id] = min(free, tally.least_free.get(gpu.id, free))
    if model.listed and model.place.pids:
        for name, held in model.place.gpus.items():
            tally.process_peak[name] = max(held or 0, tally.process_peak.get(name, 0))
    if _has_moved_otherwise(state, model, tally):
        tally.is_clean = False
    return has_grown


def growth(state: State, model: ModelRecord, tally: Tally) -> dict[str, int]:
    """Returns, by GPU, what the model holds by the counters."""
    gpus = (gpu for gpu in _readable(state) if gpu.id in tally.start)
    return {gpu.id: beyond_other_models(state, model, gpu) - tally.start[gpu.id] for gpu in gpus}


def is_growing(state: State, model: ModelRecord, tally: Tally) -> bool:
    """Whether the load holds memory, and as much as it ever has."""
    sizes = growth(state, model, tally).items()
    return any(size >= STEP_BYTES and size >= tally.peak.get(name, 0) for name, size in sizes)


def _readable(state: State) -> list[GpuTracker]:
    return [gpu for gpu in state.gpus.values() if gpu.free is not None]


def beyond_other_models(state: State, model: ModelRecord, gpu: GpuTracker) -> int:
    """Returns the bytes in use that no other model holds or is giving back."""
    others = (other for other in holdings.models_on(state, gpu) if other is not model and not other.place.on_cpu)
    return gpu.used_by_gpu - gpu.pending_release - sum(holdings.held_by(other, gpu) for other in others)


def _may_overlap(one: Promise, other: Promise) -> bool:
    """A load that was promised no GPU may land on any."""
    return not one.bytes or not other.bytes or not one.bytes.keys().isdisjoint(other.bytes)


def _has_moved_otherwise(state: State, model: ModelRecord, tally: Tally) -> bool:
    """Whether a model of unknown size has left, or a launch is taking its memory."""
    for key in tally.unmeasured - {model.key}:
        other = state.model(key)
        if other is None or not other.listed:
            return True
    return any(not reservations.has_lapsed(state, reservation) for reservation in state.reservations.values())
