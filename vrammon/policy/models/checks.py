"""Checks how each load ended, and corrects the next decision by that."""

from typing import NamedTuple

from vrammon.policy import notifications
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, learning, sizes, tallies
from vrammon.policy.models.learning import Measurement
from vrammon.policy.state.loads import LoadAttempt
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.reports import LoadOutcome
from vrammon.values.text import GIB, MIB, size_text

HEADROOM_BYTES = GIB  # What Ollama leaves free, and needs beside its layers, when it splits a model.
NOISE_BYTES = 256 * MIB  # How far a desktop moves the counters by itself.
CONTEXT_BYTES = 3 * GIB // 2  # The most that a process holds beyond the size that its server lists.
LEAST_SHARE_OF_LISTED = 0.3  # Ollama lists its budget, of which a model with a long context holds half.
LEAST_LAYER_BYTES = 192 * MIB
LAYER_SHARE = 0.05  # One layer of a model is at most this share of it, if it is not a small one.
ESTIMATE_ERROR = 0.1
LEAST_ESTIMATE_ERROR_BYTES = 300 * MIB


class Verdict(NamedTuple):
    outcome: LoadOutcome
    may_be_short: bool = False  # More room might put more of it on the GPU.


def check(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """Classifies a load whose model is now listed, learns from it, and tells of it."""
    measurement = _measure(state, model, attempt)
    _locate(state, model, attempt, measurement)
    gpus = _gpus_seen_by(state, model, attempt)
    left = sum(gpu.free or 0 for gpu in gpus)
    held = sum(holdings.held_by(model, gpu) for gpu in gpus)
    verdict = _classify(model, attempt, measurement, gpus)
    copy = model.copy
    copy.has_worked = attempt.has_work
    copy.is_empty = verdict.outcome == "cpu" and _may_be_unfilled(model, attempt)
    if copy.is_empty:
        verdict = Verdict("unknown")
    attempt.outcome = verdict.outcome
    copy.outcome = verdict.outcome
    if attempt.is_granted and not model.traits.queues_jobs and not attempt.is_filling:
        copy.load_s = max(0.0, model.last_load.at - max(attempt.began_at, attempt.queued_until))
    if verdict.may_be_short and attempt.load and not model.traits.queues_jobs:
        copy.short_room = left + held
    if verdict.may_be_short and verdict.outcome != "unknown":
        _tell_of_spill(state, model, gpus)

    if verdict.may_be_short and not model.traits.queues_jobs:
        learning.learn_shortage(state, model, attempt, left + held)
    elif measurement:
        learning.learn_size(state, model, attempt, measurement, left + held)
    learning.learn_of_server(state, model, attempt, measurement, may_be_short=verdict.may_be_short)
    for variant in attempt.variants:
        model.failures.pop(variant, None)
    if attempt.is_news and _was_a_load(model, attempt):
        notifications.loaded(state, model, attempt, measurement.total if measurement else None)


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
    return Measurement(_on_likely_gpus(growth, attempt), "counters")


def _measure_jobs(state: State, model: ModelRecord, attempt: LoadAttempt) -> Measurement | None:
    """Returns the peak. Scans may miss a short one, which the counters show."""
    tally = attempt.tally
    peak = _on_likely_gpus(tally.peak, attempt)
    if not tally.process_peak:
        return Measurement(peak, "counters") if tally.is_clean and peak else None
    held = sum(size or 0 for size in model.place.gpus.values())
    others_grew = sum(tallies.growth(state, model, tally).values()) - held > NOISE_BYTES
    if not tally.is_clean or others_grew:
        if sum(peak.values()) > sum(tally.process_peak.values()) + NOISE_BYTES:
            return None  # Either the scans missed the peak, or it was another program's.
        return Measurement(tally.process_peak, "process")
    return Measurement({gpu: max(size, peak.get(gpu, 0)) for gpu, size in tally.process_peak.items()}, "process")


def _on_likely_gpus(growth: dict[str, int], attempt: LoadAttempt) -> dict[str, int]:
    """Leaves out growth that is too small to be the load's, or on a GPU that its server does not use."""
    promised = attempt.promise.bytes
    least = STEP_BYTES if len(promised) == 1 else NOISE_BYTES
    likely = {gpu: size for gpu, size in growth.items() if size >= least and gpu in promised}
    return likely or {gpu: size for gpu, size in growth.items() if size >= NOISE_BYTES}


def _locate(state: State, model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None) -> None:
    """Notes what the counters showed, for a model whose processes cannot be seen."""
    model.copy.counted = {}
    if model.place.pids or not attempt.is_granted or not model.listed or model.listed.device != "gpu":
        return
    growth = _on_likely_gpus(tallies.growth(state, model, attempt.tally), attempt)
    if measurement and measurement.source == "counters":
        model.copy.counted = growth
    elif not model.listed.on_cpu and _repeats_a_measured_load(model, attempt):
        model.copy.counted = dict(attempt.promise.lasting)  # It took what it took the last time.
    model.copy.gpus = tuple(growth) or model.copy.gpus
    state.join()


def _repeats_a_measured_load(model: ModelRecord, attempt: LoadAttempt) -> bool:
    return attempt.need.source == "measured" and not model.traits.queues_jobs and not _may_be_unfilled(model, attempt)


def _may_be_unfilled(model: ModelRecord, attempt: LoadAttempt) -> bool:
    """Whether it is a service that may take its memory only with its first work."""
    return model.traits.is_service and not attempt.has_work


def _gpus_seen_by(state: State, model: ModelRecord, attempt: LoadAttempt) -> list[GpuTracker]:
    """Returns the GPUs that its server had to choose from, if their memory is known."""
    gpus = state.gpus_named(model.place.gpus) or state.home_of(model.server)
    if model.place.on_cpu:
        gpus = [gpu for gpu in gpus if not gpu.measure.card.unified]
    return gpus if all(gpu.free is not None for gpu in gpus) else []


def _classify(
    model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None, gpus: list[GpuTracker]
) -> Verdict:
    listed = model.listed
    assert listed
    left = sum(gpu.free or 0 for gpu in gpus)
    if listed.device == "cpu":
        # It would have been given some layers, had there been any room at all.
        return Verdict("cpu", may_be_short=bool(gpus and listed.on_cpu) and left < HEADROOM_BYTES)
    if listed.device != "gpu":
        return Verdict("unknown")
    if listed.on_cpu:
        return _classify_split(model, attempt, listed.on_cpu, gpus)
    if listed.on_cpu is not None:
        return Verdict("whole")
    if measurement and not measurement.bytes and _should_show(attempt):
        return Verdict("cpu")
    may_hide_spill = model.traits.hides_spills and sizes.spills(model, attempt.load)
    if not may_hide_spill:
        return Verdict("whole")
    if not gpus or not attempt.is_news:
        return Verdict("unknown")
    return _classify_hidden(model, attempt, measurement, gpus)


def _classify_split(model: ModelRecord, attempt: LoadAttempt, on_cpu: int, gpus: list[GpuTracker]) -> Verdict:
    """A model that is split although there was room is split by its user's choice."""
    if attempt.load:
        is_by_choice = attempt.load.is_split
    else:
        # Pressure may have evicted a neighbour since the load, so the fullest reading counts.
        left = sum(attempt.tally.least_free.get(gpu.id, gpu.free or 0) for gpu in gpus)
        is_by_choice = not gpus or left >= HEADROOM_BYTES + on_cpu
    return Verdict("unknown") if is_by_choice else Verdict("spilled", may_be_short=True)


def _classify_hidden(
    model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None, gpus: list[GpuTracker]
) -> Verdict:
    """A server that moves layers to the CPU to keep its reserve leaves less than one more layer free."""
    took = measurement.total if measurement else None
    layer = max(LEAST_LAYER_BYTES, LAYER_SHARE * (took or attempt.need.bytes or 0))
    reserve = sizes.reserve_of(model, attempt.load)
    if any((gpu.free or 0) > reserve + layer for gpu in gpus):
        return Verdict("whole")
    if took is None:
        return Verdict("unknown")
    if took < _least_when_whole(model, attempt):
        return Verdict("spilled", may_be_short=True)
    if attempt.need.source == "measured" or (attempt.load and attempt.load.is_elastic):
        return Verdict("whole")
    return Verdict("unknown", may_be_short=True)


def _least_when_whole(model: ModelRecord, attempt: LoadAttempt) -> float:
    need = attempt.need
    if attempt.load and attempt.load.is_split:
        return 0
    if need.bytes is None:
        weights = model.listed.size if model.listed else None
        return (1 - ESTIMATE_ERROR) * (weights or 0)
    if need.source == "measured":
        return min(need.bytes - 2 * STEP_BYTES, (1 - ESTIMATE_ERROR) * need.bytes)
    return need.bytes - max(LEAST_ESTIMATE_ERROR_BYTES, ESTIMATE_ERROR * need.bytes)


def _should_show(attempt: LoadAttempt) -> bool:
    """Whether the model is large enough for the counters to show it."""
    return attempt.need.bytes is None or attempt.need.bytes >= SIGNIFICANT_BYTES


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
