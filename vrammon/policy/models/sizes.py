"""How much a load will need, and the sizes that are remembered for that."""

from collections.abc import Mapping

from msgspec import structs

from vrammon.policy.actions import Save
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.state.loads import Need
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.ownership import held_bytes
from vrammon.policy.state.store import State
from vrammon.values.models import GpuChoice, Key, Load
from vrammon.values.saved import Size, Sizes
from vrammon.values.text import MIB

MOST_SIZES = 1000
FAILURE_S = 600.0  # A failed load counts for this long, since its cause may have been mended.
CONTEXT_BYTES = 256 * MIB  # A runtime's own context, which no estimate includes.


def need_of(state: State, model: ModelRecord, load: Load) -> Need:
    """Returns the best figure that there is: configured, else measured, else estimated."""
    size = remembered(state, model, load.variant)
    split = tuple(size.bytes.items()) if size else ()
    configured = configured_bytes(state, load)
    if configured and not (size and configured <= size.refuted_needs):
        return Need(configured, "configured", configured, split)
    if model.stopped and model.stopped.bytes and all(model.stopped.bytes.values()):
        return _need_to_return(state, model, model.stopped.bytes, size)
    if size is None or (load.companions and (load.estimate or 0) > sum(size.bytes.values())):
        return _estimated(load.estimate)
    total = sum(size.bytes.values())
    if size.at_least:
        return Need(None, "unknown", 0, split)
    if load.is_elastic and load.estimate:
        return _estimated(load.estimate)._replace(room=size.room)
    if not size.checked and total < (load.estimate or 0):
        # A release that did not check its loads may have measured one that had spilled.
        return _estimated(load.estimate)._replace(split=split, room=size.room)
    if not size.whole:
        return Need(max(total, load.estimate or 0), "estimated", 0, split, size.room)
    least = 0
    if size.checked:
        least = total if size.certain is None else size.certain
    return Need(total, "measured", least, split, size.room)


def configured_bytes(state: State, load: Load) -> int | None:
    return state.rule_for((load.model, *load.aliases)).needs


def proven_bytes(state: State, model: ModelRecord) -> int | None:
    """Returns what this variant of the model took at a load that was checked and found whole."""
    size = remembered(state, model, variant_of(model))
    if size is None or not size.checked or not size.whole or size.at_least:
        return None
    return sum(size.bytes.values())


def after_failures(state: State, model: ModelRecord, load: Load, need: Need, room: int) -> Need:
    """Makes the need unknown after a failed load, if the GPU to itself would be more `room` than it had."""
    if _failed_room(state, model, load) is None or has_failed_with(state, model, load, room):
        return need
    return need._replace(bytes=None, source="unknown")


def has_failed_with(state: State, model: ModelRecord, load: Load, room: int) -> bool:
    """Whether it has lately failed with this much room, so that it lacks something else, as a damaged file does."""
    failed_room = _failed_room(state, model, load)
    return failed_room is not None and room < failed_room + SIGNIFICANT_BYTES and not model.traits.queues_jobs


def _failed_room(state: State, model: ModelRecord, load: Load) -> int | None:
    failure = model.failures.get(load.variant)
    return failure.room if failure and state.now - failure.at < FAILURE_S else None


def margin_of(need: Need) -> int:
    """Returns how much more than its figure a model may take."""
    return CONTEXT_BYTES if need.source == "estimated" else STEP_BYTES


def reserve_of(model: ModelRecord, load: Load | None) -> int:
    if load and load.reserve is not None:
        return load.reserve
    return model.traits.reserve


def spills(model: ModelRecord, load: Load | None) -> bool:
    if load and load.spills is not None:
        return load.spills
    return model.traits.spills


def gpu_choice(model: ModelRecord, load: Load) -> GpuChoice:
    return load.gpu_choice or model.traits.gpu_choice


def remembered(state: State, model: ModelRecord, variant: str | None) -> Size | None:
    return None if variant is None else state.sizes.get((*model.key, variant))


def all_remembered(state: State, key: Key) -> list[Size]:
    """Returns the sizes of all the model's variants, the latest last."""
    return [size for size in state.sizes.values() if (size.server, size.model) == key]


def variant_of(model: ModelRecord) -> str | None:
    """Returns the variant of the copy that is loaded, if that is known."""
    if model.copy.load:
        return model.copy.load.variant
    return model.listed.variant if model.listed else None


def load_time(state: State, model: ModelRecord) -> float | None:
    if model.copy.load_s is not None:
        return model.copy.load_s
    size = remembered(state, model, variant_of(model))
    return size.load_s if size else None


def remember(state: State, size: Size) -> None:
    key = size.server, size.model, size.variant
    state.sizes.pop(key, None)
    state.sizes[key] = size
    if len(state.sizes) > MOST_SIZES:
        del state.sizes[next(iter(state.sizes))]
    save(state)


def save(state: State) -> None:
    state.do(Save(Sizes(tuple(state.sizes.values()), dict(state.skipped_gpus))))


def see_growth(state: State, model: ModelRecord) -> None:
    """Raises a model's size to what its own processes hold, since runtimes take scratch memory after the load."""
    variant = variant_of(model)
    if variant is None or not _is_measurable(state, model):
        return
    held = {gpu: size for gpu, size in model.place.gpus.items() if size}
    size = remembered(state, model, variant)
    if size is None:
        if held:
            remember(state, Size(*model.key, variant, held, whole=True))
    elif sum(held.values()) >= sum(size.bytes.values()) + STEP_BYTES:
        remember(state, structs.replace(size, bytes=held, certain=None))


def _is_measurable(state: State, model: ModelRecord) -> bool:
    """Whether its processes show what one whole copy of the model takes."""
    if not model.traits.gated or model.traits.queues_jobs or model.phase != "resident" or not model.place.pids:
        return False
    if model.copy.outcome not in ("whole", "unknown") or model.copy.short_room is not None:
        return False
    if model.copy.load and model.copy.load.is_elastic:
        return False
    # A process of another load may have been taken for this model's, and the list must confirm which copy was scanned.
    is_loading = any(other.attempt for other in model.server.models.values())
    return not is_loading and model.last_load.at < state.scanned_at <= model.server.answered_at


def _estimated(estimate: int | None) -> Need:
    return Need(estimate, "estimated") if estimate else Need()


def _need_to_return(state: State, model: ModelRecord, freed: Mapping[str, int], size: Size | None) -> Need:
    """A stopped model needs back what it freed, or more if it was measured at more."""
    total = sum(freed.values())
    measured = sum(size.bytes.values()) if size else 0
    kept = 0  # A sleeping server's process keeps its context, which is part of the measured size.
    for process in state.ownership.shared.get(model.traits.address, []):
        kept += sum(held_bytes(process, state.cards[gpu]) or 0 for gpu in process.held if gpu in state.cards)
    return Need(max(total, measured - kept), "measured", total, tuple(freed.items()))
