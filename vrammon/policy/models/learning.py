"""What a checked load teaches about the model's size and about its server."""

from typing import Literal, NamedTuple

from msgspec import structs

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES
from vrammon.policy.models import holdings, sizes
from vrammon.policy.state.loads import LoadAttempt
from vrammon.policy.state.model import Failure, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.models import Load
from vrammon.values.saved import Size
from vrammon.values.text import GIB, MIB

SMALLEST_CONTEXT_BYTES = 3 * GIB // 2  # What an elastic model is taken to need beyond its weights, without an estimate.
SPILL_STEP_BYTES = 256 * MIB  # A model that spilled gets this much more room than it seemed to lack.
MOST_FAILED_VARIANTS = 50


class Measurement(NamedTuple):
    bytes: dict[str, int]  # By GPU. Empty if the model took none.
    source: Literal["process", "counters"]

    @property
    def total(self) -> int:
        return sum(self.bytes.values())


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
    if variant is None or not any(held.values()) or _kept_models(state, attempt):
        return
    reserves = len(held) * sizes.reserve_of(model, attempt.load)
    if attempt.need.bytes is not None and room + SPILL_STEP_BYTES < attempt.need.bytes + reserves:
        return  # It had less room than it was thought to need, so the spill is no news.
    size = structs.replace(_draft(model, variant, Measurement(held, "counters")), whole=False)
    if on_cpu := model.listed and model.listed.on_cpu:
        size = sizes.remembered(state, model, variant) or size
        sizes.remember(state, structs.replace(size, room=max(size.room, room + on_cpu + SPILL_STEP_BYTES)))
    else:
        sizes.remember(state, structs.replace(size, at_least=True))


def learn_from_failure(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """Notes the room that was not enough, unless something else explains the failure."""
    if _learn_that_it_keeps_models(state, model, attempt):
        attempt.was_disturbed = True
    if attempt.promise.room is None or attempt.was_disturbed:
        return
    for variant in attempt.variants:
        if attempt.load and not sizes.has_failed_with(state, model, attempt.load, attempt.promise.room):
            model.failures[variant] = Failure(attempt.promise.room, state.now)
    while len(model.failures) > MOST_FAILED_VARIANTS:
        del model.failures[next(iter(model.failures))]


def learn_of_server(
    state: State, model: ModelRecord, attempt: LoadAttempt, measurement: Measurement | None, *, may_be_short: bool
) -> None:
    """Notes whether the server uses a GPU at all, which ones, and whether it drops its own models."""
    server = model.server
    if may_be_short:
        _learn_that_it_keeps_models(state, model, attempt)
    if measurement and measurement.bytes:
        server.takes_no_gpu = False
        server.skipped_gpus -= measurement.bytes.keys()
        if attempt.load and not model.traits.gpus:
            server.skipped_gpus |= _skipped_gpus(model, attempt, attempt.load, measurement, may_be_short)
    elif attempt.outcome == "cpu" and not may_be_short and _should_have_used_gpu(state, model, attempt):
        if not server.takes_no_gpu:
            cause = "nothing more is evicted for its loads until one of them takes GPU memory"
            state.log("warning", "a load had room and took none of it", server=server.traits.name, cause=cause)
        server.takes_no_gpu = True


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
        # A service that has had no work may not have taken its memory yet.
        if model.traits.is_service and not attempt.has_work and _total(earlier) > _total(size):
            return
        size = structs.replace(size, room=min(earlier.room, room), load_s=size.load_s or earlier.load_s)
    sizes.remember(state, size)


def _smallest_form(model: ModelRecord, size: Size) -> Size:
    """An elastic model takes what is free, so what it took is only an upper bound of its need."""
    weights = model.listed.size if model.listed else None
    total = _total(size)
    if weights:
        total = min(total, weights + SMALLEST_CONTEXT_BYTES)
    scaled = {gpu: part * total // _total(size) for gpu, part in size.bytes.items()}
    return structs.replace(size, bytes=scaled, whole=False)


def _learn_jobs(state: State, model: ModelRecord, attempt: LoadAttempt, peak: Size) -> None:
    """Remembers the peak for each workflow, allowing for what other jobs had left in memory."""
    began_empty = attempt.tally.held_before < SIGNIFICANT_BYTES
    for variant in attempt.variants:
        size = structs.replace(peak, variant=variant, certain=0)
        earlier = sizes.remembered(state, model, variant)
        is_alone = len(attempt.variants) == 1
        if earlier is None or (is_alone and began_empty) or variant in model.failures:
            is_better = True
        elif is_alone and attempt.earlier_variant == variant:
            is_better = _total(size) > _total(earlier)  # Cached results may have spared it its peak.
        else:
            is_better = _total(size) < _total(earlier)  # The peak may have been another job's.
        if is_better:
            sizes.remember(state, size)


def _kept_models(state: State, attempt: LoadAttempt) -> bool:
    """Whether its server still lists a model that it was expected to drop."""
    displaced = map(state.model, attempt.promise.displaces)
    return any(model and model.listed and not model.eviction for model in displaced)


def _learn_that_it_keeps_models(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    has_kept = _kept_models(state, attempt)
    model.server.keeps_models |= has_kept
    return has_kept


def _should_have_used_gpu(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    if not attempt.load or attempt.load.device != "gpu" or attempt.promise.room is None:
        return False
    # Where host RAM is the limit, a model on the CPU needs the room just the same.
    if any(gpu.measure.limit == "host" for gpu in state.gpus_named(attempt.promise.bytes)):
        return False
    return attempt.need.bytes is not None and not model.traits.is_service


def _skipped_gpus(
    model: ModelRecord, attempt: LoadAttempt, load: Load, measurement: Measurement, may_be_short: bool
) -> set[str]:
    """Returns the GPUs that the server would have used, had it been able to see them."""
    choice = sizes.gpu_choice(model, load)
    if choice == "fixed" or load.ordinals or load.gpu_choice:
        return set()
    free = attempt.promise.free
    least = sizes.reserve_of(model, load) + GIB
    if choice == "freest" and not may_be_short:
        least = max(free.get(gpu, 0) for gpu in measurement.bytes) + SIGNIFICANT_BYTES
    elif measurement.total < 2 * GIB:
        return set()  # A small model's share of one GPU is lost in the noise.
    return {gpu for gpu, size in free.items() if size > least and gpu not in measurement.bytes}


def _total(size: Size) -> int:
    return sum(size.bytes.values())
