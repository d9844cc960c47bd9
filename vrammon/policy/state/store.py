"""All that the policy knows. Nothing outside the package touches it."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import structs

from vrammon.policy.actions import Action, Log
from vrammon.policy.gpus.baselines import Holdings
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.demand import NEVER, Demand, KeptPlace
from vrammon.policy.state.model import NO_RULE, ModelRecord, RunningRequest, ServerRecord
from vrammon.policy.state.ownership import Ownership, Place, join, obvious_gpu
from vrammon.settings import Settings
from vrammon.settings.entries import ModelRule
from vrammon.values.hardware import Card, Process
from vrammon.values.models import Key, Listed
from vrammon.values.names import Patterns
from vrammon.values.reports import Event
from vrammon.values.saved import Reservation, Saved, Size, Stopped


class State:
    def __init__(self, now: float) -> None:
        self.now = now
        self.started_at = now
        self.to_unix_time = 0.0
        self.settings = Settings()
        self.actions: list[Action] = []  # Those of the step that is running.

        # The machine.
        self.cards: dict[str, Card] = {}  # Ignored and lost ones too.
        self.gpus: dict[str, GpuTracker] = {}
        self.servers: dict[str, ServerRecord] = {}  # By address.
        self.processes: tuple[Process, ...] | None = None
        self.ownership = Ownership()
        self.read_at = NEVER
        self.wake_at = NEVER
        self.scanned_at = NEVER  # When the last scan began.
        self.scan_seen_at = NEVER  # When it ended.
        self.scan_asked_at = NEVER

        # What is waiting, and what is under way.
        self.demands: dict[int, Demand] = {}  # By ticket.
        self.kept_places: dict[tuple[str, str, str | None], KeptPlace] = {}  # By server, model and client.
        self.running: dict[int, RunningRequest] = {}  # By ticket.
        self.loading: dict[Key, ModelRecord] = {}  # The models that have a `LoadAttempt`.
        self.leaving: dict[Key, ModelRecord] = {}  # The models that have an `Eviction`.
        self.reservations: dict[str, Reservation] = {}  # Those of launches, oldest first.
        self.serial = 0  # Numbers the daemon's own demands, and the reservations.
        self.busy_at = now  # When anything was last waiting or under way.
        self.room_made_at = NEVER  # When `make-room` last cleared a GPU, for a program that vrammon cannot follow.

        # What the user has said.
        self.paused_until: float | None = None
        self.pins: dict[str, float | None] = {}
        self.kept_cold: frozenset[Key] = frozenset()  # Warm models that were unloaded by hand.
        self.rules = Patterns()
        self.pin_patterns = Patterns()

        # What outlasts a restart.
        self.sizes: dict[tuple[str, str, str], Size] = {}  # By server, model and variant, the latest last.
        self.skipped_gpus: dict[str, frozenset[str]] = {}  # By server, those that it probably cannot see.
        self.unresumed: Saved | None = None  # Its baselines wait until every server has been heard.
        self.unclaimed: list[Stopped] = []  # Stopped models of servers that are not configured now.
        self.unconfirmed: tuple[Event, ...] = ()  # The receipts that were open when the last daemon was killed.
        self.saved: Saved | None = None
        self.saved_evictions: set[Key] = set()
        self.told_of_no_gpu = False

    @property
    def is_paused(self) -> bool:
        return self.paused_until is not None and self.now < self.paused_until

    def do(self, action: Action) -> None:
        self.actions.append(action)

    def log(self, severity: Literal["info", "warning"], text: str, **fields: object) -> None:
        self.do(Log(severity, text, fields))

    def models(self) -> Iterator[ModelRecord]:
        for server in self.servers.values():
            yield from server.models.values()

    def answering(self) -> list[str]:
        """Returns the addresses of the servers that are up."""
        return [address for address, server in self.servers.items() if server.up]

    def model(self, key: Key) -> ModelRecord | None:
        server = self.servers.get(key[0])
        return server.models.get(key) if server else None

    def record_for(self, server: ServerRecord, name: str) -> ModelRecord:
        """Returns the model's record, and makes one if there is none."""
        key = server.traits.key(name)
        if key not in server.models:
            place = Place(server.traits, name, {})
            server.models[key] = ModelRecord(server, key, name, place, rule=self.rule_for([name]))
        return server.models[key]

    def models_in(self, gpu: GpuTracker) -> list[ModelRecord]:
        """Returns the models in this GPU's memory whose servers answer."""
        return [self.servers[place.key[0]].models[place.key] for place in self.ownership.in_memory_of(gpu.measure)]

    def gpus_of(self, model: ModelRecord) -> list[GpuTracker]:
        """Returns the GPUs in whose memory the model is, or last was."""
        if model.place.on_cpu:
            return [gpu for gpu in self.gpus.values() if gpu.measure.limit == "host"]
        return self.gpus_named(model.place.gpus)

    def gpus_named(self, names: Iterable[str]) -> list[GpuTracker]:
        return [self.gpus[name] for name in names if name in self.gpus]

    def unplaced(self) -> list[ModelRecord]:
        """Returns the listed models that are on no GPU that is watched."""
        placed = {place.key for gpu in self.gpus.values() for place in self.ownership.in_memory_of(gpu.measure)}
        return [self.servers[key[0]].models[key] for key in self.ownership.places if key not in placed]

    def most_held(self, models: Iterable[ModelRecord], gpu: GpuTracker) -> int:
        """Returns the most that these models can hold. One of unknown size may hold whatever nobody else owns."""
        places = [model.place for model in models]
        unowned = None
        if any(place.bytes_on(gpu.id) is None for place in places):
            _, unowned = self.ownership.holders_of(gpu.measure)
        return self.ownership.bytes_of(places, gpu.measure, unowned)

    def home_of(self, server: ServerRecord) -> list[GpuTracker]:
        """Returns the GPUs on which a model of this server may load, as far as that can be told."""
        if names := server.traits.gpus or obvious_gpu(self.cards.values()):
            return self.gpus_named(names)
        if server.traits.gpu_choice != "fixed":
            discrete = [card.id for card in self.cards.values() if not card.unified and not card.withheld]
            skipped = self.skipped_gpus.get(server.traits.address, frozenset())
            return self.gpus_named([name for name in discrete if name not in skipped] or discrete)
        processes = self.ownership.served.get(server.traits.address, [])
        return self.gpus_named(sorted({gpu for process in processes for gpu in process.held}))

    def rule_for(self, names: Iterable[str]) -> ModelRule:
        index = self.rules.first(names)
        return NO_RULE if index is None else self.settings.models[index]

    def by_pid(self, gpu: GpuTracker) -> dict[int, int]:
        """Returns what each process holds in both pools, since on a discrete card its own spill is its own growth."""
        sizes = {}
        for process in self.processes or ():
            if held := process.held.get(gpu.id):
                sizes[process.pid] = (held.vram or 0) + held.gtt
        return sizes

    def join(self) -> None:
        """Works out anew who holds what, after any change of the cards, the lists or the processes."""
        lists = [(server.traits, _listed_models(server)) for server in self.servers.values()]
        self.ownership = join(lists, self.processes or (), self.cards)
        for key, place in self.ownership.places.items():
            self.servers[key[0]].models[key].place = place
        by_gpu: dict[str, Holdings] = {}
        for process in self.processes or ():
            for name, held in process.held.items():
                by_gpu.setdefault(name, {})[f"pid {process.pid}"] = (held.vram or 0) + held.gtt
        for gpu in self.gpus.values():
            self._set_holdings(gpu, by_gpu.get(gpu.id, {}))

    def _set_holdings(self, gpu: GpuTracker, by_process: Holdings) -> None:
        gpu.held = by_process
        loaded = []
        for model in self.models_in(gpu):
            measured = sum(gpu.held.get(f"pid {pid}", 0) for pid in model.place.pids)
            if size := measured or model.place.bytes_on(gpu.id):
                gpu.held[model.mark] = size
                if model.phase != "loading":
                    loaded.append(model.mark)
        gpu.baselines.see_holdings(gpu.measure, gpu.held, loaded, self.scanned_at)


def _listed_models(server: ServerRecord) -> list[Listed]:
    """Returns the server's models, each with what its load has shown beyond the list."""
    if not server.up:
        return []
    models = []
    for model in server.models.values():
        listed = model.listed
        if listed is None:
            continue
        # Ollama lists what it has budgeted, which can be far more than it holds.
        counted = sum(model.copy.counted.values())
        if listed.size and 0 < counted < listed.size and not server.traits.queues_jobs:
            listed = structs.replace(listed, size=counted)
        models.append(structs.replace(listed, landed_on=model.copy.gpus))
    return models
