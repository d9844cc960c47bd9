"""What a checked load teaches about the model's size."""

from msgspec import structs

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.models import habits, holdings, sizes
from vrammon.policy.state.loads import LoadAttempt, Measurement
from vrammon.policy.state.model import Failure, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.saved import Size
from vrammon.values.text import GIB, MIB, size_text

SMALLEST_CONTEXT_BYTES = 3 * GIB // 2  # What an elastic model is taken to need beyond its weights, without an estimate.
SPILL_STEP_BYTES = 256 * MIB  # A model that spilled gets this much more room than it seemed to lack.
MOST_FAILED_VARIANTS = 50


def learn_size(state: State, model: ModelRecord, attempt: LoadAttempt, measurement: Measurement, room: int) -> None:
    """Remembers what a load took that was not short of memory. `room` is what was free for it."""
    variant = _variant_to_learn(model, attempt)
    if variant is None:
        return
    draft = _draft(model, variant, measurement)
    if model.traits.queues_jobs:
        _learn_jobs(state, model, attempt, draft)
    elif attempt.outcome == "cpu":
        # One model of unknown size that takes no GPU says nothing about its server's others.
        if attempt.need.bytes is None and measurement.source == "counters" and attempt.is_use:
            sizes.remember(state, draft)
    elif measurement.bytes:
        _learn_whole(state, model, attempt, draft, room)


def learn_shortage(state: State, model: ModelRecord, attempt: LoadAttempt, room: int) -> None:
    """Makes sure that the next load gets more than the `room` in which this one may have spilled."""
    variant = _variant_to_learn(model, attempt)
    held = {gpu.id: holdings.held_by(model, gpu) for gpu in state.gpus_named(model.place.gpus)}
    is_on_cpu = attempt.outcome == "cpu"
    if variant is None or not (is_on_cpu or any(held.values())) or habits.has_kept_models(state, attempt):
        return
    reserves = max(1, len(held)) * sizes.reserve_of(model, attempt.load)
    if attempt.need.bytes is not None and room + SPILL_STEP_BYTES < attempt.need.bytes + reserves:
        return  # It had less room than it was thought to need, so the spill is no news.
    size = structs.replace(_draft(model, variant, Measurement({} if is_on_cpu else held, "counters")), whole=False)
    earlier = sizes.remembered(state, model, variant)
    if on_cpu := model.listed and model.listed.on_cpu:
        size = earlier or size
        wanted = max(room, reserves + on_cpu) if is_on_cpu else room + on_cpu
        size = structs.replace(size, room=max(size.room, wanted + SPILL_STEP_BYTES))
    else:
        size = structs.replace(size, at_least=True)
    sizes.remember(state, structs.replace(size, refuted_needs=_configured(state, attempt)))


def learn_from_failure(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """Notes the room that was not enough, unless something else explains the failure."""
    if habits.learn_that_it_keeps_models(state, model, attempt):
        attempt.was_disturbed = True
    if attempt.promise.room is None or attempt.was_disturbed:
        return
    for variant in attempt.variants:
        if attempt.load and not sizes.has_failed_with(state, model, attempt.load, attempt.promise.room):
            model.failures[variant] = Failure(attempt.promise.room, state.now)
    while len(model.failures) > MOST_FAILED_VARIANTS:
        del model.failures[next(iter(model.failures))]


def _variant_to_learn(model: ModelRecord, attempt: LoadAttempt) -> str | None:
    """Returns the variant that the load has measured, or None if it teaches nothing that is of use."""
    if not attempt.is_news or not (model.traits.gated or attempt.is_granted):
        return None
    if attempt.load and attempt.load.companions:
        return None  # The counters show the companions too.
    return sizes.variant_of(model)


def _draft(model: ModelRecord, variant: str, measurement: Measurement) -> Size:
    certain = None
    if measurement.source == "counters":
        # The counters may have caught a neighbour's growth, so only the listed size is certain.
        certain = min(measurement.total, (model.listed and model.listed.size) or 0)
    options = None if model.traits.queues_jobs else min(model.copy.options, default=None)
    return Size(
        *model.key,
        variant,
        measurement.bytes,
        whole=True,
        certain=certain,
        checked=True,
        load_s=model.copy.load_s,
        options=options,
    )


def _learn_whole(state: State, model: ModelRecord, attempt: LoadAttempt, size: Size, room: int) -> None:
    """A whole load replaces the remembered size, upwards or downwards."""
    earlier = sizes.remembered(state, model, size.variant)
    if attempt.load and attempt.load.is_elastic:
        size = _smallest_form(model, size)
    if earlier:
        if holdings.may_be_unfilled(model, attempt) and _total(earlier) > _total(size):
            return
        # What a spill showed does not hold for a model that has since become smaller.
        has_shrunk = earlier.whole and _total(size) < _total(earlier) - SPILL_STEP_BYTES
        room = 0 if has_shrunk else min(earlier.room, room)
        size = structs.replace(size, room=room, load_s=size.load_s or earlier.load_s)
    refuted = earlier.refuted_needs if earlier else 0
    if size.variant in model.failures:
        refuted = _configured(state, attempt)
    if refuted and (size.room or _total(size) > refuted + STEP_BYTES):
        size = structs.replace(size, refuted_needs=refuted)
        _tell_of_refuted_needs(state, model, attempt, size, earlier)
    sizes.remember(state, size)


def _configured(state: State, attempt: LoadAttempt) -> int:
    return (attempt.load and sizes.configured_bytes(state, attempt.load)) or 0


def _tell_of_refuted_needs(
    state: State, model: ModelRecord, attempt: LoadAttempt, size: Size, earlier: Size | None
) -> None:
    is_known = earlier is not None and earlier.whole and earlier.refuted_needs == size.refuted_needs
    if not is_known and 0 < _configured(state, attempt) <= size.refuted_needs:
        cause = f"it fell short with that much room, and takes {size_text(_total(size))}, which is used instead"
        state.log("warning", "a model's `needs` is too low", server=model.traits.name, model=model.name, cause=cause)


def _smallest_form(model: ModelRecord, size: Size) -> Size:
    """An elastic model takes what is free, so what it took is only an upper bound of its need."""
    weights = model.listed.size if model.listed else None
    total = _total(size)
    if weights:
        total = min(total, weights + SMALLEST_CONTEXT_BYTES)
    scaled = {gpu: part * total // _total(size) for gpu, part in size.bytes.items()}
    return structs.replace(size, bytes=scaled, whole=False)


def _learn_jobs(state: State, model: ModelRecord, attempt: LoadAttempt, peak: Size) -> None:
    """Remembers the peak for each workflow, allowing for what other jobs had left in memory.

    Where that is not known, the size is an upper bound. It is not `whole`, and any later job may lower it.
    """
    unsure = attempt.tally.unsure
    most = {gpu: size + unsure.get(gpu, 0) for gpu, size in peak.bytes.items()}
    began_empty = attempt.tally.held_before < SIGNIFICANT_BYTES and not unsure
    for variant in attempt.variants:
        size = structs.replace(peak, variant=variant, bytes=most, certain=0, whole=not unsure)
        earlier = sizes.remembered(state, model, variant)
        is_alone = len(attempt.variants) == 1
        is_repeat = is_alone and attempt.earlier_variant == variant
        if (
            earlier is None
            or (is_alone and began_empty)
            or variant in model.failures
            or (is_repeat and _total(peak) > _total(earlier))
        ):
            is_better = True
        elif is_repeat and earlier.whole:
            is_better = False  # Cached results may have spared it its peak.
        else:
            is_better = _total(size) < _total(earlier)  # The peak may have been another job's.
        if is_better:
            sizes.remember(state, size)


def _total(size: Size) -> int:
    return sum(size.bytes.values())
