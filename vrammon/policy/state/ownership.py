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
MINOR_SHARE, MINOR_BYTES = 0.05, GIB


class Place(Struct, frozen=True):
    """Where a listed model is."""

    server: Traits
    name: str
    gpus: dict[str, int | None]  # its bytes on each; empty when it is on none, or that is open
    on_cpu: bool = False
    size: int | None = None  # as its server reports it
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
    shared: dict[str, list[Process]] = field(default_factory=dict)  # by a server's address: not one model's
    served: dict[str, list[Process]] = field(default_factory=dict)  # all of a server's
    holders: dict[str, list[Holder]] = field(default_factory=dict)  # measured, by GPU

    def in_memory_of(self, gpu: Measure) -> list[Place]:
        return self.on_gpu.get(gpu.card.id, []) + (self.on_cpu if gpu.limit == "host" else [])

    def holders_of(self, gpu: Measure) -> tuple[tuple[Holder, ...], int | None]:
        """Largest first, and the bytes that nobody owns."""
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
        """The most that these could free. One of unknown size may hold whatever nobody else owns."""
        unsized = {place.server.address for place in places if place.bytes_on(gpu.card.id) is None}
        size = sum(place.bytes_on(gpu.card.id) or 0 for place in places)
        if unsized:
            undivided = (process for server in unsized for process in self.shared.get(server, []))
            size += (unowned or 0) + sum(
                held_bytes(each, gpu.card) or 0 for each in undivided if gpu.card.id in each.held
            )
        return min(size, max(0, gpu.pool - (gpu.available or 0)))


def held_bytes(process: Process, card: Card) -> int | None:
    """On a discrete card only VRAM is the memory that runs short."""
    held = process.held[card.id]
    return None if held.vram is None else held.vram + (held.gtt if card.unified else 0)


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
    index: dict[tuple[str, object], list[Process]] = defaultdict(list)
    for process in processes:
        marks: list[tuple[str, object]] = [("weights", process.weights), ("kind", process.kind)]
        marks += [("unit", process.unit), ("unit", process.container)]
        marks += [("pid", pid) for pid in (process.pid, *process.ancestors)]
        for mark in (*marks, *(("port", port) for port in process.ports)):
            if mark[1] is not None:
                index[mark].append(process)

    ownership, owners = Ownership(), dict[int, tuple[str, str | None]]()
    kinds = [server.kind for server, _ in servers]
    for server, models in servers:
        is_remote = any(model.device == "remote" for model in models)  # its ports and pids are not this machine's
        found = [] if is_remote else _processes_of_server(server, index, kinds.count(server.kind) == 1)
        own, shared = _divide(() if is_remote else models, found, index, owners)
        ownership.shared[server.address] = shared
        ownership.served[server.address] = shared + [process for group in own.values() for process in group]
        owners |= {process.pid: (server.name, None) for process in shared}
        for model in models:
            owners |= {process.pid: (server.name, model.name) for process in own.get(model.name, [])}
            place = _place(server, model, own.get(model.name, []), shared, cards)
            ownership.places[place.key] = place
            ownership.on_cpu += [place] * place.on_cpu
            for gpu in place.gpus:
                ownership.on_gpu.setdefault(gpu, []).append(place)
    _list_holders(ownership, processes, owners, cards)
    return ownership


def _processes_of_server(
    server: Traits, index: Mapping[tuple[str, object], list[Process]], only_of_its_kind: bool
) -> list[Process]:
    if server.unit:
        names = dict.fromkeys((server.unit, f"{server.unit}.service", server.unit[:12]))
        return [process for name in names for process in index.get(("unit", name), [])]
    if by_port := index.get(("port", server.port)):
        return by_port
    if not only_of_its_kind:
        return []
    # One that serves another port is another server, unless a container maps it or it is a lone Ollama runner.
    return [
        process
        for process in index.get(("kind", server.kind), [])
        if not process.kind_ports or process.container or (server.hides_loading and process.kind_ports == process.ports)
    ]


def _divide(
    models: Sequence[Listed],
    of_server: list[Process],
    index: Mapping[tuple[str, object], list[Process]],
    taken: Mapping[int, object],
) -> tuple[dict[str, list[Process]], list[Process]]:
    """Each model's own processes, and those of the server that belong to no single model."""
    pool = {process.pid: process for process in of_server}
    claims: dict[int, list[str]] = defaultdict(list)
    for model in models:
        by_weights = [process for process in index.get(("weights", model.weights), []) if process.pid in pool]
        for process in index.get(("port", model.port)) or index.get(("pid", model.pid)) or by_weights:
            pool[process.pid] = process
            claims[process.pid].append(model.name)
    own: dict[str, list[Process]] = {}
    shared: list[Process] = []
    for pid, process in pool.items():
        if pid not in taken:
            (own.setdefault(claims[pid][0], []) if len(claims[pid]) == 1 else shared).append(process)
    # With one model left that names no process of its own, the server's other processes are that model's.
    unmatched = [model for model in models if model.name not in own and model.device == "gpu"]
    if len(unmatched) == 1 and shared and not (unmatched[0].port or unmatched[0].weights):
        runners = {process.weights for process in shared if process.weights}
        if len(runners) <= 1:
            return own | {unmatched[0].name: shared}, []
    return own, shared


def _bytes_by_gpu(processes: Sequence[Process], cards: Mapping[str, Card]) -> dict[str, int | None]:
    sizes: dict[str, int | None] = {}
    for process in processes:
        for gpu in process.held.keys() & cards.keys():
            before, size = sizes.get(gpu, 0), held_bytes(process, cards[gpu])
            sizes[gpu] = None if before is None or size is None else before + size
    minor = min(MINOR_BYTES, MINOR_SHARE * max((size or 0 for size in sizes.values()), default=0))
    return {gpu: size for gpu, size in sorted(sizes.items()) if size is None or size >= minor}


def _place(
    server: Traits, model: Listed, own: list[Process], shared: list[Process], cards: Mapping[str, Card]
) -> Place:
    pids = tuple(process.pid for process in own)
    if model.device != "gpu":
        return Place(server, model.name, {}, model.device == "cpu", model.size, pids)
    measured, servers_gpus = _bytes_by_gpu(own, cards), _bytes_by_gpu(shared, cards)
    if told := server.gpus or model.gpus:
        seen_on = measured or model.landed_on
        gpus = [gpu for gpu in told if gpu in seen_on] or [gpu for gpu in told if gpu in cards]
    elif measured:
        gpus = list(measured)
    elif landed := [gpu for gpu in model.landed_on if gpu in cards]:
        gpus = landed
    elif servers_gpus:
        gpus = list(servers_gpus) if len(servers_gpus) == 1 else []
    else:
        gpus = obvious_gpu(cards.values())
    reported = model.size if len(gpus) == 1 else None
    return Place(server, model.name, {gpu: measured.get(gpu) or reported for gpu in gpus}, False, model.size, pids)


def _list_holders(
    ownership: Ownership,
    processes: Sequence[Process],
    owners: Mapping[int, tuple[str, str | None]],
    cards: Mapping[str, Card],
) -> None:
    # Where a server's processes cannot be told apart, its models stand in for them, at the sizes that it reports.
    stood_in = {
        (place.server.name, gpu)
        for place in ownership.places.values()
        for gpu, size in place.gpus.items()
        if size and not place.pids
    }
    for process in processes:
        server, model = owners.get(process.pid, (None, None))
        for gpu in process.held.keys() & cards.keys():
            size = held_bytes(process, cards[gpu])
            if size != 0 and (model or (server, gpu) not in stood_in):
                ownership.holders.setdefault(gpu, []).append(
                    Holder(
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
                )
