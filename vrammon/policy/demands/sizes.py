"""How much a load at a gate will need, and what is remembered for that."""

from typing import NamedTuple

from vrammon.policy.actions import Save
from vrammon.policy.demands.unload import HEADROOM_BYTES
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.models import reservations
from vrammon.policy.state.records import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.models import Load
from vrammon.values.saved import Size, Sizes

MOST_SIZES = 1000
ESTIMATE_ERROR = 0.1  # a load is hopeless only if it would not fit at this much less


class Need(NamedTuple):
    bytes: int | None  # None: unknown
    least: int
    split: dict[str, int]  # how it was last divided between GPUs


def need_of(state: State, model: ModelRecord, load: Load) -> Need:
    remembered = state.sizes.get((*model.key, load.variant))
    split = remembered.bytes if remembered else {}
    if model.stopped and all(model.stopped.bytes.values()):  # it needs back what it freed
        split = model.stopped.bytes
    size = least = state.rule_for((load.model, *load.aliases)).needs or sum(split.values())
    if remembered and size == sum(remembered.bytes.values()):
        size = size if remembered.whole else max(size, load.estimate or 0)
        least = remembered.certain or size
    if load.is_split and size in (0, load.estimate):
        return Need(load.estimate, 0, split)
    return Need(size or load.estimate, least or int((load.estimate or 0) * (1 - ESTIMATE_ERROR)), split)


def is_disproved(model: ModelRecord, room: int) -> bool:
    """It failed with what it was thought to need. Having failed with this much room, it lacks something else."""
    if model.failed_with is None:
        return False
    return model.traits.queues_jobs or room >= model.failed_with + SIGNIFICANT_BYTES


def learn_from_failure(model: ModelRecord) -> None:
    if model.given is not None:
        model.failed_with = max(model.given, model.failed_with or 0)


def learn(state: State, model: ModelRecord) -> None:
    """By its processes, else by its server's list, else by the counters while a gate waited for it."""
    listed, place = model.listed, model.place
    if (
        not model.traits.gated
        or model.variant is None
        or model.phase != "resident"
        or not listed
        or not model.server.up
    ):
        return
    sizes = {gpu: size for gpu, size in place.gpus.items() if size}
    is_whole, certain = bool(sizes) and (bool(place.pids) or not model.traits.lists_weights), None
    is_counted = bool(model.reservation) and (not is_whole or (model.traits.queues_jobs and not place.pids))
    if model.reservation and is_counted:
        certain, gpus = sum(sizes.values()) or None, state.reservations[model.reservation].bytes.keys() & state.gpus
        grown = {gpu: reservations.taken(state, state.gpus[gpu])[model.reservation] for gpu in sorted(gpus)}
        sizes |= {gpu: size for gpu, size in grown.items() if size >= max(STEP_BYTES, sizes.get(gpu, 0))}
        is_whole = bool(sizes)
    if sizes:
        # Having spilled in the room that it was thought to need, it also needs what its server keeps free.
        sizes[next(iter(sizes))] += (listed.on_cpu or 0) + HEADROOM_BYTES * bool(model.spilled and model.given)
        size = Size(*model.key, model.variant, sizes, is_whole, certain)
        _remember(state, size, replace=is_counted and not model.traits.queues_jobs)


def _remember(state: State, size: Size, *, replace: bool) -> None:
    """The counters may have caught a neighbour's growth, so their latest word counts, and not their largest."""
    key = size.server, size.model, size.variant
    earlier = state.sizes.get(key)
    growth = sum(size.bytes.values()) - sum(earlier.bytes.values()) if earlier else 0
    is_better = earlier is None or size.whole > earlier.whole or (replace and growth <= -STEP_BYTES)
    if (
        is_better
        or growth >= STEP_BYTES
        or (earlier and size.bytes.keys() != earlier.bytes.keys() and growth > -STEP_BYTES)
    ):
        state.sizes.pop(key, None)
        state.sizes[key] = size
        if len(state.sizes) > MOST_SIZES:
            del state.sizes[next(iter(state.sizes))]
        state.do(Save(Sizes(tuple(state.sizes.values()))))
