"""Predicts where a server will put a model, and tests whether the model fits there whole."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, sizes
from vrammon.policy.room.ledger import Ledger
from vrammon.policy.state.loads import Need, Promise
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.models import Load

Bytes = dict[str, int]  # By GPU.


def gpus_for(state: State, model: ModelRecord, load: Load, need: Need) -> list[GpuTracker]:
    """Returns the GPUs among which the server will choose. The list is empty if that cannot be told."""
    if load.device == "cpu":
        return [gpu for gpu in state.gpus.values() if gpu.measure.limit == "host"][:1]
    if load.device != "gpu":
        return []
    home = state.home_of(model.server)
    if model.traits.gpus and not load.ordinals:
        return home
    remembered = state.gpus_named(name for name, _ in need.split)
    if load.ordinals:
        # A mask in the server's environment renumbers its devices, so an earlier load is the better witness.
        return remembered or [gpu for gpu in home if _has_ordinal(gpu, load.ordinals)] or home
    if sizes.gpu_choice(model, load) == "fixed":
        return remembered or home
    return home


@dataclass
class Fit:
    """One load, and the ledgers of the GPUs that it may use."""

    model: ModelRecord
    load: Load
    need: Need
    ledgers: list[Ledger]

    def __post_init__(self) -> None:
        """Gives the model's own memory back to it, since its server frees or reuses that."""
        for ledger in self.ledgers:
            ledger.grantable += ledger.own_share(self.model) + self._own_surplus(ledger)
            ledger.returning = max(0, ledger.returning - self._own_surplus(ledger))
            ledger.free += holdings.held_by(self.model, ledger.gpu)
            ledger.commitments.pop(self.model, None)

    def fits_later(self, victims: Collection[ModelRecord]) -> bool:
        """Whether it fits once these models have been evicted and what is returning has returned."""
        return self._fits(victims, later=True)

    def fits_now(self, dropped: Collection[ModelRecord]) -> bool:
        """Whether it fits now, if its server drops these models first."""
        return self._fits(dropped, later=False)

    def room(self, victims: Collection[ModelRecord], *, later: bool) -> Bytes:
        """Returns what could be granted without these models."""
        room = {}
        for ledger in self.ledgers:
            room[ledger.gpu.id] = ledger.grantable + ledger.freed_by(victims) + (ledger.returning if later else 0)
        return room

    def wanted(self, victims: Collection[ModelRecord], *, later: bool) -> Bytes:
        """Returns what must be granted on each GPU that the model will use, reserves included."""
        room = self.room(victims, later=later)
        if self.need.bytes is None:
            return {name: max(0, size) for name, size in room.items()}
        shares = self._shares(self._free(victims, later=later))
        return {name: max(0, min(room[name], share + self._reserve(name))) for name, share in shares.items()}

    def promise(self, dropped: Collection[ModelRecord], *, is_enough: bool, later: bool = False) -> Promise:
        """Returns the grant for a load that begins now or, with `later`, when what is returning has returned."""
        room = self.room(dropped, later=later)
        free = self._free(dropped, later=later)
        granted = self.wanted(dropped, later=later)
        lasting = {}
        if self.need.bytes is not None:
            shares = self._shares(free)
            lasting = {name: self.need.bytes * share // max(1, sum(shares.values())) for name, share in shares.items()}
        if self.model.traits.queues_jobs:
            lasting = dict(granted)  # A job may run for hours, so others take turns with it and do not just wait.
        chooses = len(self.ledgers) > 1 and sizes.gpu_choice(self.model, self.load) != "fixed"
        if chooses or self.load.is_elastic:
            # The server decides by what it sees free, so nothing else may be granted until it has decided.
            granted = {name: max(0, size) for name, size in room.items()}
        total = sum(max(0, size) for size in room.values())
        displaces = frozenset(model.key for model in dropped)
        return Promise(granted, lasting, displaces, total if is_enough else None, free)

    def _own_surplus(self, ledger: Ledger) -> int:
        """Returns the part of the model's live grant that the ledger counts as returning."""
        if self.model.attempt is None:
            return 0
        promised = self.model.attempt.promise.bytes.get(ledger.gpu.id, 0)
        return max(0, promised - ledger.commitments.get(self.model, promised))

    def _fits(self, victims: Collection[ModelRecord], *, later: bool) -> bool:
        if self.need.bytes is None:
            return False
        room = self.room(victims, later=later)
        free = self._free(victims, later=later)
        # An elastic load takes all that it sees but its reserve, even what was promised to others.
        if self.load.is_elastic and any(free[name] - room[name] > self._reserve(name) for name in room):
            return False
        return all(share + self._reserve(name) <= room[name] for name, share in self._shares(free).items())

    def _free(self, victims: Collection[ModelRecord], *, later: bool) -> Bytes:
        """Returns what the server will see free, which includes what is promised to others and not yet taken."""
        room = self.room(victims, later=later)
        free = {}
        for ledger in self.ledgers:
            freed = sum(holdings.held_by(model, ledger.gpu) for model in victims)
            free[ledger.gpu.id] = max(room[ledger.gpu.id], ledger.free + freed)
        return free

    def _shares(self, free: Mapping[str, int]) -> Bytes:
        """Divides the model between the GPUs as its server would."""
        usable = {name: max(0, size - self._reserve(name)) for name, size in free.items()}
        choice = sizes.gpu_choice(self.model, self.load)
        weights = {name: size for name, size in usable.items() if size}
        if choice == "freest":
            weights = self._freest(usable)
        elif choice == "fixed" and dict(self.need.split).keys() == usable.keys():
            weights = dict(self.need.split)
        if not any(weights.values()):
            weights = dict.fromkeys(usable, 1)
        total = self._size_on(weights)
        return {name: total * weight // sum(weights.values()) for name, weight in weights.items()}

    def _freest(self, usable: Mapping[str, int]) -> Bytes:
        """Returns the fewest GPUs that hold the model, the freest first."""
        chosen: Bytes = {}
        for name in sorted(usable, key=usable.__getitem__, reverse=True):
            chosen[name] = usable[name]
            if sum(chosen.values()) >= self._size_on(chosen):
                break
        return chosen

    def _size_on(self, gpus: Collection[str]) -> int:
        """Returns what the model is expected to take when it is divided between these GPUs."""
        more_devices = len(gpus) - max(1, len(self.need.split))
        size = (self.need.bytes or 0) + sizes.margin_of(self.need) + more_devices * self.load.extra_device_bytes
        return max(size, self.need.room - sum(map(self._reserve, gpus)))

    def _reserve(self, gpu: str) -> int:
        floor = next(ledger.floor for ledger in self.ledgers if ledger.gpu.id == gpu)
        return max(floor, sizes.reserve_of(self.model, self.load))


def _has_ordinal(gpu: GpuTracker, ordinals: Iterable[int]) -> bool:
    partitions = gpu.measure.card.partitions or ()
    return any(partition.ordinal in ordinals for partition in partitions)
