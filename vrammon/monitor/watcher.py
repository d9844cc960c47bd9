"""The engine of a daemon: it also acts unasked, remembers across restarts, and keeps count."""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from vrammon.history.store import Store
from vrammon.machine.files import Files, boot_id
from vrammon.machine.reader import Reader
from vrammon.monitor import loader
from vrammon.monitor.engine import Engine
from vrammon.plumbing.threads import off_loop
from vrammon.policy import actions, events
from vrammon.settings import Settings
from vrammon.values.models import Traits
from vrammon.values.reports import Event, Gpu, ServerState, Status, event_without_gpu, is_receipt
from vrammon.values.version import VERSION

FIRST_LOOK_S = 1.0  # how long a start waits for a driver's answer before it goes on without it
STALLED = "vrammon's loop has stalled"
WAIT_BUCKETS_S = (0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 240.0, float("inf"))
LOAD_BUCKETS_S = (0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, float("inf"))


@dataclass
class GateTally:
    """One gate, as its server's status and the metrics show it."""

    url: str | None = None  # while it listens
    cause: str | None = None
    waiting: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    waits: Counter[float] = field(default_factory=Counter)  # by the upper bound of their bucket
    waited_s: float = 0.0


@dataclass
class LoadTally:
    """One server's loads, as the metrics show them."""

    outcomes: Counter[tuple[str | None, bool | None]] = field(default_factory=Counter)  # By outcome, and whether gated.
    times: Counter[float] = field(default_factory=Counter)  # By the upper bound of their bucket.
    total_s: float = 0.0

    def count(self, load: Event) -> None:
        self.outcomes[load.outcome, load.gated] += 1
        if load.load_s is not None:
            self.times[next(bound for bound in LOAD_BUCKETS_S if load.load_s <= bound)] += 1
            self.total_s += load.load_s


class Watcher(Engine):
    def __init__(
        self, files: Files, settings: Settings, state_dir: Path | None, *, records_start: bool = False
    ) -> None:
        super().__init__(Reader(files, settings, self._hear_news), settings, Store(state_dir, boot_id(files)))
        self.reload_refused: str | None = None
        self.gates: dict[str, GateTally] = {}  # by their servers' names
        self.evictions: Counter[tuple[str, str | None, str | None]] = Counter()  # by GPU, server and outcome
        self.load_failures: Counter[str | None] = Counter()
        self.loads: defaultdict[str | None, LoadTally] = defaultdict(LoadTally)  # By their servers' names.
        self.evicted_bytes: Counter[tuple[str, str | None]] = Counter()
        self.duties.append(self._patrol)
        self._records_start = records_start
        self._asyncio_loop: asyncio.AbstractEventLoop | None = None

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        await off_loop(self.reader.close)()

    def status(self) -> Status:
        status = self.view().status
        gpus = tuple(map(_without_figures, status.gpus)) if self.is_stalled else status.gpus
        servers = tuple(map(self._with_gate, status.servers))
        return structs.replace(status, gpus=gpus, servers=servers, daemon=True, reload_refused=self.reload_refused)

    async def _start(self) -> None:
        self._asyncio_loop = asyncio.get_running_loop()
        self.resume(*await self.store.open())
        await super()._start()
        self.scans.keep_scanning()
        if await off_loop(self.reader.wait_for_answers)(FIRST_LOOK_S):
            await self.next_reading()

    def _prepare(self) -> None:
        super()._prepare()
        if self._records_start:  # The event explains the gap before it in the history, so it precedes all findings.
            dry_run = " as a dry run" if self.settings.eviction.dry_run else ""
            self._emit(event_without_gpu("daemon_started", f"vrammon {VERSION} started{dry_run}"))

    def _patrol(self) -> None:
        self._step(events.Patrol(at=time.monotonic()))

    def _warm(self, action: actions.Warm) -> None:
        self._tasks.start(loader.warm(self, action))

    def _hear_news(self) -> None:
        if self._asyncio_loop:
            self._asyncio_loop.call_soon_threadsafe(self._sleep.wake)

    def _emit(self, event: Event) -> None:
        if is_receipt(event):
            self.evictions[event.gpu, event.server, event.outcome] += 1
            self.evicted_bytes[event.gpu, event.server] += (event.freed_bytes or 0) if event.outcome == "freed" else 0
        elif event.event == "load_failed":
            self.load_failures[event.server] += 1
        elif event.event == "loaded":
            self.loads[event.server].count(event)
        super()._emit(event)

    def _as_known_here(self, traits: Traits) -> Traits:
        return structs.replace(traits, gated=traits.name in self.gates and self.gates[traits.name].url is not None)

    def _with_gate(self, server: ServerState) -> ServerState:
        gate = self.gates.get(server.name)
        return structs.replace(server, gate=gate.url, gate_cause=gate.cause) if gate else server


def _without_figures(gpu: Gpu) -> Gpu:
    figures = ("vram", "gtt", "combined", "pressure", "available", "limit", "contended", "unowned", "evictable")
    return structs.replace(
        gpu, state="unreadable", level="unknown", cause=STALLED, holders=(), models=(), **dict.fromkeys(figures)
    )
