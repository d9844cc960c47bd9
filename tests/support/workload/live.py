"""The simulated world in real time, with its memory written to the files that the daemon reads."""

import asyncio
import time

from tests.support.machines import add_discrete
from tests.support.world import World
from tests.support.world.referee import Referee

# Seconds by which the daemon's picture may be out of date on a loaded machine.
GRACE_S = 1.0
MAIN_PID_OFFSET = 100_000  # A server's main process has its port plus this as its pid, which no runner has.
# The command line of each kind of server, by which a scan knows it.
PROGRAMS = {"ollama": ("ollama", "serve"), "llama.cpp": ("llama-server",), "comfyui": ("python", "ComfyUI/main.py")}


class LiveWorld(World):
    """It has no policy of its own. Use it only on the event loop."""

    def __init__(self, files, **options):
        super().__init__(**options)
        del self.servers[self.server.traits.name]
        self.referee = Referee(self, grace_s=GRACE_S)
        self.unix_offset = time.time() - self.now
        self._files = files
        self._ends = {}  # A future for each request that a server is answering.
        self._published = {}  # The bytes by GPU that the files show, for each pid.
        self._published_used = {}
        for card in self.cards:
            add_discrete(files, card.id, size=self.vram)

    @property
    def now(self):
        return time.monotonic()

    @now.setter
    def now(self, _):
        """The real clock cannot be set."""

    def after(self, seconds, what):
        def happen():
            what()
            self.publish()

        asyncio.get_running_loop().call_later(seconds, happen)

    def run(self, seconds):
        """Time passes by itself."""
        return self

    def open_request(self, server, use, work_s):
        """Notes a request that a client is about to send to a gate."""
        return self._new_ticket(server=server, use=use, work_s=work_s)

    async def serve(self, number):
        """Carries out a request that has arrived at its server, and returns its outcome."""
        ticket = self.tickets[number]
        ticket.forwarded_at = self.now
        end = self._ends[ticket] = asyncio.get_running_loop().create_future()
        ticket.server.serve(ticket)
        self.publish()
        try:
            return await end
        except asyncio.CancelledError:
            ticket.server.hang_up(ticket)
            self.publish()
            raise
        finally:
            del self._ends[ticket]

    def finish(self, ticket, outcome):
        ticket.outcome = outcome
        if ticket in self._ends and not self._ends[ticket].done():
            self._ends[ticket].set_result(outcome)

    def fail(self, ticket):
        self.finish(ticket, "failed")

    def unload(self, server, name):
        self.unloads.append((name, self.now))
        self.referee.see_unload(server, name)
        self.after(server.leave_s, lambda: server.unload(name))

    def show_main_process(self, server):
        name, *arguments = PROGRAMS[server.traits.kind]
        self._files.add_process(
            server.traits.port + MAIN_PID_OFFSET, name, arguments=[*arguments, "--port", str(server.traits.port)]
        )

    def publish(self):
        for card in self.cards:
            used = self.used_bytes(card.id)
            if self._published_used.get(card.id) != used:
                self._published_used[card.id] = used
                self._files.set_used(card.id, "vram", used)
        if self.visible:
            self._publish_processes()

    def _publish_processes(self):
        runners = {runner.pid: (server, runner) for server in self.servers.values() for runner in server.runners()}
        for pid in self._published.keys() - runners.keys():
            self._files.end_process(pid)
            del self._published[pid]
        for pid, (server, runner) in runners.items():
            if self._published.get(pid) == runner.held:
                continue
            self._published[pid] = runner.held
            held = {card.id: (runner.held.get(card.id, 0), 0) for card in self.cards}
            arguments = ["runner", "--model", f"/blobs/{blob_of(runner.name)}", "--port", str(pid)]
            name = PROGRAMS[server.traits.kind][0]
            self._files.add_process(pid, name, held, arguments=arguments, parent=server.traits.port + MAIN_PID_OFFSET)


def blob_of(model):
    return f"sha256-{model.encode().hex():0>64}"
