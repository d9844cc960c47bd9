"""What each model holds on a GPU, by the best source that there is."""

from collections.abc import Iterable

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.loads import LoadAttempt
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State


def models_on(state: State, gpu: GpuTracker) -> list[ModelRecord]:
    """Returns the models that hold this GPU's memory or are promised some, even if their servers do not answer."""
    models = []
    for model in state.models():
        is_promised = model.attempt is not None and gpu.id in model.attempt.promise.bytes
        if is_promised or _is_present(model, gpu):
            models.append(model)
    return models


def held_by(model: ModelRecord, gpu: GpuTracker) -> int:
    """Returns the bytes that the model is known to hold now."""
    if not _is_present(model, gpu):
        return 0
    size = model.place.bytes_on(gpu.id) or 0
    if not model.place.pids:
        size = max(size, model.copy.counted.get(gpu.id, 0))
    eviction = model.eviction
    if eviction is None or eviction.account is None:
        return size
    # Of a model that is leaving, only the counters have news. A scan may show that it has let go before they do.
    expected = max(eviction.account.expected or 0, model.copy.counted.get(eviction.receipt.gpu, 0))
    left = max(0, expected - eviction.account.fall)
    if gpu.id == eviction.receipt.gpu:
        return left
    # The account follows one GPU, and the model leaves all of its GPUs together.
    return size * left // expected if expected else size


def is_sized(model: ModelRecord, gpu: GpuTracker) -> bool:
    """Whether anything tells how much the model holds."""
    return model.place.bytes_on(gpu.id) is not None or gpu.id in model.copy.counted


def is_measured(model: ModelRecord, gpu: GpuTracker) -> bool:
    """Whether its size is close to what would come back if it were unloaded."""
    if model.place.pids or gpu.id in model.copy.counted:
        return True
    return is_sized(model, gpu) and not model.traits.lists_weights


def has_fallen_since_list(model: ModelRecord, gpus: Iterable[GpuTracker]) -> bool:
    """Whether memory has come back since the model's server was listed, so that the model may have gone."""
    return any(gpu.fell_at > model.server.answered_at for gpu in gpus)


def may_be_reloading(model: ModelRecord, gpus: Iterable[GpuTracker]) -> bool:
    """Whether the model may have gone, and its requests be loading it again."""
    return model.usage.requests > 0 and has_fallen_since_list(model, gpus)


def may_be_unfilled(model: ModelRecord, attempt: LoadAttempt) -> bool:
    """Whether it is a service that may take its memory only with its first work."""
    return model.traits.is_service and not attempt.has_work


def _is_present(model: ModelRecord, gpu: GpuTracker) -> bool:
    if not model.listed and not model.eviction:
        return False
    if model.place.on_cpu:
        return gpu.measure.limit == "host"
    return gpu.id in model.place.gpus
