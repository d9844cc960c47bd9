"""How much a load at a gate will need, and what is remembered for that."""

from typing import NamedTuple

from vrammon.policy import reservations
from vrammon.policy.actions import Save
from vrammon.policy.baselines import STEP_BYTES
from vrammon.policy.records import Model
from vrammon.policy.state import State
from vrammon.values.models import Load
from vrammon.values.saved import Size, Sizes

MOST_SIZES = 1000
ESTIMATE_ERROR = 0.1  # a load is hopeless only if it would not fit at this much less


class Need(NamedTuple):
    bytes: int | None  # None: unknown
    least: int
    split: dict[str, int]  # how it was last divided between GPUs


def need_of(state: State, model: Model, load: Load) -> Need:
    remembered = state.sizes.get((*model.key, load.variant))
    split = remembered.bytes if remembered else {}
    if model.stopped and all(model.stopped.bytes.values()):  # it needs back what it freed
        split = model.stopped.bytes
    size = state.rule_for((load.model, *load.aliases)).needs or sum(split.values())
    if remembered and not remembered.whole and size == sum(split.values()):
        size = max(size, load.estimate or 0)
    least = size or int((load.estimate or 0) * (1 - ESTIMATE_ERROR))
    return Need(None if model.ran_out else size or load.estimate, least, split)


def learn(state: State, model: Model) -> None:
    """By its processes, else by its server's list, else by the counters while a gate waited for it."""
    listed, place = model.listed, model.place
    if not model.traits.gated or model.variant is None or model.life != "resident" or not listed or not model.server.up:
        return
    sizes = {gpu: size for gpu, size in place.gpus.items() if size}
    is_whole, is_guess = bool(sizes) and (bool(place.pids) or not model.traits.lists_weights), False
    if model.reservation and (not is_whole or (model.traits.queues_jobs and not place.pids)):
        gpus = (state.gpus[name] for name in state.reservations[model.reservation].bytes if name in state.gpus)
        grown = {gpu.id: reservations.taken(state, gpu)[model.reservation] for gpu in gpus}
        sizes |= {gpu: size for gpu, size in grown.items() if size >= max(STEP_BYTES, sizes.get(gpu, 0))}
        is_whole, is_guess = bool(sizes), not model.traits.queues_jobs
    if sizes:
        sizes[next(iter(sizes))] += listed.on_cpu or 0
        _remember(state, Size(*model.key, model.variant, sizes, is_whole), replace=is_guess)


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
