"""One ledger for each GPU: who holds, or has been promised, which bytes. The architecture page explains it.

Gates, launches, restores and the healing of spills all ask it how much can be granted. It counts commitments, not
progress, so nothing has to work out how much of a grant has been taken by now:

    grantable = capacity - max(in use now, other programs + commitments)
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from vrammon.policy.gpus.tracker import STEADY_BYTES, GpuTracker
from vrammon.policy.models import holdings, reservations
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State


@dataclass
class Ledger:
    """One GPU's accounts at one moment, in bytes."""

    gpu: GpuTracker
    free: int  # What a server that looked now would see.
    grantable: int  # What may be promised now. It is below zero when more was promised than there is.
    returning: int = 0  # What will become grantable without any further eviction.
    surplus: int = 0  # The part of that which is promised to loads, and which they are not expected to keep.
    commitments: dict[ModelRecord, int] = field(default_factory=dict)  # What evicting each model would add to that.
    unsized: frozenset[ModelRecord] = frozenset()  # Models whose size is not known.
    unsized_bytes: int = 0  # The most that those can hold together.
    doubts: dict[ModelRecord, int] = field(default_factory=dict)  # What each model may hold beyond its known size.
    launches: dict[str, int] = field(default_factory=dict)  # By reservation, what is promised and not yet taken.

    @property
    def floor(self) -> int:
        """The host RAM that a grant should leave available, where host RAM is the limit."""
        return self.gpu.thresholds.host_floor if self.gpu.measure.limit == "host" else 0

    def copy(self) -> "Ledger":
        return replace(self, commitments=dict(self.commitments), launches=dict(self.launches))

    def freed_by(self, models: Collection[ModelRecord]) -> int:
        """Returns the most that evicting these models would make grantable, beyond what is returning anyway."""
        known = sum(self.commitments.get(model, 0) for model in models)
        if self.unsized.isdisjoint(models):
            return known
        return known + self.unsized_bytes

    def own_share(self, model: ModelRecord) -> int:
        """Returns what the model may count as its own. Memory that may be another model's is left out."""
        others = sum(size for other, size in self.doubts.items() if other is not model)
        return max(self.commitments.get(model, 0), self.freed_by([model]) - others)


def ledger_of(state: State, gpu: GpuTracker) -> Ledger:
    """Draws up the ledger of a GPU whose memory is known."""
    ledger = Ledger(gpu, free=gpu.free or 0, grantable=0)
    other_programs = _other_programs(state, gpu)
    committed = other_programs
    held_by_models = 0
    promised = 0
    for model in holdings.models_on(state, gpu):
        held = holdings.held_by(model, gpu)
        held_by_models += held
        promise = _promised_to(model, gpu, held)
        committed += max(held, promise)
        promised += promise
        _enter(state, ledger, model, max(held, promise))
    # A model's memory may have come back before its server was last listed, and then it cannot come back again.
    releasing = min(gpu.pending_release, max(0, gpu.in_use - held_by_models - other_programs))
    committed += releasing
    ledger.returning += releasing
    ledger.launches = reservations.outstanding(state, gpu, unowned_bytes(state, gpu))
    committed += sum(ledger.launches.values())
    promised += sum(state.reservations[name].bytes[gpu.id] for name in ledger.launches)

    # An old figure for other programs may be too high, but no more can be needed than is in use and promised.
    committed = min(committed, gpu.in_use + promised)
    ledger.grantable = gpu.measure.pool - max(gpu.in_use, committed)
    ledger.unsized_bytes = _most_held(state, ledger.unsized, gpu)
    return ledger


def see_reading(state: State, gpu: GpuTracker) -> None:
    """Takes other programs' memory from the counters, if the GPU is settled."""
    if gpu.pending_release:
        gpu.limit_release(_unheld(state, gpu))
    if gpu.unexplained is None or _is_settled(state, gpu):
        _settle(state, gpu)


def prepare_grant(state: State, gpu: GpuTracker) -> None:
    """Takes other programs' memory from the fresh picture before a grant, unless a load or a release hides it."""
    if not _is_loading(state, gpu) and not gpu.pending_release:
        _settle(state, gpu)


def unowned_bytes(state: State, gpu: GpuTracker) -> int:
    """Returns the settled memory that no model and no visible process accounts for."""
    return (gpu.unexplained or 0) + _host_share(state, gpu)


def _most_held(state: State, unsized: Collection[ModelRecord], gpu: GpuTracker) -> int:
    """Returns the most that models of unknown size can hold, which is what nobody else is known to hold."""
    if not unsized:
        return 0
    return min(state.most_held(unsized, gpu), _unheld(state, gpu))


def _unheld(state: State, gpu: GpuTracker) -> int:
    """Returns the bytes in use that no model is known to hold."""
    return max(0, gpu.in_use - _held_by_models(state, gpu))


def _held_by_models(state: State, gpu: GpuTracker) -> int:
    return sum(holdings.held_by(model, gpu) for model in holdings.models_on(state, gpu))


def _enter(state: State, ledger: Ledger, model: ModelRecord, commitment: int) -> None:
    """Enters a model's commitment as returning, or as something that an eviction would free."""
    gpu = ledger.gpu
    is_sized = holdings.is_sized(model, gpu)
    if model.attempt:
        ledger.doubts[model] = commitment - holdings.held_by(model, gpu)
    elif not is_sized:
        ledger.doubts[model] = gpu.in_use
    if _is_on_its_way_out(state, model):
        ledger.returning += commitment if is_sized else _most_yet_to_come(state, model, gpu)
        return
    surplus = _surplus_of(model, gpu, commitment)
    ledger.returning += surplus
    ledger.surplus += surplus
    ledger.commitments[model] = commitment - surplus
    if not is_sized and not model.attempt:
        ledger.unsized |= {model}


def _most_yet_to_come(state: State, model: ModelRecord, gpu: GpuTracker) -> int:
    """Until a model of unknown size has been freed, it may hold whatever nobody else owns."""
    return max(1, _most_held(state, [model], gpu))


def _is_on_its_way_out(state: State, model: ModelRecord) -> bool:
    if eviction := model.eviction:
        # One that has ignored its unload for `settle` is not counted on, unless it is finishing an answer.
        return not eviction.overdue or eviction.delisted_at is not None or model.is_busy
    attempts = (other.attempt for other in state.loading.values())
    return any(attempt and model.key in attempt.promise.displaces for attempt in attempts)


def _surplus_of(model: ModelRecord, gpu: GpuTracker, commitment: int) -> int:
    """Returns the part of a load's commitment that is expected to be free again when the load ends."""
    if model.attempt is None:
        return 0
    if not model.listed and not model.usage.requests and not model.restoration.is_running:
        return commitment  # Its client has left, so the load is probably over.
    lasting = model.attempt.promise.lasting.get(gpu.id, 0)
    return max(0, commitment - max(lasting, holdings.held_by(model, gpu)))


def _promised_to(model: ModelRecord, gpu: GpuTracker, held: int) -> int:
    if model.attempt:
        return model.attempt.promise.bytes.get(gpu.id, 0)
    if holdings.may_be_reloading(model, [gpu]):
        return held or model.place.size or 0  # A scan may have shown that its process has ended.
    return 0


def _other_programs(state: State, gpu: GpuTracker) -> int:
    """Returns the last settled figure, moved by whatever part of it can be seen."""
    return unowned_bytes(state, gpu) + _other_processes(state, gpu)


def _other_processes(state: State, gpu: GpuTracker) -> int:
    """Returns what is held by visible processes that no model's commitment covers."""
    models = holdings.models_on(state, gpu)
    pids = {pid for model in models for pid in model.place.pids}
    # Any process of a server may be that of its load, or of a model that could not be matched to one.
    servers = {model.traits.name for model in models if model.attempt or not model.place.pids}
    holders = state.ownership.holders.get(gpu.id, [])
    sizes = [holder.bytes or 0 for holder in holders if holder.pid not in pids and holder.server not in servers]
    for model in models:
        # A process in a container may not be known as its server's. One of just the model's size is taken for it.
        counted = model.copy.counted.get(gpu.id) if model.listed and not model.place.pids else None
        if counted and (twins := [size for size in sizes if abs(size - counted) <= STEADY_BYTES]):
            sizes.remove(twins[0])
    return sum(sizes)


def _host_share(state: State, gpu: GpuTracker) -> int:
    """Returns the host's own part of the memory that it shares with this GPU. Every reading shows it."""
    if gpu.measure.limit != "host":
        return 0
    on_cpu = sum(place.size or 0 for place in state.ownership.on_cpu)
    return max(0, gpu.in_use - gpu.used_by_gpu - on_cpu)


def _is_loading(state: State, gpu: GpuTracker) -> bool:
    return any(model.attempt for model in holdings.models_on(state, gpu))


def _is_settled(state: State, gpu: GpuTracker) -> bool:
    """Whether the counters, the lists and the scan all describe the same moment."""
    if _is_loading(state, gpu) or gpu.awaits_release:
        return False
    if any(_is_on_its_way_out(state, model) for model in state.leaving.values()):
        return False
    observed_at = [server.answered_at for server in state.servers.values() if server.up is not False]
    if state.processes:
        observed_at.append(state.scanned_at)
    return all(moment >= gpu.steady_since for moment in observed_at)


def _settle(state: State, gpu: GpuTracker) -> None:
    if gpu.free is None:
        return
    _forget_outdated_counts(state, gpu)
    held = _held_by_models(state, gpu)
    explained = held + gpu.pending_release + _other_processes(state, gpu) + _host_share(state, gpu)
    # A server may overstate its models. Crediting the difference would outlast them.
    gpu.unexplained = max(0, gpu.in_use - explained)


def _forget_outdated_counts(state: State, gpu: GpuTracker) -> None:
    """A server that queues jobs may free memory after its last job, and its list does not show all of that."""
    # A server may overstate a model that was not measured, so only the others can prove that.
    measured = [model for model in holdings.models_on(state, gpu) if model.place.pids or model.copy.counted]
    if sum(holdings.held_by(model, gpu) for model in measured) <= gpu.in_use + STEADY_BYTES:
        return
    for model in measured:
        if model.traits.queues_jobs and not model.eviction and gpu.fell_at > model.attempt_ended_at:
            model.copy.counted = {}
