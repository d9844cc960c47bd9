"""Tells on which GPUs a model is, and what it may hold there, when its processes cannot be seen."""

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, sizes, tallies
from vrammon.policy.state.loads import LoadAttempt, Measurement
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.text import MIB

LEAST_PART_BYTES = 256 * MIB  # Less than this on a GPU is not taken for a part of a model.
LEAST_SHARE_OF_LISTED = 0.3  # Ollama lists its budget, of which a model with a long context holds half.


def locate(state: State, model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None) -> None:
    """Notes what the counters showed, for a model whose processes cannot be seen."""
    model.copy.counted = {}
    if model.place.pids or not model.listed or model.listed.device != "gpu":
        return
    if attempt.is_granted:
        _locate_by_growth(state, model, attempt, measurement)
    if not model.place.gpus:
        model.copy.gpus = _deduce(state, model)
        state.join()
    if not model.copy.counted:
        _allow_for_unlisted(state, model, attempt)


def _locate_by_growth(state: State, model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None) -> None:
    assert model.listed
    growth = tallies.on_likely_gpus(tallies.growth(state, model, attempt.tally), attempt)
    if measurement and measurement.source == "counters" and not attempt.tally.unsure:
        model.copy.counted = growth
    elif (
        not model.listed.on_cpu and _repeats_a_measured_load(model, attempt) and _is_as_expected(state, model, attempt)
    ):
        model.copy.counted = {gpu: size for gpu, size in attempt.promise.lasting.items() if size}
    model.copy.gpus = tuple(model.copy.counted or growth) or model.copy.gpus
    state.join()


def _is_as_expected(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    """Whether each GPU has enough memory in use for the share that was expected there."""
    expected = attempt.promise.lasting
    return all(_held_by_no_other(state, model, gpu) >= expected[gpu.id] // 2 for gpu in state.gpus_named(expected))


def _allow_for_unlisted(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """Counts what the model may hold beyond its listed size as unexplained, until the GPU next settles."""
    promise = attempt.promise
    for gpu in state.gpus_named(promise.bytes):
        held = holdings.held_by(model, gpu)
        most = promise.lasting.get(gpu.id, promise.bytes[gpu.id])
        unexplained = gpu.unexplained or 0
        in_use = _held_by_no_other(state, model, gpu) - unexplained
        unlisted = max(0, min(most, in_use) - held)
        model.copy.unlisted[gpu.id] = unlisted
        gpu.unexplained = unexplained + unlisted


def _held_by_no_other(state: State, model: ModelRecord, gpu: GpuTracker) -> int:
    """Returns the bytes in use that no other model holds, since a release that is awaited may have happened."""
    return tallies.beyond_other_models(state, model, gpu) + gpu.pending_release


def _repeats_a_measured_load(model: ModelRecord, attempt: LoadAttempt) -> bool:
    return (
        attempt.need.source == "measured"
        and not model.traits.queues_jobs
        and not holdings.may_be_unfilled(model, attempt)
    )


def _deduce(state: State, model: ModelRecord) -> tuple[str, ...]:
    """Returns the GPUs that the model must be on, by its server's rule and by what they hold, or else nothing."""
    choice = model.traits.gpu_choice
    has_gate = model.traits.gated or bool(model.traits.gate_ports)  # The first list comes before the gate opens.
    if not has_gate or choice == "fixed" or any(card.has_unmeasured_rival for card in state.cards.values()):
        return ()
    gpus = state.home_of(model.server)
    if any(gpu.free is None for gpu in gpus):
        return ()
    unowned = {gpu.id: tallies.beyond_other_models(state, model, gpu) for gpu in gpus}

    # After a restart of vrammon, the copy is usually the one that was measured last.
    known = sizes.all_remembered(state, model.key)
    last = known[-1].bytes if known else {}
    if last and all(unowned.get(gpu, 0) >= size - LEAST_PART_BYTES for gpu, size in last.items()):
        return tuple(last)
    if choice == "split":
        return tuple(gpu for gpu, size in unowned.items() if size >= LEAST_PART_BYTES)
    listed = (model.listed and model.listed.size) or 0
    least = max(LEAST_PART_BYTES, LEAST_SHARE_OF_LISTED * listed)
    possible = tuple(gpu for gpu, size in unowned.items() if size >= least)
    is_on_all_of_them = sum(unowned[gpu] for gpu in possible) <= listed + LEAST_PART_BYTES
    return possible if len(possible) == 1 or is_on_all_of_them else ()
