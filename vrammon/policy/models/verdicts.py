"""Classifies a finished load as whole, spilled, on the CPU or unknown."""

from typing import NamedTuple

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, sizes
from vrammon.policy.state.loads import LoadAttempt, Measurement
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.reports import LoadOutcome
from vrammon.values.text import GIB, MIB

HEADROOM_BYTES = GIB  # What Ollama leaves free, and needs beside its layers, when it splits a model.
LEAST_LAYER_BYTES = 192 * MIB  # A layer whose size is not known is taken to be at least this large.
LAYER_SHARE = 0.05  # The same as a share of a larger model.
LARGEST_LAYER = 2.5  # In average layers. One with full attention is much larger than its sliding neighbours.
GPU_SHARE_OF_LISTED = 0.75  # Of what Ollama lists for a model on the CPU, at least this much would be on a GPU.
ESTIMATE_ERROR = 0.1
LEAST_ESTIMATE_ERROR_BYTES = 300 * MIB
MEASUREMENT_ERROR_BYTES = 2 * STEP_BYTES  # Two whole loads of one model differ by less than this.


class Verdict(NamedTuple):
    outcome: LoadOutcome
    may_be_short: bool = False  # More room might put more of it on the GPU.


def gpus_seen_by(state: State, model: ModelRecord, attempt: LoadAttempt, taken: Measurement | None) -> list[GpuTracker]:
    """Returns the GPUs that its server had to choose from, if their memory is known."""
    gpus = state.gpus_named(model.place.gpus) or state.home_of(model.server)
    if model.place.on_cpu:
        gpus = [gpu for gpu in gpus if not gpu.measure.card.unified]
    if any(gpu.free is None for gpu in gpus):
        return []
    if _is_on_cpu(model, attempt, taken) and not model.traits.gpus:
        # A server that passed over a free GPU may see only the full ones.
        return [gpu for gpu in gpus if _is_too_full(state, model, attempt, gpu)] or gpus
    return gpus


def classify(
    state: State, model: ModelRecord, attempt: LoadAttempt, taken: Measurement | None, gpus: list[GpuTracker]
) -> Verdict:
    listed = model.listed
    assert listed
    if _is_on_cpu(model, attempt, taken):
        return Verdict("cpu", may_be_short=_was_crowded_out(state, model, attempt, gpus))
    if listed.device != "gpu":
        return Verdict("unknown")
    if listed.on_cpu:
        return _classify_split(attempt, listed.on_cpu, gpus)
    may_hide_spill = listed.on_cpu is None and model.traits.hides_spills and sizes.spills(model, attempt.load)
    if not may_hide_spill:
        return Verdict("whole")
    if not gpus or not attempt.is_news:
        return Verdict("unknown")
    return _classify_hidden(state, model, attempt, taken, gpus)


def _is_on_cpu(model: ModelRecord, attempt: LoadAttempt, taken: Measurement | None) -> bool:
    """Whether it took none of the GPU, by its server's list or else by the counters."""
    assert model.listed
    if model.listed.device != "gpu" or model.listed.on_cpu is not None:
        return model.listed.device == "cpu"
    is_large_enough_to_show = attempt.need.bytes is None or attempt.need.bytes >= SIGNIFICANT_BYTES
    return taken is not None and not taken.bytes and is_large_enough_to_show


def _was_crowded_out(state: State, model: ModelRecord, attempt: LoadAttempt, gpus: list[GpuTracker]) -> bool:
    """Whether a model is on the CPU for want of room."""
    assert model.listed
    load = attempt.load
    wanted_gpu = load.device == "gpu" if load else bool(model.listed.on_cpu)
    if not wanted_gpu or not sizes.spills(model, load) or model.server.takes_no_gpu:
        return False
    return bool(gpus) and all(_is_too_full(state, model, attempt, gpu) for gpu in gpus)


def _is_too_full(state: State, model: ModelRecord, attempt: LoadAttempt, gpu: GpuTracker) -> bool:
    """Whether want of room can explain that none of the model is on this GPU."""
    on_cpu = (model.listed and model.listed.on_cpu) or 0
    size = max(attempt.need.bytes or 0, GPU_SHARE_OF_LISTED * on_cpu)
    if not any(other is not model for other in holdings.models_on(state, gpu)):
        size /= 2  # No more room can be made, and half would be enough for some layers.
    return (gpu.free or 0) < max(HEADROOM_BYTES, sizes.reserve_of(model, attempt.load) + size)


def _classify_split(attempt: LoadAttempt, on_cpu: int, gpus: list[GpuTracker]) -> Verdict:
    """A model that is split although there was room is split by its user's choice."""
    if attempt.load:
        is_by_choice = attempt.load.is_split
    else:
        # Pressure may have evicted a neighbour since the load, so the fullest reading counts.
        left = sum(attempt.tally.least_free.get(gpu.id, gpu.free or 0) for gpu in gpus)
        is_by_choice = not gpus or left >= HEADROOM_BYTES + on_cpu
    return Verdict("unknown") if is_by_choice else Verdict("spilled", may_be_short=True)


def _classify_hidden(
    state: State, model: ModelRecord, attempt: LoadAttempt, taken: Measurement | None, gpus: list[GpuTracker]
) -> Verdict:
    """A server that moves layers to the CPU to keep its reserve leaves less than one more layer free beside that."""
    load = attempt.load
    took = taken.total if taken else None
    layer = max(LEAST_LAYER_BYTES, LAYER_SHARE * (took or attempt.need.bytes or 0))
    if load and load.layer_bytes:
        layer = load.layer_bytes + STEP_BYTES
    spare = max(_spare_on(model, attempt, taken, gpu) for gpu in gpus)
    if spare > LARGEST_LAYER * layer:
        return Verdict("whole")

    # It may have been squeezed, so what it took is compared with what the whole model was expected to take.
    measured = sizes.proven_bytes(state, model)
    if took is None and spare > layer:
        return Verdict("whole")
    if took is None:
        had_its_room = measured is not None and sum(attempt.promise.lasting.values()) >= measured
        return Verdict("unknown", may_be_short=not had_its_room and not (load and load.is_elastic))
    if measured is not None and abs(took - measured) < min(layer, MEASUREMENT_ERROR_BYTES):
        return Verdict("whole")
    if took < _least_when_whole(model, attempt, measured):
        return Verdict("spilled", may_be_short=True)
    if load and load.is_elastic:
        return Verdict("whole")  # It cuts its context before it moves any layer.
    if load and load.estimate and spare > layer and took <= load.estimate + _error_of(load.estimate):
        return Verdict("whole")
    return Verdict("unknown", may_be_short=True)


def _spare_on(model: ModelRecord, attempt: LoadAttempt, taken: Measurement | None, gpu: GpuTracker) -> int:
    """Returns what the load left free beyond its server's reserve."""
    reserve = sizes.reserve_of(model, attempt.load)
    spare = (gpu.free or 0) - reserve
    if gpu.id not in attempt.promise.free:
        return spare
    # Memory that came back during the load came too late for it.
    if taken is None:
        return min(spare, attempt.promise.free[gpu.id] - attempt.promise.lasting.get(gpu.id, 0) - reserve)
    spare_then = attempt.promise.free[gpu.id] - taken.bytes.get(gpu.id, 0) - reserve
    has_seen_more = spare_then < -STEP_BYTES
    return spare if has_seen_more else min(spare, spare_then)


def _least_when_whole(model: ModelRecord, attempt: LoadAttempt, measured: int | None) -> float:
    """A configured `needs` and an unchecked size are no evidence here, since they may be what is wrong."""
    load = attempt.load
    if measured is not None:
        return measured - MEASUREMENT_ERROR_BYTES
    if load and load.is_split:
        return 0
    if load and load.estimate:
        return load.estimate - _error_of(load.estimate)
    weights = model.listed.size if model.listed else None
    return (1 - ESTIMATE_ERROR) * (weights or 0)


def _error_of(estimate: int) -> float:
    return max(LEAST_ESTIMATE_ERROR_BYTES, ESTIMATE_ERROR * estimate)
