"""Checks how each load ended, and corrects the next decision by that."""

from msgspec import structs

from vrammon.policy import notifications
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import habits, holdings, learning, locating, tallies, verdicts
from vrammon.policy.models.locating import LEAST_SHARE_OF_LISTED
from vrammon.policy.models.tallies import NOISE_BYTES
from vrammon.policy.state.loads import LoadAttempt, Measurement
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.reports import LoadOutcome
from vrammon.values.text import GIB, size_text

CONTEXT_BYTES = 3 * GIB // 2  # The most that a process holds beyond the size that its server lists.


def check(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """Classifies a load whose model is now listed, learns from it, and tells of it."""
    if attempt.load and model.listed and model.listed.is_inelastic and attempt.load.is_elastic:
        # Its estimate was for the smallest context.
        attempt.load = structs.replace(attempt.load, is_elastic=False, estimate=None)
        model.copy.load = attempt.load
    measurement = _measure(state, model, attempt)
    locating.locate(state, model, attempt, measurement)
    gpus = verdicts.gpus_seen_by(state, model, attempt, measurement)
    room = _room_of(model, attempt, measurement, gpus)
    verdict = verdicts.classify(state, model, attempt, measurement, gpus)
    copy = model.copy
    copy.has_worked = attempt.has_work
    copy.is_empty = verdict.outcome == "cpu" and holdings.may_be_unfilled(model, attempt)
    if copy.is_empty:
        verdict = verdicts.Verdict("unknown")
    attempt.outcome = verdict.outcome
    copy.outcome = verdict.outcome
    if attempt.is_granted and not model.traits.queues_jobs and not attempt.is_filling:
        copy.load_s = max(0.0, model.last_load.at - max(attempt.began_at, attempt.queued_until))
    if verdict.may_be_short and attempt.load and not model.traits.queues_jobs:
        copy.short_room = room
    if verdict.may_be_short and verdict.outcome != "unknown":
        _tell_of_spill(state, model, gpus)

    if verdict.may_be_short and not model.traits.queues_jobs:
        learning.learn_shortage(state, model, attempt, room)
    elif measurement:
        learning.learn_size(state, model, attempt, measurement, room)
    habits.learn(state, model, attempt, measurement, gpus, may_be_short=verdict.may_be_short)
    for variant in attempt.variants:
        model.failures.pop(variant, None)
    if attempt.is_news and _was_a_load(model, attempt):
        took = measurement.total if measurement and not attempt.tally.unsure else None
        notifications.loaded(state, model, attempt, took)


def record_unfinished(state: State, model: ModelRecord, attempt: LoadAttempt, outcome: LoadOutcome) -> None:
    """Learns from a load that failed, or whose model was never seen loaded, and tells of it."""
    attempt.outcome = outcome
    if outcome == "failed":
        learning.learn_from_failure(state, model, attempt)
    elif model.listed and not model.listed.loading:
        return  # The copy that was there has served the request, so there was no load.
    if attempt.is_news or outcome == "failed":
        notifications.loaded(state, model, attempt, None)


def _measure(state: State, model: ModelRecord, attempt: LoadAttempt) -> Measurement | None:
    """Returns what the model took: by its processes, or else by the counters. A server's list is no measurement."""
    assert model.listed
    if model.listed.device != "gpu":
        return Measurement({}, "process")
    if model.traits.queues_jobs:
        return _measure_jobs(state, model, attempt)
    reported = {gpu: size for gpu, size in model.place.gpus.items() if size}
    if model.place.pids and reported and state.scanned_at >= model.last_load.at:
        return Measurement(reported, "process")
    counted = _counted(state, model, attempt)
    return counted if counted and _is_plausible(model, counted.total) else None


def _is_plausible(model: ModelRecord, counted: int) -> bool:
    """Whether the counters can have shown this model's growth alone, given the size that its server lists."""
    listed = model.listed.size if model.listed else None
    if not listed or model.traits.lists_weights:
        return True
    return LEAST_SHARE_OF_LISTED * listed <= counted <= listed + CONTEXT_BYTES


def _counted(state: State, model: ModelRecord, attempt: LoadAttempt) -> Measurement | None:
    growth = tallies.growth(state, model, attempt.tally)
    if not attempt.tally.is_clean or not growth or min(growth.values()) < -NOISE_BYTES:
        return None
    if any(gpu.pending_release for gpu in state.gpus_named(growth)):
        return None  # The load's growth may have hidden that release.
    return Measurement(tallies.on_likely_gpus(growth, attempt), "counters")


def _measure_jobs(state: State, model: ModelRecord, attempt: LoadAttempt) -> Measurement | None:
    """Returns the peak. Scans may miss a short one, which the counters show."""
    tally = attempt.tally
    peak = tallies.on_likely_gpus(tally.peak, attempt)
    if not tally.process_peak:
        return Measurement(peak, "counters") if tally.is_clean and peak else None
    held = sum(size or 0 for size in model.place.gpus.values())
    others_growth = sum(tallies.growth(state, model, tally).values()) - held
    if not tally.is_clean or abs(others_growth) > NOISE_BYTES:
        # What others freed meanwhile has hidden as much of the peak from the counters.
        highest = sum(peak.values()) + max(0, -others_growth)
        if highest > sum(tally.process_peak.values()) + NOISE_BYTES:
            return None  # Either the scans missed the peak, or it was another program's.
        return Measurement(tally.process_peak, "process")
    return Measurement({gpu: max(size, peak.get(gpu, 0)) for gpu, size in tally.process_peak.items()}, "process")


def _room_of(model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None, gpus: list[GpuTracker]) -> int:
    """Returns what was free for the load on these GPUs."""
    room = sum((gpu.free or 0) + holdings.held_by(model, gpu) for gpu in gpus)
    if not attempt.promise.free:
        return room
    room_then = sum(attempt.promise.free.get(gpu.id, 0) for gpu in gpus)
    if measurement is None:
        return room_then  # What it holds is not known.
    # Memory that came back during the load came too late for it.
    return min(room, max(room_then, measurement.total))


def _was_a_load(model: ModelRecord, attempt: LoadAttempt) -> bool:
    """A job, or a running service, that found all that it needed in memory has loaded nothing."""
    if not (model.traits.queues_jobs or attempt.is_filling) or attempt.requester is None:
        return True
    has_grown = sum(attempt.tally.peak.values()) >= attempt.tally.held_before + NOISE_BYTES
    return has_grown or bool(attempt.requester.evicted)


def _tell_of_spill(state: State, model: ModelRecord, gpus: list[GpuTracker]) -> None:
    if not gpus or not model.listed:
        return
    part = "a part of it"
    if on_cpu := model.listed.on_cpu:
        on_gpu = 0 if model.place.on_cpu else model.listed.size or 0
        part = f"{on_cpu / (on_cpu + on_gpu):.0%} of it ({size_text(on_cpu)})"
    model.copy.has_spilled = True
    message = f"{model.name} did not fit on the {notifications.title_of(state, gpus[0])}, so {part} runs on the CPU"
    notifications.announce(state, "spilled", gpus[0], message, model.server, model.name)
