"""What the GPUs could give to a load at a gate: now, and once models have gone."""

from typing import NamedTuple

from vrammon.policy.demands import running, sizes
from vrammon.policy.demands.plans import Queue, leaving_from
from vrammon.policy.demands.sizes import Need
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations, rules
from vrammon.policy.state.records import Demand, ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.models import Load
from vrammon.values.text import MIB

MARGIN_BYTES = 320 * MIB  # a runtime's own context, which no estimate has


class Space(NamedTuple):
    """What one GPU could give to a load."""

    gpu: GpuTracker
    own: int  # what it holds itself, or takes over
    free: int  # that included
    movable: dict[ModelRecord, int]  # The models that may be evicted, in order, with their bytes.
    reserved: dict[str, int]  # by launches, each under its command's name

    @property
    def reachable(self) -> int:
        return self.free + sum(self.movable.values())


def gpus_for(state: State, server: ServerRecord, load: Load, need: Need) -> list[GpuTracker]:
    if load.device == "cpu":
        return [gpu for gpu in state.gpus.values() if gpu.measure.limit == "host"][:1]
    remembered = [state.gpus[name] for name in need.split if name in state.gpus and not server.traits.gpus]
    return (remembered or state.home_of(server)) if load.device == "gpu" else []


def space_on(state: State, demand: Demand, wanted: ModelRecord, gpu: GpuTracker, queue: Queue) -> Space:
    outstanding, taken_over = reservations.outstanding(state, gpu), {wanted, *replaced_by(demand, wanted.server)}
    own = sum(model.place.bytes_on(gpu.id) or 0 for model in taken_over if model.listed)
    unreserved = {model: _yet_to_take(state, model, gpu) for model in state.models_in(gpu) if model is not wanted}
    loading = (model for name, model in state.loads.items() if name in outstanding)
    movable = {}
    for model in dict.fromkeys([*state.models_in(gpu), *leaving_from(state, gpu), *loading]):
        reason = rules.why_it_stays(state, model, demand.waivers)
        has_had_its_go = model.key in demand.outcomes and not model.eviction
        if model not in taken_over and not has_had_its_go and (reason is None or reason.passing):
            taken = reservations.taken(state, gpu).get(model.reservation or "", 0)
            held = state.most_held([model], gpu) if model.listed or model.eviction else taken
            movable[model] = held + outstanding.get(model.reservation or "", 0) + unreserved.get(model, 0)
    in_order = sorted(movable, key=lambda model: (not model.eviction, model.is_busy, *rules.eviction_order(model, gpu)))
    reserved = {
        each.who: each.bytes[gpu.id] if each.hold else outstanding[each.id]
        for each in reservations.launches(state)
        if outstanding.get(each.id) or (each.hold and each.bytes.get(gpu.id))
    }
    spoken_for = sum(outstanding.values()) - outstanding.get(wanted.reservation or "", 0) + queue.claimed[gpu.id]
    free = (gpu.free or 0) + own - spoken_for - sum(unreserved.values())
    return Space(gpu, own, free, {model: movable[model] for model in in_order}, reserved)


def replaced_by(demand: Demand, server: ServerRecord) -> list[ModelRecord]:
    model = running.find(server, demand.load.replaces) if demand.load and demand.load.replaces else None
    return [model] if model else []


def _yet_to_take(state: State, model: ModelRecord, gpu: GpuTracker) -> int:
    """By a job that was queued around its gate, or before the daemon's start."""
    if not (model.traits.queues_jobs and model.traits.gated and model.is_busy) or model.reservation:
        return 0
    need = sizes.need_of(state, model, Load(model.name)).bytes
    return (gpu.free or 0) if need is None else max(0, need - (model.place.bytes_on(gpu.id) or 0))


def shares_of(need: Need, spaces: list[Space]) -> list[float]:
    """As it was divided last time, else by what is free, or else by what could be."""
    by_free = sum(max(0, space.free) for space in spaces) >= (need.bytes or 0) + MARGIN_BYTES
    weights = [need.split.get(space.gpu.id, 0) for space in spaces]
    weights = weights if all(weights) else [max(1, space.free if by_free else space.reachable) for space in spaces]
    return [weight / sum(weights) for weight in weights]


def users_of(state: State, space: Space) -> str:
    holders = (holder.name for holder in state.ownership.holders_of(space.gpu.measure)[0][:2])
    names = dict.fromkeys([*space.reserved, *(model.name for model in space.movable), *holders])
    return ", ".join(list(names)[:3]) or "other programs"
