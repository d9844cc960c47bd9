"""Joins processes to servers and models: where each model is, and who holds what."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from vrammon.values.hardware import Card, Measure, Process
from vrammon.values.models import Key, Listed, Traits
from vrammon.values.reports import Holder, timestamp
from vrammon.values.text import GIB

# A runtime opens a small context on GPUs that its model is not on.
MINOR_SHARE = 0.05
MINOR_BYTES = GIB
CONTAINER_ID_LENGTH = 12  # The part of a container's id by which its processes are labelled.

Index = Mapping[tuple[str, object], list[Process]]  # Processes by each thing that can identify them, such as a port.
Owners = dict[int, tuple[str, str | None]]  # By pid, the name of the server and that of the model.


class Place(Struct, frozen=True):
    """Where a listed model is."""

    server: Traits
    name: str
    gpus: dict[str, int | None]  # Its bytes on each. Empty if it is on none, or if that is not known.
    on_cpu: bool = False
    size: int | None = None  # As its server reports it.
    pids: tuple[int, ...] = ()

    @property
    def key(self) -> Key:
        return self.server.key(self.name)

    def bytes_on(self, gpu: str) -> int | None:
        return self.size if self.on_cpu else self.gpus.get(gpu)


@dataclass
class Ownership:
    places: dict[Key, Place] = field(default_factory=dict)
    on_gpu: dict[str, list[Place]] = field(default_factory=dict)
    on_cpu: list[Place] = field(default_factory=list)
    shared: dict[str, list[Process]] = field(default_factory=dict)  # By server, those of no single model.
    served: dict[str, list[Process]] = field(default_factory=dict)  # By server, all of its processes.
    holders: dict[str, list[Holder]] = field(default_factory=dict)  # By GPU, the processes that were measured.

    def in_memory_of(self, gpu: Measure) -> list[Place]:
        return self.on_gpu.get(gpu.card.id, []) + (self.on_cpu if gpu.limit == "host" else [])

    def holders_of(self, gpu: Measure) -> tuple[tuple[Holder, ...], int | None]:
        """Returns the holders, the largest first, and the bytes that nobody owns."""
        holders = list(self.holders.get(gpu.card.id, []))
        unowned = None if gpu.used is None else gpu.used - sum(holder.bytes or 0 for holder in holders)
        for place in self.on_gpu.get(gpu.card.id, []):
            size = place.gpus[gpu.card.id]
            # A model that is larger than what is unaccounted for is already there, as a process that was not joined.
            if not place.pids and (unowned is None or (size or 0) <= 2 * unowned):
                holders.append(Holder(name=place.name, server=place.server.name, bytes=size))
                unowned = None if unowned is None else unowned - (size or 0)
        holders.sort(key=lambda holder: -(holder.bytes or 0))
        return tuple(holders), None if unowned is None else max(0, unowned)

    def bytes_of(self, places: Sequence[Place], gpu: Measure, unowned: int | None) -> int:
        """Returns the most that these could free. One of unknown size may hold whatever nobody else owns."""
        unsized = {place.server.address for place in places if place.bytes_on(gpu.card.id) is None}
        size = sum(place.bytes_on(gpu.card.id) or 0 for place in places)
        if unsized:
            size += unowned or 0
        for server in unsized:
            processes = (process for process in self.shared.get(server, []) if gpu.card.id in process.held)
            size += sum(held_bytes(process, gpu.card) or 0 for process in processes)
        return min(size, max(0, gpu.pool - (gpu.available or 0)))


def held_bytes(process: Process, card: Card) -> int | None:
    """Returns what the process holds of the memory that can run short, which on a discrete card is VRAM."""
    held = process.held[card.id]
    if held.vram is None:
        return None
    return held.vram + held.gtt if card.unified else held.vram


def obvious_gpu(cards: Collection[Card]) -> list[str]:
    """Returns the only GPU, or else the only discrete one. A card that cannot be measured counts as one too."""
    given = [card for card in cards if not card.withheld]
    if any(card.has_unmeasured_rival for card in given):
        return []
    candidates = [card.id for card in given if len(given) == 1 or not card.unified]
    return candidates if len(candidates) == 1 else []


def join(
    servers: Sequence[tuple[Traits, Sequence[Listed]]], processes: Sequence[Process], cards: Mapping[str, Card]
) -> Ownership:
    index = _index_of(processes)
    ownership = Ownership()
    owners: Owners = {}
    kinds = [server.kind for server, _ in servers]
    for server, models in servers:
        own: dict[str, list[Process]] = {}
        shared: list[Process] = []
        # The ports and pids of a remote server are not this machine's.
        if all(model.device != "remote" for model in models):
            found = _processes_of_server(server, index, kinds.count(server.kind) == 1)
            own, shared = _divide(models, found, index, owners)
        ownership.shared[server.address] = shared
        ownership.served[server.address] = shared + [process for group in own.values() for process in group]
        owners |= {process.pid: (server.name, None) for process in shared}
        for model in models:
            owners |= {process.pid: (server.name, model.name) for process in own.get(model.name, [])}
            _enter(ownership, _place(server, model, own.get(model.name, []), shared, cards))
    _list_holders(ownership, processes, owners, cards)
    return ownership


def _index_of(processes: Sequence[Process]) -> Index:
    index: dict[tuple[str, object], list[Process]] = defaultdict(list)
    for process in processes:
        marks: list[tuple[str, object]] = [("weights", process.weights), ("kind", process.kind)]
        marks += [("unit", process.unit), ("unit", process.container)]
        marks += [("pid", pid) for pid in (process.pid, *process.ancestors)]
        marks += [("port", port) for port in process.ports]
        for mark in marks:
            if mark[1] is not None:
                index[mark].append(process)
    return index


def _enter(ownership: Ownership, place: Place) -> None:
    ownership.places[place.key] = place
    if place.on_cpu:
        ownership.on_cpu.append(place)
    for gpu in place.gpus:
        ownership.on_gpu.setdefault(gpu, []).append(place)


def _processes_of_server(server: Traits, index: Index, is_only_of_its_kind: bool) -> list[Process]:
    if server.unit:
        names = dict.fromkeys((server.unit, f"{server.unit}.service", server.unit[:CONTAINER_ID_LENGTH]))
        return [process for name in names for process in index.get(("unit", name), [])]
    if by_port := index.get(("port", server.port)):
        return by_port
    if not is_only_of_its_kind:
        return []
    return [process for process in index.get(("kind", server.kind), []) if _may_belong_to(process, server)]


def _may_belong_to(process: Process, server: Traits) -> bool:
    """One that serves another port is another server, unless a container maps it or it is a lone Ollama runner."""
    is_lone_runner = server.hides_loading and process.kind_ports == process.ports
    return not process.kind_ports or bool(process.container) or is_lone_runner


def _divide(
    models: Sequence[Listed], of_server: list[Process], index: Index, taken: Owners
) -> tuple[dict[str, list[Process]], list[Process]]:
    """Returns each model's own processes, and those of the server that belong to no single model."""
    pool = {process.pid: process for process in of_server}
    claims: dict[int, list[str]] = defaultdict(list)
    for model in models:
        for process in _processes_of_model(model, pool, index):
            pool[process.pid] = process
            claims[process.pid].append(model.name)
    own: dict[str, list[Process]] = {}
    shared: list[Process] = []
    for pid, process in pool.items():
        if pid in taken:
            continue
        if len(claims[pid]) == 1:
            own.setdefault(claims[pid][0], []).append(process)
        else:
            shared.append(process)
    unmatched = [model for model in models if model.name not in own and model.device == "gpu"]
    if len(unmatched) == 1 and _owns_the_rest(unmatched[0], shared):
        return own | {unmatched[0].name: shared}, []
    return own, shared


def _processes_of_model(model: Listed, pool: Mapping[int, Process], index: Index) -> list[Process]:
    by_weights = [process for process in index.get(("weights", model.weights), []) if process.pid in pool]
    return index.get(("port", model.port)) or index.get(("pid", model.pid)) or by_weights


def _owns_the_rest(model: Listed, shared: Sequence[Process]) -> bool:
    """The one model that names no process of its own has the server's other processes, unless they run several."""
    runners = {process.weights for process in shared if process.weights}
    return bool(shared) and not model.port and not model.weights and len(runners) <= 1


def _bytes_by_gpu(processes: Sequence[Process], cards: Mapping[str, Card]) -> dict[str, int | None]:
    """Returns what the processes hold together on each GPU where that is more than a context."""
    sizes: dict[str, int | None] = {}
    for process in processes:
        for gpu in process.held.keys() & cards.keys():
            before = sizes.get(gpu, 0)
            size = held_bytes(process, cards[gpu])
            sizes[gpu] = None if before is None or size is None else before + size
    largest = max((size or 0 for size in sizes.values()), default=0)
    minor = min(MINOR_BYTES, MINOR_SHARE * largest)
    return {gpu: size for gpu, size in sorted(sizes.items()) if size is None or size >= minor}


def _place(
    server: Traits, model: Listed, own: list[Process], shared: list[Process], cards: Mapping[str, Card]
) -> Place:
    pids = tuple(process.pid for process in own)
    if model.device != "gpu":
        return Place(server, model.name, {}, model.device == "cpu", model.size, pids)
    measured = _bytes_by_gpu(own, cards)
    seen_on = list(measured) or [gpu for gpu in model.landed_on if gpu in cards]
    gpus = _gpus_of(server.gpus or model.gpus, seen_on, shared, cards)
    reported = model.size if len(gpus) == 1 else None
    return Place(server, model.name, {gpu: measured.get(gpu) or reported for gpu in gpus}, False, model.size, pids)


def _gpus_of(told: Sequence[str], seen_on: list[str], shared: list[Process], cards: Mapping[str, Card]) -> list[str]:
    """Returns a model's GPUs by the best evidence: what was said, what was seen, or where its server is."""
    if told:
        return [gpu for gpu in told if gpu in seen_on] or [gpu for gpu in told if gpu in cards]
    if seen_on:
        return seen_on
    if of_server := list(_bytes_by_gpu(shared, cards)):
        return of_server if len(of_server) == 1 else []
    return obvious_gpu(cards.values())


def _list_holders(
    ownership: Ownership, processes: Sequence[Process], owners: Owners, cards: Mapping[str, Card]
) -> None:
    # Where a server's processes cannot be told apart, its models stand in for them, at the sizes that it reports.
    stood_in = set()
    for place in ownership.places.values():
        if not place.pids:
            stood_in |= {(place.server.name, gpu) for gpu, size in place.gpus.items() if size}
    for process in processes:
        server, model = owners.get(process.pid, (None, None))
        for gpu in process.held.keys() & cards.keys():
            size = held_bytes(process, cards[gpu])
            if size != 0 and (model or (server, gpu) not in stood_in):
                ownership.holders.setdefault(gpu, []).append(_holder(process, server, model, size))


def _holder(process: Process, server: str | None, model: str | None, size: int | None) -> Holder:
    return Holder(
        name=model or process.name,
        server=server,
        pid=process.pid,
        bytes=size,
        unit=process.unit,
        container=process.container,
        pod=process.pod,
        user=process.user,
        started=None if process.started is None else timestamp(process.started),
    )
