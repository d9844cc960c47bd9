"""A server that schedules its models as Ollama does (server/sched.go)."""

from tests.support.world.clock import MOMENT_S
from tests.support.world.lifelike import LifelikeServer, spread
from vrammon.servers.ollama import Ollama
from vrammon.values.models import Listed, Listing, Load, Use
from vrammon.values.text import GIB, MIB

DEFAULT_OPTIONS = "num_ctx=4096"


class OllamaServer(LifelikeServer):
    """`sizes` is keyed by a model's name, or by its name and options where those change the size."""

    adapter = Ollama
    declared = (("reserve", 457 * MIB), ("gpu_choice", "freest"), ("drops", "memory"))
    keep_alive_s = 300.0
    overstates = 0  # It lists its budget for a model, which is this many GiB more than the model holds.

    def __init__(self, world, traits):
        super().__init__(world, traits)
        self._queue = []  # The requests that need a load, oldest first.
        self._keep_alive_s = {}  # By runner. With 0, the runner stops as soon as it is idle.
        self._releases = 0  # How many stopped runners have yet to give their memory back. It loads nothing meanwhile.
        self.meet_new_daemon()

    def meet_new_daemon(self):
        self._shapes = {}  # Its adapter counts a load whenever a model's figures differ from the last list's.
        self._has_asked_for_weights = set()

    def use_of(self, name, options, keep_alive_s):
        return Use(name, options or "", keep_alive_s=keep_alive_s)

    def examine(self, use):
        if use.model not in self.sizes:
            return None
        options = use.options or DEFAULT_OPTIONS
        return Load(use.model, self._estimate_bytes(use), variant=options, options=options)

    def is_served_by(self, runner, use):
        return runner.options == (use.options or DEFAULT_OPTIONS)

    def listing(self, wanted):
        ready = [runner for runner in self.models.values() if runner.is_ready]
        if wanted.processes:
            self._has_asked_for_weights.update(runner.name for runner in ready)
        self._shapes = {runner.name: self._shape_and_loads(runner) for runner in ready}
        return Listing(tuple(self._listed(runner) for runner in ready))

    def listed_bytes(self, runner):
        held_bytes = sum(runner.held.values())
        return held_bytes and held_bytes + int(self.overstates * GIB)

    def serve(self, ticket):
        if ticket.use.model not in self.sizes:
            self.world.finish(ticket, "failed")
        elif runner := self._runner_for(ticket.use):
            self._use(runner, ticket)
        else:
            self._queue.append(ticket)
            self._schedule()

    def hang_up(self, ticket):
        if ticket in self._queue:
            self._queue.remove(ticket)
        super().hang_up(ticket)
        runner = self.models.get(ticket.use.model)
        if runner and not runner.is_ready and not runner.waiting:  # It gives up a load that nobody waits for.
            self._stop(runner)

    def unload(self, name):
        if name in self.models:
            self._expire(self.models[name])

    def _runner_for(self, use):
        runner = self.models.get(use.model)
        return runner if runner and self.is_served_by(runner, use) else None

    def _use(self, runner, ticket):
        if ticket.use.keep_alive_s is not None:
            self._keep_alive_s[runner] = ticket.use.keep_alive_s
        if runner.is_ready:
            self._answer(runner, ticket)
        else:
            runner.waiting.append(ticket)

    def _schedule(self):
        """Serves the queue in order, one load at a time, and drops its own models until the next one fits."""
        while self._queue and not self._releases:
            use = self._queue[0].use
            if runner := self._runner_for(use):
                self._use(runner, self._queue.pop(0))
                continue
            if not all(runner.is_ready for runner in self.models.values()):
                return
            size_bytes = self.size_bytes(use)
            placement = self._place(size_bytes)
            if victim := self._victim_for(use, is_short=sum(placement.values()) < size_bytes):
                self._expire(victim)
                return
            runner = self._start_runner(use.model, use.options or DEFAULT_OPTIONS)
            self._keep_alive_s[runner] = self.keep_alive_s
            self._load(runner, self._queue[0], placement)

    def _place(self, size_bytes):
        room = self._room()
        freest = max(room, key=room.get)
        if size_bytes <= room[freest]:
            return {freest: size_bytes}
        return spread(min(size_bytes, sum(room.values())), room)

    def _victim_for(self, use, *, is_short):
        if use.model in self.models:  # It has other options.
            return self.models[use.model]
        if not is_short or not self.models:
            return None
        return min(self.models.values(), key=lambda each: (bool(each.running), self._keep_alive_s[each], each.name))

    def _expire(self, runner):
        self._keep_alive_s[runner] = 0
        self._stop_when_due(runner)

    def _stop_when_due(self, runner):
        def check():
            if not self._is_alive(runner) or runner.running or not runner.is_ready:
                return
            if self.world.now >= self.expires_at(runner):
                self._stop(runner)

        self.world.after(self._keep_alive_s[runner] + MOMENT_S, check)

    def expires_at(self, runner):
        return runner.used_at + self._keep_alive_s[runner]

    def _loaded(self, runner):
        super()._loaded(runner)
        self._schedule()

    def _end_request(self, runner, ticket):
        super()._end_request(runner, ticket)
        self._stop_when_due(runner)
        self._schedule()

    def _stop(self, runner):
        def resume():
            self._releases -= 1
            self._schedule()

        self._releases += 1
        super()._stop(runner)
        del self._keep_alive_s[runner]
        self.world.after(self.world.release_s + MOMENT_S, resume)

    def _process_fields(self, runner):
        return super()._process_fields(runner) | {"weights": f"sha256-{runner.name}"}

    def _shape_and_loads(self, runner):
        shape = (sum(runner.held.values()), runner.on_cpu, runner.options)
        earlier_shape, loads = self._shapes.get(runner.name, (None, 0))
        return shape, loads + (shape != earlier_shape)

    def _listed(self, runner):
        on_gpu = self.listed_bytes(runner)
        expires_at = self.expires_at(runner)
        return Listed(
            runner.name,
            size=on_gpu or runner.on_cpu,
            on_cpu=runner.on_cpu,
            device="gpu" if on_gpu else "cpu",
            busy=True if expires_at < self.world.now else None,
            activity=expires_at,
            expires_at=expires_at,
            loads=self._shapes[runner.name][1],
            weights=f"sha256-{runner.name}" if runner.name in self._has_asked_for_weights else None,
            variant=None,
            options=runner.options,
        )
