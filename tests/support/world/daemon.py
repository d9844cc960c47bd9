"""One life of the daemon around a policy: it carries out the actions as the monitor and the gates do."""

from tests.support.world.clock import MOMENT_S
from vrammon.monitor.connections import PROMPT_S
from vrammon.monitor.scans import PATIENCE_S
from vrammon.policy import actions, events
from vrammon.policy.core import Policy
from vrammon.values.saved import Saved


class Daemon:
    def __init__(self, world):
        self.world = world
        self.policy = Policy(world.now)
        self._wake_at = None
        self._listed_by = {}  # When the last list that was asked for will have arrived, by address.
        self._scanned_by = 0.0  # The same for scans.
        self._next_scan_at = None  # When a scan that waits for the running one will begin.

    def start(self):
        for server in self.world.servers.values():
            server.meet_new_daemon()
        self.tell(events.Resumed, self.world.saved, self.world.sizes)
        self.configure()
        self._read()
        self._soon(self.world.scan_every_s, self._keep_scanning)

    def configure(self):
        traits = tuple(server.traits for server in self.world.servers.values())
        self.tell(events.Configured, self.world.settings, traits)

    def tell(self, kind, *fields):
        for action in self.policy.step(kind(*fields, at=self.world.now)):
            self.world.act(action)

    def carry_out(self, action):
        world = self.world
        match action:
            case actions.WakeAt():
                self._wake(max(action.time, world.now + MOMENT_S))
            case actions.ListModels():
                self._list(action)
            case actions.ListCatalogue():
                self._list_catalogue(self._server_at(action.server))
            case actions.Warm():
                self._soon(0, lambda: world.load_without_client(self._server_at(action.server), action))
            case actions.ScanProcesses():
                self._scan()
            case actions.Observe():
                self._observe(action)
            case actions.AskBusy():
                is_busy = self._server_at(action.key[0]).is_busy(action.name)
                self._tell_soon(MOMENT_S, events.BusyAnswered, action.key, is_busy)
            case actions.Unload():
                self._unload(self._server_at(action.key[0]), action)
            case actions.Restore():
                self._restore(self._server_at(action.key[0]), action)
            case actions.Emit():
                world.events.append(action.event)
            case actions.Log():
                world.logs.append(action)
            case actions.Save(record=Saved()):
                world.saved = action.record
            case actions.Save():
                world.sizes = action.record
            case actions.Reply() if (ticket := world.tickets.get(action.ticket)) and not ticket.ended_at:
                self._reply(ticket, action)

    def _soon(self, seconds, what):
        """Calls `what` later, unless this daemon has stopped by then."""
        self.world.after(seconds, lambda: self.world.daemon is self and what())

    def _tell_soon(self, seconds, kind, *fields):
        self._soon(seconds, lambda: self.tell(kind, *fields))

    def _server_at(self, address):
        return next(server for server in self.world.servers.values() if server.traits.address == address)

    def _wake(self, time):
        self._wake_at = time
        self._soon(time - self.world.now, lambda: self._wake_at == time and self._read())

    def _read(self):
        self._wake(self.world.now + self.world.settings.interval_s)
        self.tell(events.GpusRead, self.world.sample(), self.world.unix_time)
        self.tell(events.Patrol)

    def _list(self, action):
        """Asks for a list once the server's earlier ones have arrived. Returns the seconds until this one does."""
        server = self._server_at(action.server)
        asked_at = max(self.world.now, self._listed_by.get(action.server, 0))
        late_s = server.list_late_s

        def take():
            listing = server.listing(action.wanted) if server.answers else None
            cause = None if listing else "no answer"
            self._tell_soon(late_s, events.ModelsListed, action.server, asked_at, listing, cause)

        self._soon(asked_at + server.list_s - self.world.now, take)
        self._listed_by[action.server] = asked_at + server.list_s + late_s
        return self._listed_by[action.server] - self.world.now

    def _list_catalogue(self, server):
        if server.answers:
            names = tuple(name for name in server.sizes if isinstance(name, str))
            self._tell_soon(server.list_s, events.CatalogueListed, server.traits.address, names)

    def _scan(self):
        """Has a scan begin now or after the running one. Returns the seconds until its result arrives."""
        world = self.world
        if self._next_scan_at is None or self._next_scan_at <= world.now:
            began_at = self._next_scan_at = max(world.now, self._scanned_by)
            late_s = world.scan_late_s
            self._scanned_by = began_at + MOMENT_S + late_s

            def take():
                self._tell_soon(late_s, events.ProcessesScanned, began_at, world.scan())

            self._soon(began_at + MOMENT_S - world.now, take)
        return self._scanned_by - world.now

    def _keep_scanning(self):
        if self.world.processes or self.world.visible:
            self._scan()
        self._soon(self.world.scan_every_s, self._keep_scanning)

    def _observe(self, action):
        """Lists and scans, with the monitor's patience for each, and then reads the counters."""
        waits_s = [min(self._scan(), PATIENCE_S) if action.scan else 0]
        for each in action.lists:
            server = self._server_at(each.server)
            if each.server in action.awaited:
                waits_s.append(self._list(each))
            elif server.list_s + server.list_late_s <= PROMPT_S:
                waits_s.append(min(self._list(each), PROMPT_S))

        def finish():
            self._read()
            self.tell(events.Observed, action.ticket)

        self._soon(max(waits_s) + MOMENT_S, finish)

    def _unload(self, server, action):
        self.world.unloads.append((action.name, self.world.now))
        error = "no answer" if server.times_out else server.error
        self._tell_soon(server.answer_s, events.UnloadAnswered, action.key, error, server.times_out)
        if server.leave_s is not None and not server.error:
            self.world.after(server.leave_s, lambda: server.unload(action.name))

    def _restore(self, server, action):
        self.world.restored.append(action.name)
        if not server.error:
            server.restore(action.name)
        self._tell_soon(MOMENT_S, events.RestoreAnswered, action.key, server.error)

    def _reply(self, ticket, action):
        match action:
            case actions.Progress():
                ticket.progress.append(action.text)
            case actions.Conclude():
                ticket.answer = action.answer
                self._soon(0, lambda: self.world.finish(ticket, ticket.outcome or "refused"))
            case actions.Examine():
                self._tell_soon(MOMENT_S, events.Examined, ticket.number, ticket.server.examine(ticket.use))
            case actions.Forward() if ticket.is_warming and ticket.server.traits.needs_restore:
                self._soon(0, lambda: self.world.finish(ticket, "served"))  # The policy has restored it.
            case actions.Forward():
                ticket.forwarded_at = self.world.now
                ticket.outcome = None
                self._soon(MOMENT_S, lambda: ticket.ended_at or ticket.server.serve(ticket))
