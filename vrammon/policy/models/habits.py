"""What a checked load teaches about its server: which GPUs it uses, and whether it drops its own models."""

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, sizes
from vrammon.policy.state.loads import LoadAttempt, Measurement
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.models import Load
from vrammon.values.text import GIB


def learn(
    state: State,
    model: ModelRecord,
    attempt: LoadAttempt,
    measurement: Measurement | None,
    gpus: list[GpuTracker],
    *,
    may_be_short: bool,
) -> None:
    """Notes whether the server uses a GPU at all, which ones, and whether it drops its own models.

    `gpus` are those that the model is on or, if it is on the CPU, those that were too full for it.
    """
    server = model.server
    if may_be_short:
        learn_that_it_keeps_models(state, model, attempt)
    if measurement and measurement.bytes:
        server.takes_no_gpu = False
        _learn_of_gpus(state, model, attempt, set(measurement.bytes), may_be_short=may_be_short)
    elif attempt.outcome == "cpu" and may_be_short:
        _learn_of_gpus(state, model, attempt, {gpu.id for gpu in gpus}, may_be_short=True)
    elif attempt.outcome == "cpu" and _should_have_used_gpu(state, model, attempt):
        if not server.takes_no_gpu:
            cause = "nothing more is evicted for its loads until one of them takes GPU memory"
            state.log("warning", "a load had room and took none of it", server=server.traits.name, cause=cause)
        server.takes_no_gpu = True
        _set_skipped_gpus(state, model, frozenset())


def has_kept_models(state: State, attempt: LoadAttempt) -> bool:
    """Whether its server still lists a model that it was expected to drop."""
    displaced = map(state.model, attempt.promise.displaces)
    return any(model and model.listed and not model.eviction for model in displaced)


def learn_that_it_keeps_models(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    has_kept = has_kept_models(state, attempt)
    model.server.keeps_models |= has_kept
    return has_kept


def _should_have_used_gpu(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    if not attempt.load or attempt.load.device != "gpu" or attempt.promise.room is None:
        return False
    # Where host RAM is the limit, a model on the CPU needs the room just the same.
    if any(gpu.measure.limit == "host" for gpu in state.gpus_named(attempt.promise.bytes)):
        return False
    is_sized = attempt.need.bytes is not None or bool(model.listed and model.listed.on_cpu)
    return is_sized and not model.traits.is_service


def _learn_of_gpus(
    state: State, model: ModelRecord, attempt: LoadAttempt, used: set[str], *, may_be_short: bool
) -> None:
    skipped = state.skipped_gpus.get(model.traits.address, frozenset()) - used
    if attempt.load and not model.traits.gpus:
        skipped |= _passed_over(state, model, attempt, attempt.load, used, may_be_short=may_be_short) - used
    _set_skipped_gpus(state, model, skipped)


def _set_skipped_gpus(state: State, model: ModelRecord, skipped: frozenset[str]) -> None:
    if skipped != state.skipped_gpus.get(model.traits.address, frozenset()):
        state.skipped_gpus[model.traits.address] = skipped
        state.log("info", "the GPUs that a server uses changed", server=model.traits.name, unused=sorted(skipped))
        sizes.save(state)


def _passed_over(
    state: State, model: ModelRecord, attempt: LoadAttempt, load: Load, used: set[str], *, may_be_short: bool
) -> set[str]:
    """Returns the GPUs that the server would have used, had it been able to see them."""
    choice = sizes.gpu_choice(model, load)
    if choice == "fixed" or load.ordinals or load.gpu_choice or attempt.was_disturbed:
        return set()
    free = attempt.promise.free
    roomy = {gpu for gpu, size in free.items() if size > sizes.reserve_of(model, load) + GIB}
    if may_be_short:
        return roomy
    if choice == "freest":
        least = max(free.get(gpu, 0) for gpu in used) + SIGNIFICANT_BYTES
        return {gpu for gpu in roomy if free[gpu] > least}
    # A small share of one GPU would be lost in the noise.
    size = sum(holdings.held_by(model, gpu) for gpu in state.gpus_named(used))
    return {gpu for gpu in roomy if size * free[gpu] >= SIGNIFICANT_BYTES * sum(free.values())}
