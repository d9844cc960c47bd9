"""What a test does to the simulated machine, and what it sees."""

import itertools

from msgspec import structs

from tests.support.world.clock import MOMENT_S
from tests.support.world.comfyui import ComfyServer
from tests.support.world.daemon import Daemon
from tests.support.world.llama import LlamaServer
from tests.support.world.machine import Machine
from tests.support.world.ollama import OllamaServer
from tests.support.world.records import Ticket
from tests.support.world.scripted import ScriptedServer
from vrammon.policy import events
from vrammon.settings import Settings
from vrammon.values.demands import GateRequest
from vrammon.values.launches import Device, Request
from vrammon.values.models import Traits
from vrammon.values.reports import LEVEL_EVENTS
from vrammon.values.saved import Command, Saved, Sizes
from vrammon.values.text import GIB

SERVER = "server"  # The name of the scripted server that every world has.


class World(Machine):
    """The daemon starts at the first `run` or demand, and again after each `restart`."""

    def __init__(self, *, vram=24, ram=None, cards=1, settings=None, reclaim=0, visible=False, **traits):
        super().__init__(vram=vram, ram=ram, cards=cards, reclaim=reclaim, visible=visible)
        self.settings = Settings.from_dict(settings or {})
        self.scan_every_s = 1.0  # Between two scans that the policy did not ask for.
        self.scan_late_s = 0.0  # From the moment that a scan shows until it arrives.
        self.daemon = None
        self.saved = Saved()
        self.sizes = Sizes()
        self.tickets = {}
        self.attempts = []  # The loads and renders of the lifelike servers.
        self.unloads = []  # The name and the time of each unload that the policy asked for.
        self.restored = []
        self.events = []
        self.logs = []
        self._numbers = itertools.count(1)
        self._pids = itertools.count(20_000)
        self.server = self.add_server(SERVER, **traits)
        self.models = self.server.models

    # Servers.

    def add_server(self, name, **traits):
        """Adds a scripted server."""
        return self._add(name, ScriptedServer, {"kind": name} | traits)

    def add_ollama(self, sizes, name="ollama", **traits):
        return self._add_lifelike(name, OllamaServer, sizes, traits)

    def add_llama(self, sizes, name="llama", **traits):
        return self._add_lifelike(name, LlamaServer, sizes, traits)

    def add_comfyui(self, sizes, name="comfyui", **traits):
        return self._add_lifelike(name, ComfyServer, sizes, traits)

    def _add_lifelike(self, name, kind, sizes, traits):
        usual = structs.asdict(kind.adapter.abilities) | dict(kind.declared)
        usual |= {"kind": kind.adapter.kind, "port": 8000 + len(self.servers), "gated": True}
        server = self._add(name, kind, usual | traits)
        server.sizes.update(sizes)
        return server

    def _add(self, name, kind, traits):
        self.servers[name] = kind(self, Traits(**{"name": name, "address": name} | traits))
        self.configure()
        return self.servers[name]

    def load(self, name, size, server=SERVER, on=None, **fields):
        """Puts a model on a scripted server's list."""
        self.servers[server].load(name, size, on, **fields)

    def change(self, name, **fields):
        next(server for server in self.servers.values() if name in server.models).change(name, **fields)

    # The daemon.

    def run(self, seconds):
        if self.daemon is None:
            self.daemon = Daemon(self)
            self.daemon.start()
        self.pass_time(seconds)
        return self

    def configure(self, settings=None):
        if settings is not None:
            self.settings = Settings.from_dict(settings)
        if self.daemon:
            self.daemon.configure()

    def restart(self, *, killed=False):
        """Stops the daemon, and with it every connection through a gate."""
        if not killed:
            self.tell(events.Stopping)
        self.daemon = None
        for ticket in self.tickets.values():
            if not ticket.is_direct:
                self._disconnect(ticket, "dropped")
        return self

    def tell(self, kind, *fields):
        if self.daemon:
            self.daemon.tell(kind, *fields)

    def act(self, action):
        """Every action of the policy passes here, where a subclass may watch it."""
        self.daemon.carry_out(action)

    # Demands and orders.

    def ask(self, kind, command=None):
        ticket = self._new_ticket(command=command)
        self.tell(events.DemandMade, ticket.number, kind, command)
        return ticket

    def make_room(self, size, gpus=None, command=None, **more):
        devices = [Device(gpu=gpu, vendor="amd", index=n, mask_index=n) for n, gpu in enumerate(gpus or [self.gpu])]
        return self.ask(Request(devices=tuple(devices), need=int(size * GIB), **{"evict": True} | more), command)

    def launch(self, size, pid=50, **more):
        return self.make_room(size, command=Command(pid, 1), launch=True, **{"who": f"job{pid}"} | more)

    def end(self, ticket):
        """Tells the policy that a launched command has ended."""
        self.tell(events.CommandsEnded, frozenset([ticket.command]))

    def order(self, order, command=None):
        ticket = self._new_ticket()
        self.tell(events.Ordered, ticket.number, order, command)
        return ticket.answer

    def request(self, server, name, work_s=1.0, options=None, *, keep_alive_s=None, direct=False):
        """Asks a server for a model or a workflow, through its gate unless the request is `direct`."""
        server = self.servers[server]
        use = server.use_of(name, options, keep_alive_s)
        ticket = self._new_ticket(server=server, use=use, work_s=work_s, is_direct=direct)
        if direct:
            ticket.forwarded_at = self.now
            self.after(MOMENT_S, lambda: ticket.ended_at or server.serve(ticket))
        else:
            self.tell(events.DemandMade, ticket.number, GateRequest(server.traits.address, use))
        return ticket

    def load_without_client(self, server, action):
        """Carries out `Warm` as the monitor's loader does."""
        use = server.use_of(action.name, action.options, None)
        ticket = self._new_ticket(server=server, use=use, is_warming=True, may_retry=False)
        request = GateRequest(server.traits.address, use, purpose="warm", name=action.name)
        self.tell(events.DemandMade, ticket.number, request)

    def give_up(self, ticket):
        """Hangs up."""
        self._disconnect(ticket, "abandoned")

    def _disconnect(self, ticket, outcome):
        if ticket.ended_at:
            return
        if ticket.server and ticket.forwarded_at:
            ticket.server.hang_up(ticket)
        self.finish(ticket, outcome)

    def _new_ticket(self, **fields):
        ticket = Ticket(next(self._numbers), self.run(0).now, **fields)
        self.tickets[ticket.number] = ticket
        return ticket

    # What the servers call.

    def finish(self, ticket, outcome):
        if ticket.ended_at:
            return
        ticket.outcome = outcome
        ticket.ended_at = self.now
        if not ticket.is_direct:
            self.tell(events.DemandEnded, ticket.number)

    def fail(self, ticket):
        """Answers a request with the error of a failed load, which a gate may try once more."""
        if ticket.is_direct or ticket.ended_at:
            self.finish(ticket, "failed")
            return
        may_retry = ticket.may_retry
        ticket.may_retry = False
        ticket.outcome = "failed"
        self.tell(events.LoadFailed, ticket.number, may_retry)

    def new_pid(self):
        return next(self._pids)

    # What a test sees.

    def promised_bytes(self, gpu, since):
        """Returns what launches want beyond what they hold. A story that has launches tells that to its referee."""
        return 0

    @property
    def shortfalls(self):
        """The loads and renders of the lifelike servers that failed or spilled."""
        return [attempt for attempt in self.attempts if attempt.outcome in ("failed", "spilled")]

    @property
    def evicted(self):
        return [name for name, _ in self.unloads] + [each.model for each in self.receipts if each.outcome == "dry_run"]

    @property
    def receipts(self):
        return [event for event in self.events if event.outcome and event.event != "loaded"]

    @property
    def levels(self):
        return [event.event for event in self.events if event.event in LEVEL_EVENTS]

    def picture(self):
        """Describes what the lifelike servers hold, in GiB on each GPU, with a star for each running request."""
        parts = []
        for server in self.servers.values():
            for runner in server.runners():
                sizes = "+".join(f"{size / GIB:.1f}" for size in runner.held.values())
                if runner.held or not runner.is_ready:
                    parts.append(f"{runner.name}={sizes}{'*' * len(runner.running)}")
        return " ".join(parts)

    def told(self, name):
        return [event for event in self.events if event.event == name]

    def logged(self, text):
        return [line.fields for line in self.logs if line.text == text]

    def status(self):
        return self.daemon.policy.view().status

    def seen(self, gpu=None):
        return next(each for each in self.status().gpus if each.id == (gpu or self.gpu))

    def reasons(self, gpu=None):
        return {model.name: model.reason for model in self.seen(gpu).models}
