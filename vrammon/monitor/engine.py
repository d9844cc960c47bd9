"""The one loop, and the one place where events go in and actions come out."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from msgspec import structs

from vrammon.history.store import Store
from vrammon.hooks.dispatcher import Dispatcher
from vrammon.machine.files import uptime
from vrammon.machine.identity import command_of
from vrammon.machine.reader import Reader
from vrammon.monitor.connections import Connections
from vrammon.monitor.remedies import with_remedies
from vrammon.monitor.scans import Scans
from vrammon.monitor.supervisor import PolicyFault, Supervisor
from vrammon.monitor.tickets import Ticket
from vrammon.plumbing.guarded import PATIENCE_S, GuardedReads
from vrammon.plumbing.log import log
from vrammon.plumbing.tasks import Sleep, Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.policy import actions, events
from vrammon.policy.view import View
from vrammon.settings import Settings
from vrammon.values.demands import DemandKind, GateRequest, Order, Refresh
from vrammon.values.launches import Answer
from vrammon.values.messages import gpu_title, level_message
from vrammon.values.models import Traits, Use
from vrammon.values.reports import Event, KnownModel, timestamp
from vrammon.values.saved import Command, Saved, Sizes

HOTPLUG_CHECK_S = 3.0
FIRST_DISCOVERY_S = 10.0  # a slow machine must not pass for one without a GPU
STALL_S = 10.0  # beyond the interval
FAILED_ROUNDS = 2  # one may be bad luck
SAVE_PATIENCE_S = 0.1
HOOK_GRACE_S = 2.0


class Engine:
    """It serves the demands that are made of it. `Watcher` adds what a daemon does unasked."""

    def __init__(self, reader: Reader, settings: Settings, store: Store) -> None:
        self.reader = reader
        self.settings = settings
        self.store = store
        self.hooks = Dispatcher(self._repeat_of)
        self.connections = Connections(self.tell)
        self.scans = Scans(reader, self.tell)
        self.duties: list[Callable[[], None]] = []  # They are done after each reading.
        self.measured = actions.Measured((), ())
        self.read_at: float | None = None  # Unix time.
        self._tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count(1)
        self.supervisor = Supervisor(self._opening_events, self._tickets.values())
        self._tasks = Tasks()
        self._sleep = Sleep()
        self._reads = GuardedReads()
        self._awaiting_reading: list[asyncio.Event] = []
        self._wake_at = 0.0
        self._next_discovery = 0.0
        self._longest_sleep_s = float("inf")
        self._round_done_at = uptime()
        self._failed_rounds = 0
        self._is_running = False

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_running = False
        await asyncio.gather(self._tasks.stop(), self.connections.close(), self.scans.close())
        self.tell(events.Stopping(at=time.monotonic()))
        self.supervisor.release_waiting("vrammon is stopping.")
        await asyncio.gather(self.hooks.stop(HOOK_GRACE_S), self.store.close())

    @property
    def is_stalled(self) -> bool:
        return self._failed_rounds >= FAILED_ROUNDS or self._has_been_away

    def view(self) -> View:
        return with_remedies(self.supervisor.policy.view())

    def sleep_no_longer_than(self, seconds: float) -> None:
        self._longest_sleep_s = seconds
        self._sleep.wake()

    def configure(self, settings: Settings) -> None:
        self.settings, self._next_discovery = settings, 0.0
        self.reader.reconfigure(settings)
        self.hooks.configure(settings.hooks)
        self.connections.configure(settings.servers if self.reader.files.is_live else ())
        self.announce_servers()

    def resume(self, saved: Saved, sizes: Sizes) -> None:
        """Before the start."""
        self.store.state = saved
        self.store.sizes = sizes
        self.tell(events.Resumed(saved, sizes, at=time.monotonic()))
        self.duties.insert(0, self._see_commands_end)

    def announce_servers(self) -> None:
        self.tell(self._configuration())
        self._sleep.wake()

    @contextmanager
    def demand(self, kind: DemandKind, caller: Command | None = None) -> Iterator[Ticket]:
        """It stands until the block is left. Nothing more is evicted for a caller who has given up."""
        with self._ticket(kind, caller) as ticket:
            self.tell(events.DemandMade(ticket.number, kind, caller, at=time.monotonic()))
            yield ticket

    @contextmanager
    def activity(self, server_address: str, model: str | None) -> Iterator[None]:
        """Counts the model as busy until the block is left or, with None, all of that server's models."""
        request = GateRequest(server_address, Use(model or ""))
        with self._ticket(request) as ticket:
            ticket.mark_forwarded(model)
            self.tell(events.RequestRunning(ticket.number, request, model, at=time.monotonic()))
            yield

    def report_failed_load(self, ticket: Ticket, *, may_retry: bool) -> None:
        """Tells the policy that a forwarded request's load failed. It then forwards the request again, or ends it."""
        ticket.wait_again()
        self.tell(events.LoadFailed(ticket.number, may_retry, at=time.monotonic()))

    async def ask(
        self, kind: DemandKind, progress: Callable[[str], None] | None = None, caller: Command | None = None
    ) -> Answer:
        with self.demand(kind, caller) as ticket:
            answer = await ticket.answer(progress)
        await self.store.flush(SAVE_PATIENCE_S if answer.reservation else 0)
        return answer

    async def order(self, order: Order, caller: Command | None = None) -> Answer:
        with self._ticket() as ticket:
            self.tell(events.Ordered(ticket.number, order, caller, at=time.monotonic()))
            answer = await ticket.answer()
        await self.store.flush(SAVE_PATIENCE_S)
        return answer

    async def known_models(self) -> tuple[KnownModel, ...]:
        """Asks the servers what they have, and returns every model of which something is known."""
        await asyncio.gather(self.ask(Refresh()), self.connections.list_catalogues())
        return self.supervisor.policy.inventory()

    async def next_reading(self) -> None:
        self._awaiting_reading.append(reading := asyncio.Event())
        self._sleep.wake()
        await reading.wait()

    def tell(self, event: events.PolicyEvent) -> None:
        try:
            self._step(event)
        except Exception as error:  # A bug must not end the watch.
            self._note_fault(error)

    async def _start(self) -> None:
        self._prepare()
        self._tasks.start(self._loop())
        await self.next_reading()

    def _prepare(self) -> None:
        """Does the part of the start that comes before anything is observed."""
        self._is_running = True
        self.hooks.start()
        self.configure(self.settings)

    async def _loop(self) -> None:
        while True:
            awaiting, self._awaiting_reading = self._awaiting_reading, []
            try:
                await self._read()
                for duty in self.duties:
                    duty()
                if self._failed_rounds:
                    log.info("the loop works again")
                self._round_done_at = uptime()
                self._failed_rounds = 0
            except Exception as error:
                self._failed_rounds += 1
                self._wake_at = time.monotonic() + min(1.0, self.settings.interval_s)
                self._note_fault(error)
            for reading in awaiting:
                reading.set()
            await self._sleep.at_most(min(self._wake_at - time.monotonic(), self._longest_sleep_s))

    async def _read(self) -> None:
        if time.monotonic() >= self._next_discovery:
            self._next_discovery = time.monotonic() + HOTPLUG_CHECK_S
            await self._reads.gather({"cards": self.reader.discover}, PATIENCE_S if self.read_at else FIRST_DISCOVERY_S)
        sample = self.reader.assemble(await self._reads.gather(self.reader.reads()))
        if was_away := bool(self.read_at) and self._has_been_away and not self._failed_rounds:
            log.warning("sampling was interrupted", seconds=round(uptime() - self._round_done_at))
        unix_time = time.time()
        self._step(events.GpusRead(sample, unix_time, was_away, at=time.monotonic()))
        self.read_at = unix_time

    def _see_commands_end(self) -> None:
        if ended := frozenset(command for command in self.store.state.commands if command_of(command.pid) != command):
            self._step(events.CommandsEnded(ended, at=time.monotonic()))

    def _step(self, event: events.PolicyEvent) -> None:
        self.supervisor.step(event, self._act)

    def _act(self, action: actions.Action) -> None:
        match action:
            case actions.Measured():
                self.measured = action
                self.scans.see(action.gpus)
            case actions.WakeAt():
                self._wake_at = action.time
                self._sleep.end_by(action.time)
            case actions.Reply() if ticket := self._tickets.get(action.ticket):
                ticket.deliver(action)
            case actions.Log():
                getattr(log, action.severity)(action.text, **action.fields)
            case actions.Emit():
                self._emit(action.event)
            case actions.Save():
                self.store.remember(action.record)
            case _ if not self._is_running:
                pass
            case actions.ListModels():
                self._tasks.start(self._list(action))
            case actions.ListCatalogue():
                self._tasks.start(self.connections.list_catalogues([action.server]))
            case actions.Warm():
                self._warm(action)
            case actions.ScanProcesses():
                self.scans.start()
            case actions.Observe():
                self._tasks.start(self._observe(action))
            case actions.AskBusy():
                self.connections.ask_busy(action)
            case actions.Unload():
                # A model that must be restored is on disk first.
                self.connections.unload(action, lambda: self.store.flush(SAVE_PATIENCE_S))
            case actions.Restore():
                self.connections.restore(action)

    def _warm(self, action: actions.Warm) -> None:
        """Only a daemon keeps models warm."""

    async def _list(self, action: actions.ListModels) -> None:
        if await self.connections.list_models(action):
            self.reader.expect_use()
            self.scans.hurry()

    async def _observe(self, look: actions.Observe) -> None:
        """Everything anew, with the counters last."""
        try:
            if look.wake:
                self.reader.expect_use(look.wake)
                if any(gpu.expected_gap and gpu.card.vendor in look.wake for gpu in self.measured.gpus):
                    await self.next_reading()
                    await off_loop(self.reader.wait_for_answers)()
                    await self.next_reading()
            await asyncio.gather(
                self.connections.list_now(look, self._list), self.scans.scan_now() if look.scan else asyncio.sleep(0)
            )
            await self.next_reading()
        finally:
            self.tell(events.Observed(look.ticket, at=time.monotonic()))

    def _emit(self, event: Event) -> None:
        self.store.record(event)
        self.hooks.emit(event)

    def _as_known_here(self, traits: Traits) -> Traits:
        obstacle = (
            "it does not come back by itself, and no daemon is running to restore it" if traits.needs_restore else None
        )
        return structs.replace(traits, gated=False, obstacle=obstacle)

    @property
    def _has_been_away(self) -> bool:
        return uptime() - self._round_done_at > self.settings.interval_s + STALL_S

    @contextmanager
    def _ticket(self, kind: DemandKind | None = None, caller: Command | None = None) -> Iterator[Ticket]:
        ticket = Ticket(next(self._numbers), kind, caller)
        self._tickets[ticket.number] = ticket
        try:
            yield ticket
        finally:
            del self._tickets[ticket.number]
            if kind is not None:
                self.tell(events.DemandEnded(ticket.number, at=time.monotonic()))

    def _configuration(self) -> events.Configured:
        servers = tuple(self._as_known_here(each.traits) for each in self.connections.by_address.values())
        return events.Configured(self.settings, servers, at=time.monotonic())

    def _opening_events(self) -> list[events.PolicyEvent]:
        """Returns what a new policy is told first. It knows no processes, so they are scanned again."""
        self.scans.hurry()
        return [events.Resumed(self.store.state, self.store.sizes, at=time.monotonic()), self._configuration()]

    def _note_fault(self, error: Exception) -> None:
        """The supervisor has dealt with a fault in the policy. After any other, nobody is kept waiting."""
        if not isinstance(error, PolicyFault):
            self.supervisor.log_fault(error)
            self.supervisor.release_waiting()

    def _repeat_of(self, event: Event) -> Event | None:
        gpus = self.view().status.gpus
        gpu = next((each for each in gpus if (each.id, each.level) == (event.gpu, event.level)), None)
        if gpu is None:
            return None
        message = level_message(
            gpu_title(gpu.name, gpu.id, (each.name for each in gpus)), gpu.level, gpu.pressure, gpu.available, gpu.cause
        )
        figures = {"pressure": gpu.pressure, "available": gpu.available, "contended": gpu.contended}
        return structs.replace(event, time=timestamp(), message=message, **figures)
