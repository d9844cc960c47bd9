"""Tells from a GPU's counters what one load took, and whether anything else moved them meanwhile."""

from vrammon.policy.gpus.baselines import STEP_BYTES
from vrammon.policy.gpus.tracker import RELEASE_S, GpuTracker
from vrammon.policy.models import holdings, reservations
from vrammon.policy.state.loads import LoadAttempt, Promise, Tally
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.text import MIB

NOISE_BYTES = 256 * MIB  # How far a desktop moves the counters by itself.


def begin(state: State, model: ModelRecord, promise: Promise) -> Tally:
    start = {}
    neighbours = set()
    held_before = 0
    for gpu in _readable(state):
        held = holdings.held_by(model, gpu)
        held_before += held
        start[gpu.id] = beyond_other_models(state, model, gpu) - held
        neighbours |= {other.key for other in holdings.models_on(state, gpu) if _may_spoil(other, gpu, promise)}
    tally = Tally(start, frozenset(neighbours - {model.key}), held_before)
    tally.least_free = {gpu.id: gpu.free or 0 for gpu in _readable(state)}
    if model.traits.queues_jobs:
        tally.unsure = _unsure_bytes(state, model)
    elif model.listed and not model.copy.is_empty:
        # The old copy is freed during a reload, so its size must be known.
        tally.is_clean = all(holdings.is_measured(model, gpu) for gpu in state.gpus_named(model.place.gpus))
    if any(gpu.pending_release for gpu in _readable(state)):
        tally.is_clean = False  # The counters may have shown that release already.
    if any(_has_just_gone_unlisted(state, other) for other in state.models()):
        tally.is_clean = False  # Nothing tells how much of its memory is still in the counters.
    # A scan from before the counters last moved gives other models the wrong sizes.
    if state.processes and any(state.scanned_at < gpu.moved_at for gpu in state.gpus_named(promise.bytes)):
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
    if _has_moved_otherwise(state, tally):
        tally.is_clean = False
    return has_grown


def growth(state: State, model: ModelRecord, tally: Tally) -> dict[str, int]:
    """Returns, by GPU, what the model holds by the counters."""
    gpus = (gpu for gpu in _readable(state) if gpu.id in tally.start)
    return {gpu.id: beyond_other_models(state, model, gpu) - tally.start[gpu.id] for gpu in gpus}


def on_likely_gpus(growth: dict[str, int], attempt: LoadAttempt) -> dict[str, int]:
    """Leaves out growth that is too small to be the load's, or on a GPU that its server does not use."""
    promised = attempt.promise.bytes
    least = STEP_BYTES if len(promised) == 1 else NOISE_BYTES
    likely = {gpu: size for gpu, size in growth.items() if size >= least and gpu in promised}
    return likely or {gpu: size for gpu, size in growth.items() if size >= NOISE_BYTES}


def is_growing(state: State, model: ModelRecord, tally: Tally) -> bool:
    """Whether the load holds memory, and as much as it ever has."""
    sizes = growth(state, model, tally).items()
    return any(size >= STEP_BYTES and size >= tally.peak.get(name, 0) for name, size in sizes)


def has_halved(state: State, model: ModelRecord, tally: Tally) -> bool:
    """Whether the load holds less than half of what it has held."""
    return 2 * sum(growth(state, model, tally).values()) < sum(tally.peak.values())


def _readable(state: State) -> list[GpuTracker]:
    return [gpu for gpu in state.gpus.values() if gpu.free is not None]


def beyond_other_models(state: State, model: ModelRecord, gpu: GpuTracker) -> int:
    """Returns the bytes in use that no other model holds or is giving back."""
    others = (other for other in holdings.models_on(state, gpu) if other is not model and not other.place.on_cpu)
    return gpu.used_by_gpu - gpu.pending_release - sum(holdings.held_by(other, gpu) for other in others)


def _may_overlap(one: Promise, other: Promise) -> bool:
    """A load that was promised no GPU may land on any."""
    return not one.bytes or not other.bytes or not one.bytes.keys().isdisjoint(other.bytes)


def _unsure_bytes(state: State, model: ModelRecord) -> dict[str, int]:
    """A server that queues jobs lists only a part of what it keeps, so any unexplained memory may be its own."""
    if not model.listed or model.place.pids or model.copy.counted:
        return {}
    return {gpu.id: gpu.unexplained for gpu in state.gpus_of(model) if gpu.unexplained}


def _has_just_gone_unlisted(state: State, model: ModelRecord) -> bool:
    """Whether a model that is unloaded after each request has come and gone between two lists."""
    if model.listed or model.usage.keep_alive_s != 0 or model.history.evicted_at >= model.attempt_ended_at:
        return False
    return state.now - model.attempt_ended_at < RELEASE_S


def _may_spoil(other: ModelRecord, gpu: GpuTracker, promise: Promise) -> bool:
    """Whether the count would be wrong if this model left, since the load's growth can hide its fall."""
    if other.eviction and other.eviction.account and other.eviction.account.had_effect:
        return False
    if not holdings.is_measured(other, gpu):
        return True
    is_on_the_loads_gpu = not promise.bytes or gpu.id in promise.bytes
    # A server frees the models that it drops before it loads the next one.
    return is_on_the_loads_gpu and other.key not in promise.displaces


def _has_moved_otherwise(state: State, tally: Tally) -> bool:
    """Whether a neighbour may have left, or a launch is taking its memory."""
    if any(_may_have_left(state, state.model(key)) for key in tally.neighbours):
        return True
    return any(not reservations.has_lapsed(state, reservation) for reservation in state.reservations.values())


def _may_have_left(state: State, model: ModelRecord | None) -> bool:
    if model is None or not model.listed or model.eviction:
        return True
    # Its server unloads it before any list can show that.
    return not model.usage.requests and model.expires_at is not None and model.expires_at <= state.now
