"""All that the policy knows. Nothing outside the package touches it."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import structs

from vrammon.policy.actions import Action, Log
from vrammon.policy.gpus.baselines import Holdings
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.ownership import Ownership, Place, join, obvious_gpu
from vrammon.policy.state.records import NEVER, NO_RULE, Demand, ModelRecord, ServerRecord
from vrammon.settings import Settings
from vrammon.settings.entries import ModelRule
from vrammon.values.hardware import Card, Process
from vrammon.values.models import Key
from vrammon.values.names import Patterns
from vrammon.values.saved import Reservation, Saved, Size, Stopped


class State:
    def __init__(self, now: float) -> None:
        self.now = self.started_at = now
        self.read_at = self.wake_at = self.scanned_at = self.scan_seen_at = self.scan_asked_at = NEVER
        self.to_unix_time = 0.0
        self.settings = Settings()
        self.actions: list[Action] = []

        self.cards: dict[str, Card] = {}  # ignored and lost ones too
        self.gpus: dict[str, GpuTracker] = {}
        self.servers: dict[str, ServerRecord] = {}  # by address
        self.processes: tuple[Process, ...] | None = None
        self.processes_as_read: tuple[Process, ...] = ()  # the last scan before the last reading
        self.ownership = Ownership()

        self.demands: dict[int, Demand] = {}  # oldest first
        self.in_flight: dict[int, Demand] = {}
        self.own_tickets = 0
        self.leaving: dict[Key, ModelRecord] = {}
        self.reservations: dict[str, Reservation] = {}  # oldest first
        self.loads: dict[str, ModelRecord] = {}  # by their reservations
        self.sizes: dict[tuple[str, str, str], Size] = {}
        self.paused_until: float | None = None
        self.pins: dict[str, float | None] = {}
        self.rules, self.pin_patterns = Patterns(), Patterns()
        self.unresumed: Saved | None = None  # its baselines wait until every server has been heard
        self.unclaimed: list[Stopped] = []  # of servers that are not configured now
        self.saved: Saved | None = None
        self.told_of_no_gpu = False

    @property
    def is_paused(self) -> bool:
        return self.paused_until is not None and self.now < self.paused_until

    def do(self, action: Action) -> None:
        self.actions.append(action)

    def log(self, severity: Literal["info", "warning"], text: str, **fields: object) -> None:
        self.do(Log(severity, text, fields))

    def models(self) -> Iterator[ModelRecord]:
        return (model for server in self.servers.values() for model in server.models.values())

    def answering(self) -> list[str]:
        return [address for address, server in self.servers.items() if server.up]

    def model(self, key: Key) -> ModelRecord | None:
        return self.servers[key[0]].models.get(key) if key[0] in self.servers else None

    def record_for(self, server: ServerRecord, name: str) -> ModelRecord:
        key = server.traits.key(name)
        if key not in server.models:
            server.models[key] = ModelRecord(server, key, name, Place(server.traits, name, {}))
        return server.models[key]

    def models_in(self, gpu: GpuTracker) -> list[ModelRecord]:
        """Those that are listed, by a server that answers."""
        return [self.servers[place.key[0]].models[place.key] for place in self.ownership.in_memory_of(gpu.measure)]

    def unplaced(self) -> list[ModelRecord]:
        placed = {place.key for gpu in self.gpus.values() for place in self.ownership.in_memory_of(gpu.measure)}
        return [self.servers[key[0]].models[key] for key in self.ownership.places if key not in placed]

    def most_held(self, models: Iterable[ModelRecord], gpu: GpuTracker) -> int:
        places = [_as_the_counters_show_it(model, gpu) for model in models]
        has_unsized = any(place.bytes_on(gpu.id) is None for place in places)
        unowned = self.ownership.holders_of(gpu.measure)[1] if has_unsized else None
        return self.ownership.bytes_of(places, gpu.measure, unowned)

    def home_of(self, server: ServerRecord) -> list[GpuTracker]:
        """Where a model of this server would load, as far as that can be told."""
        processes = self.ownership.served.get(server.traits.address, [])
        in_use = sorted({gpu for process in processes for gpu in process.held})
        names = server.traits.gpus or obvious_gpu(self.cards.values()) or in_use
        return [self.gpus[name] for name in names if name in self.gpus]

    def rule_for(self, names: Iterable[str]) -> ModelRule:
        place = self.rules.first(names)
        return NO_RULE if place is None else self.settings.models[place]

    def by_pid(self, gpu: GpuTracker) -> dict[int, int]:
        """Both pools, because on a discrete card a process's own spill is its own growth."""
        held = ((process.pid, process.held.get(gpu.id)) for process in self.processes or ())
        return {pid: (each.vram or 0) + each.gtt for pid, each in held if each}

    def join(self) -> None:
        """After any change of the cards, the lists or the processes."""
        lists = [
            (server.traits, [model.listed for model in server.models.values() if model.listed and server.up])
            for server in self.servers.values()
        ]
        self.ownership = join(lists, self.processes or (), self.cards)
        for key, place in self.ownership.places.items():
            self.servers[key[0]].models[key].place = place
        by_gpu: dict[str, Holdings] = {}
        for process in self.processes or ():
            for name, held in process.held.items():
                by_gpu.setdefault(name, {})[f"pid {process.pid}"] = (held.vram or 0) + held.gtt
        for gpu in self.gpus.values():
            gpu.held = by_gpu.get(gpu.id, {})
            for model in self.models_in(gpu):
                measured = sum(gpu.held.get(f"pid {pid}", 0) for pid in model.place.pids)
                if size := measured or model.place.bytes_on(gpu.id):
                    gpu.held[model.mark] = size
            marks = [model.mark for model in self.models_in(gpu) if model.mark in gpu.held and model.phase != "loading"]
            gpu.baselines.see_holdings(gpu.measure, gpu.held, marks, self.scanned_at)


def _as_the_counters_show_it(model: ModelRecord, gpu: GpuTracker) -> Place:
    """A scan may show that a leaving model has let go before the counters do. Those bytes are still on their way."""
    place, account = model.place, model.account_on(gpu.id)
    if not account or not account.expected:
        return place
    return structs.replace(place, gpus=place.gpus | {gpu.id: max(place.gpus.get(gpu.id) or 0, account.yet_to_come)})
