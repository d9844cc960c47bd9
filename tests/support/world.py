"""A simulated machine in simulated time, around the policy's door.

It decides nothing. It answers each action as a machine would, and as slowly or badly as a test asks.
"""

import heapq
import itertools
from dataclasses import dataclass, field

from msgspec import structs

from tests.support.machines import APU, DGPU, DGPU2
from vrammon.policy import actions, events
from vrammon.policy.core import Policy
from vrammon.settings import Settings
from vrammon.values.demands import GateRequest
from vrammon.values.hardware import Card, Held, Host, Pool, Process, Reading, Sample
from vrammon.values.launches import Device, Request
from vrammon.values.models import Listed, Listing, Load, Traits, Use
from vrammon.values.reports import LEVEL_EVENTS
from vrammon.values.saved import Command, Saved, Sizes
from vrammon.values.text import GIB

SERVER = "server"
MOMENT_S = 0.002


@dataclass
class Server:
    traits: Traits
    models: dict = field(default_factory=dict)
    answers: bool = True
    list_s: float = MOMENT_S
    answer_s: float = MOMENT_S  # to a request to unload
    leave_s: float | None = MOMENT_S  # None: the model never goes
    return_s: float | None = None  # a client loads it again this long after
    error: str | None = None
    times_out: bool = False
    frees: bool = True
    load_s: float = 2.0
    sizes: dict = field(default_factory=dict)  # what each model takes when it is loaded through the gate
    estimates: dict = field(default_factory=dict)
    failed: dict = field(default_factory=dict)
    requests: dict = field(default_factory=dict)  # that are running, by model
    asleep: Listed | None = None


@dataclass
class Ticket:
    number: int
    made_at: float
    progress: list = field(default_factory=list)
    answer: object = None
    ended_at: float | None = None
    forwarded_at: float | None = None
    outcome: str | None = None  # of a request at a gate: served, failed, cut or refused
    command: Command | None = None

    @property
    def granted(self):
        return bool(self.answer and self.answer.grants)

    @property
    def refusal(self):
        return " ".join(self.answer.refusal) if self.answer else ""


class World:
    """Sizes are in GiB. The APU has `ram` for GTT and everything else; each discrete card has `vram`."""

    def __init__(self, *, vram=24, ram=None, cards=1, settings=None, reclaim=0, **traits):
        self.vram, self.ram, self.reclaim = vram, ram, reclaim
        ids = [*(DGPU, DGPU2)[: cards * bool(vram)], *[APU] * bool(ram)]
        self.cards = tuple(Card(id=gpu, vendor="amd", name=gpu, unified=gpu == APU) for gpu in ids)
        self.gpu, self.now, self.wall_clock_ahead_s = ids[0], 1000.0, 0
        self.settings, self.servers = Settings.from_dict(settings or {}), {}
        self.others, self.where, self.extra, self.processes = {}, {}, {}, {}
        self.host_hog, self.pooled, self.spilled, self.blind = 0, 0, 0, False
        self.unloads, self.restored, self.events, self.logs, self.tickets = [], [], [], [], {}
        self.saved, self.sizes = Saved(), Sizes()
        self._agenda, self._order, self._numbers = [], itertools.count(), itertools.count(1)
        self._policy, self._life, self._wake_at = None, 0, self.now
        self.server = self.add_server(SERVER, **traits)
        self.models = self.server.models

    # What a test does.

    def add_server(self, name, **traits):
        self.servers[name] = Server(Traits(**{"name": name, "kind": name, "address": name} | traits))
        self.configure()
        return self.servers[name]

    def configure(self, settings=None):
        self.settings = self.settings if settings is None else Settings.from_dict(settings)
        if self._policy:
            self.tell(events.Configured, self.settings, tuple(each.traits for each in self.servers.values()))

    def load(self, name, size, server=SERVER, on=None, **fields):
        self.servers[server].models[name] = Listed(name, int(size * GIB), **fields)
        self.where[name] = on or [self.gpu]
        self.pooled = max(0, self.pooled - size)

    def change(self, name, **fields):
        models = next(each.models for each in self.servers.values() if name in each.models)
        models[name] = structs.replace(models[name], **fields)

    def take(self, user, size, gpu=None):
        growth = size - self.others.get((gpu or self.gpu, user), 0)
        self.others[gpu or self.gpu, user], self.pooled = size, max(0, self.pooled - max(0, growth))

    def show(self, user, pid, **fields):
        """From now on, a scan finds this program's or model's process."""
        self.processes[user] = {"pid": pid, "name": user} | fields

    def after(self, seconds, what):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), what))

    def run(self, seconds):
        if self._policy is None:
            self._start()
        end = self.now + seconds
        while (due := min(self._wake_at, self._agenda[0][0] if self._agenda else end + 1)) <= end:
            self.now = max(self.now, due)
            self._read() if due == self._wake_at else heapq.heappop(self._agenda)[2]()
        self.now = end
        return self

    def restart(self, *, killed=False):
        if not killed:
            self.tell(events.Stopping)
        for ticket in self.tickets.values():
            ticket.ended_at = ticket.ended_at or self.now
        self._policy, self._life = None, self._life + 1
        return self

    def ask(self, wish, command=None):
        ticket = self._ticket(command)
        self.tell(events.DemandMade, ticket.number, wish, command)
        return ticket

    def make_room(self, size, gpus=None, command=None, **more):
        devices = [Device(gpu=gpu, vendor="amd", index=n, mask_index=n) for n, gpu in enumerate(gpus or [self.gpu])]
        return self.ask(Request(devices=tuple(devices), need=int(size * GIB), **{"evict": True} | more), command)

    def launch(self, size, pid=50, **more):
        return self.make_room(size, command=Command(pid, 1), launch=True, **{"who": f"job{pid}"} | more)

    def end(self, ticket):
        self.tell(events.CommandsEnded, frozenset([ticket.command]))

    def give_up(self, ticket):
        ticket.ended_at = self.now
        self.tell(events.DemandEnded, ticket.number)

    def order(self, order, command=None):
        ticket = self._ticket()
        self.tell(events.Ordered, ticket.number, order, command)
        return ticket.answer

    def request(self, server, name, work_s=1.0, options=None):
        """At that server's gate."""
        ticket = self._ticket()
        ticket.visit, ticket.may_retry = (self.servers[server], name, work_s), True
        self.tell(
            events.DemandMade, ticket.number, GateRequest(self.servers[server].traits.address, Use(name, options))
        )
        return ticket

    # What it sees.

    @property
    def evicted(self):
        return [name for name, _ in self.unloads] + [each.model for each in self.receipts if each.outcome == "dry_run"]

    @property
    def receipts(self):
        return [event for event in self.events if event.outcome]

    @property
    def levels(self):
        return [event.event for event in self.events if event.event in LEVEL_EVENTS]

    def told(self, name):
        return [event for event in self.events if event.event == name]

    def logged(self, text):
        return [line.fields for line in self.logs if line.text == text]

    def status(self):
        return self._policy.view().status

    def seen(self, gpu=None):
        return next(each for each in self.status().gpus if each.id == (gpu or self.gpu))

    def reasons(self, gpu=None):
        return {model.name: model.reason for model in self.seen(gpu).models}

    def free(self, gpu=None):
        return ((self.ram if (gpu or self.gpu) == APU else self.vram) * GIB - self._used(gpu or self.gpu)) / GIB

    # The machine.

    def tell(self, kind, *fields):
        if self._policy:
            for action in self._policy.step(kind(*fields, at=self.now)):
                self.act(action)

    def act(self, action):
        match action:
            case actions.WakeAt():
                self._wake_at = max(action.time, self.now + MOMENT_S)
            case actions.ListModels():
                self._list(action.server)
            case actions.ScanProcesses():
                self._soon(MOMENT_S, self._scan)
            case actions.Observe():
                slowest = max(
                    [self._list(each.server) * (each.server in action.awaited) for each in action.lists] or [0]
                )
                self._soon(MOMENT_S, self._scan)
                self._soon(slowest + 2 * MOMENT_S, lambda: (self._read(), self.tell(events.Observed, action.ticket)))
            case actions.AskBusy():
                is_busy = bool(self._at(action.key[0]).requests.get(action.name))
                self._soon(MOMENT_S, lambda: self.tell(events.BusyAnswered, action.key, is_busy))
            case actions.Unload():
                self._unload(self._at(action.key[0]), action)
            case actions.Restore():
                self._restore(self._at(action.key[0]), action)
            case actions.Emit():
                self.events.append(action.event)
            case actions.Log():
                self.logs.append(action)
            case actions.Save():
                setattr(self, "saved" if isinstance(action.record, Saved) else "sizes", action.record)
            case actions.Reply() if (ticket := self.tickets.get(action.ticket)) and not ticket.ended_at:
                self._reply(ticket, action)

    def _start(self):
        self._policy, self._wake_at, life = Policy(self.now), self.now, self._life
        self.tell(events.Resumed, self.saved, self.sizes)
        self.configure()
        self._read()

        def keep_scanning():
            if life == self._life:
                self._scan() if self.processes else None
                self.after(1.0, keep_scanning)

        self.after(1.0, keep_scanning)

    def _ticket(self, command=None):
        ticket = Ticket(next(self._numbers), self.run(0).now, command=command)
        self.tickets[ticket.number] = ticket
        return ticket

    def _soon(self, seconds, what):
        """An answer is lost on a daemon that has restarted meanwhile."""
        life = self._life
        self.after(seconds, lambda: life == self._life and what())

    def _at(self, address):
        return next(server for server in self.servers.values() if server.traits.address == address)

    def _read(self):
        self._wake_at = self.now + self.settings.interval_s
        sample = Sample(self.cards, tuple(map(self.reading, self.cards)), self._host())
        self.tell(events.GpusRead, sample, 1.8e9 + self.now + self.wall_clock_ahead_s)
        self.tell(events.Patrol)

    def _list(self, address):
        server, asked_at = self._at(address), self.now

        def answer():
            listing = Listing(tuple(server.models.values()), dict(server.failed)) if server.answers else None
            self.tell(events.ModelsListed, address, asked_at, listing, None if listing else "no answer")

        self._soon(server.list_s, answer)
        return server.list_s

    def _scan(self):
        found = []
        for user, fields in self.processes.items():
            sizes = {card.id: self._held(user, card.id) for card in self.cards}
            held = {gpu: Held(0, size) if gpu == APU else Held(size) for gpu, size in sizes.items() if size}
            found += [Process(held=held, **fields)] * bool(held)
        self.tell(events.ProcessesScanned, self.now, tuple(found))

    def _unload(self, server, action):
        self.unloads.append((action.name, self.now))
        error = "no answer" if server.times_out else server.error
        self._soon(server.answer_s, lambda: self.tell(events.UnloadAnswered, action.key, error, server.times_out))

        def leave():
            if server.requests.get(action.name) and server.traits.drains and action.name in server.models:
                self.change(action.name, busy=True)
                self.after(0.1, leave)
            elif model := server.models.pop(action.name, None):
                server.asleep, size = structs.replace(model, busy=model.busy and None), model.size / GIB
                self.extra.pop(action.name, None)
                if not server.frees:
                    self.take(("leak", len(self.unloads)), size)
                self.pooled += size if self.reclaim is None else 0  # an older kernel keeps the pages in its pool
                if server.return_s is not None:
                    again = structs.replace(server.asleep, activity=self.now)
                    self.after(server.return_s, lambda: server.models.setdefault(action.name, again))

        if server.leave_s is not None and not server.error:
            self.after(server.leave_s, leave)

    def _restore(self, server, action):
        self.restored.append(action.name)
        if not server.error:
            model = server.asleep or Listed(action.name, int(server.sizes[action.name] * GIB))
            server.models[model.name] = model
            self.where.setdefault(model.name, [self.gpu])
        self._soon(MOMENT_S, lambda: self.tell(events.RestoreAnswered, action.key, server.error))

    def _reply(self, ticket, action):
        match action:
            case actions.Progress():
                ticket.progress.append(action.text)
            case actions.Conclude():
                ticket.answer, ticket.outcome = action.answer, ticket.outcome or "refused"
                self._soon(0, lambda: self.give_up(ticket))
            case actions.Examine():
                server, name, _ = ticket.visit
                estimate = server.estimates.get(name, server.sizes.get(name))
                load = Load(name, estimate and int(estimate * GIB)) if name in server.sizes else None
                self._soon(MOMENT_S, lambda: self.tell(events.Examined, ticket.number, load))
            case actions.Forward():
                ticket.forwarded_at, ticket.outcome = self.now, None
                self._soon(MOMENT_S, lambda: self._serve(ticket, *ticket.visit))

    def _serve(self, ticket, server, name, work_s):
        model = server.models.get(name)
        if model is None and (name not in server.sizes or server.sizes[name] > self.free()):
            ticket.outcome, may_retry, ticket.may_retry = "failed", ticket.may_retry, False
            return self.tell(events.LoadFailed, ticket.number, may_retry)
        if model is None:
            self.load(name, server.sizes[name], server.traits.name, loading=True, loads=0, busy=None)
            self.after(server.load_s, lambda: name in server.models and self.change(name, loading=False, loads=1))
        if server.models[name].loading:
            return self.after(0.1, lambda: self._serve(ticket, server, name, work_s))
        server.requests[name] = server.requests.get(name, 0) + 1

        def finish():
            server.requests[name] -= 1
            ticket.outcome = "served" if name in server.models else "cut"
            self.give_up(ticket)

        return self.after(work_s, finish)

    def _held(self, user, gpu):
        model = next((each.models[user] for each in self.servers.values() if user in each.models), None)
        if model is None:
            return int(self.others.get((gpu, user), 0) * GIB)
        is_here = model.device == "gpu" and gpu in self.where[user]
        return int(model.size + self.extra.get(user, 0) * GIB) // len(self.where[user]) if is_here else 0

    def _used(self, gpu):
        models = sum(self._held(name, gpu) for server in self.servers.values() for name in server.models)
        return int(models + GIB * sum(size for (where, _), size in self.others.items() if where == gpu))

    def _host(self):
        on_cpu = sum(
            each.size for server in self.servers.values() for each in server.models.values() if each.device == "cpu"
        )
        total = int((self.ram or 64) * GIB)
        left = max(0, int(total - self._used(APU) - on_cpu - (self.host_hog + self.pooled) * GIB))
        return Host(total=total, available=left, gpu_reclaim=self.reclaim)

    def reading(self, card):
        used = None if self.blind else self._used(card.id)
        if card.unified:
            return Reading(card=card, at=self.now, vram=Pool(0, GIB // 2), gtt=Pool(used, int(2 * self.ram * GIB)))
        size = int(self.vram * GIB)
        in_gtt = int(self.spilled * GIB) + max(0, (used or 0) - size)
        return Reading(card=card, at=self.now, vram=Pool(used and min(used, size), size), gtt=Pool(in_gtt, 320 * GIB))
