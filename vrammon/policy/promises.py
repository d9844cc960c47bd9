"""Commands that `exec` has started, and the bytes that they were promised but have not yet taken."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from vrammon.policy.ownership import held_bytes
from vrammon.values.hardware import Measure, Process
from vrammon.values.launches import Device
from vrammon.values.saved import Command

PROMISE_S = 120.0
ENGINE_START_S = 900.0  # compiling a large model takes minutes


@dataclass
class Lease:
    command: Command | None  # None when its process cannot be seen from here
    since: float
    devices: tuple[Device, ...] = ()
    promised: dict[str, int] = field(default_factory=dict)
    taken: dict[str, int] = field(default_factory=dict)
    measured: set[str] = field(default_factory=set)  # GPUs on which its own processes were found
    starting_engine: bool = False


class Promises:
    def __init__(self) -> None:
        self._leases: list[Lease] = []
        self._used: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._leases)

    def commands(self) -> tuple[Command, ...]:
        return tuple(lease.command for lease in self._leases if lease.command)

    def are_all_among(self, pids: Collection[int]) -> bool:
        return all(lease.command and lease.command.pid in pids for lease in self._leases)

    def add(self, lease: Lease) -> None:
        self._leases.append(lease)

    def keep(self, running: Collection[Command], now: float) -> None:
        self._leases = [
            lease
            for lease in self._leases
            if (lease.command in running if lease.command else now - lease.since < PROMISE_S)
        ]

    def see_gpus(self, gpus: Sequence[Measure]) -> None:
        """Where a command's own memory cannot be seen, growth is taken for the oldest promise being used."""
        before, self._used = self._used, {gpu.card.id: gpu.used for gpu in gpus if gpu.used is not None}
        if not self._leases:
            return
        for gpu, used in self._used.items():
            growth = max(0, used - before.get(gpu, used))
            for lease in sorted(self._leases, key=lambda lease: gpu not in lease.measured):
                share = min(growth, max(0, lease.promised.get(gpu, 0) - lease.taken.get(gpu, 0)))
                lease.taken[gpu], growth = lease.taken.get(gpu, 0) + share, growth - share

    def see_processes(self, processes: Sequence[Process], gpus: Mapping[str, Measure]) -> None:
        for lease in self._leases:
            pid = lease.command.pid if lease.command else None
            own = [process for process in processes if pid == process.pid or pid in process.ancestors]
            for gpu in lease.promised.keys() & gpus.keys():
                if size := sum(held_bytes(process, gpus[gpu].card) or 0 for process in own if gpu in process.held):
                    lease.taken[gpu] = size
                    lease.measured.add(gpu)

    def outstanding(self, gpu: str, now: float) -> int:
        return sum(
            max(0, lease.promised.get(gpu, 0) - lease.taken.get(gpu, 0))
            for lease in self._leases
            if now - lease.since < PROMISE_S
        )

    def unsized(self, gpu: str, now: float) -> int:
        """Launches that named no size, and may be about to take any."""
        return sum(lease.promised.get(gpu) == 0 for lease in self._leases if now - lease.since < PROMISE_S)

    def users(self, device: Device) -> int:
        place = device.gpu, device.mask_index
        return sum((used.gpu, used.mask_index) == place for lease in self._leases for used in lease.devices)

    def engine_started(self, command: Command | None) -> None:
        for lease in self._leases:
            if lease.command == command:
                lease.starting_engine = False

    def engine_is_starting(self, gpu: str, now: float) -> bool:
        return any(
            lease.starting_engine and gpu in lease.promised and now - lease.since < ENGINE_START_S
            for lease in self._leases
        )
