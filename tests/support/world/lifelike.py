"""What the lifelike servers share: runners, which take memory over time and fail when there is none."""

from dataclasses import dataclass, field
from functools import partial

from tests.support.world.records import Attempt
from tests.support.world.server import Server
from vrammon.values.text import GIB

RAMP_STEPS = 5
JUMP_AT = 0.6  # The share of a load's time after which a server that jumps takes all of the memory.


@dataclass(eq=False)
class Runner:
    """The process that holds one model."""

    name: str
    pid: int
    options: str | None = None
    attempt: Attempt | None = None
    held: dict = field(default_factory=dict)  # Bytes by GPU.
    on_cpu: int = 0
    is_ready: bool = False
    waiting: list = field(default_factory=list)  # The requests that wait for its load.
    running: list = field(default_factory=list)
    used_at: float = 0.0


class LifelikeServer(Server):
    """A subclass has `adapter`, whose abilities it declares, and `declared`, which it declares on top of them."""

    jumps = False  # A load takes its memory in one late jump, and not in steps.

    def __init__(self, world, traits):
        super().__init__(world, traits)
        self.models = {}  # Its runners, by model.
        self.gpus = list(traits.gpus) or [card.id for card in world.cards]  # Those that it really uses.
        self.reserve_bytes = traits.reserve

    def bytes_of(self, name, gpu):
        return self.models[name].held.get(gpu, 0)

    def bytes_on(self, gpu):
        return sum(runner.held.get(gpu, 0) for runner in self.models.values())

    def is_busy(self, name):
        return name in self.models and bool(self.models[name].running)

    def size_bytes(self, use):
        """Returns the most that the model of this request really takes."""
        return int(self.sizes[self._size_key(use)] * GIB)

    def need_bytes(self, use):
        """Returns the most that a gate may rightly take this request to need."""
        return max(self.size_bytes(use), self._estimate_bytes(use))

    def is_served_by(self, runner, use):
        """Whether the runner can answer this request without taking more memory than it was loaded with."""
        return True

    def runners(self):
        return self.models.values()

    def processes(self):
        return [(self._process_fields(runner), runner.held) for runner in self.models.values()]

    def _process_fields(self, runner):
        # A runner serves the port that equals its pid.
        return {
            "pid": runner.pid,
            "name": self.traits.kind,
            "kind": self.traits.kind,
            "ports": frozenset([self.traits.port, runner.pid]),
            "kind_ports": frozenset([self.traits.port]),
        }

    def _size_key(self, use):
        key = (use.model, use.options)
        return key if key in self.sizes else use.model

    def _estimate_bytes(self, use):
        key = self._size_key(use)
        estimate = self.estimates.get(key, self.sizes[key])
        return estimate and int(estimate * GIB)

    def _room(self):
        """Returns what the server sees free on each of its GPUs, beyond its reserve."""
        return {gpu: max(0, self.world.free_bytes(gpu) - self.reserve_bytes) for gpu in self.gpus}

    def _start_runner(self, name, options=None):
        self.models[name] = Runner(name, self.world.new_pid(), options)
        return self.models[name]

    def _begin_attempt(self, runner, ticket, peak):
        size_bytes = self.size_bytes(ticket.use)
        runner.attempt = Attempt(
            self.traits.address, runner.name, peak, size_bytes, self.world.now, ticket.forwarded_at
        )
        self.world.attempts.append(runner.attempt)

    def _end_attempt(self, runner, outcome):
        if runner.attempt and runner.attempt.ended_at is None:
            runner.attempt.outcome = outcome
            runner.attempt.ended_at = self.world.now

    def _load(self, runner, ticket, placement):
        """Takes the bytes of `placement` over `load_s`. The rest of the model stays on the CPU."""
        self._begin_attempt(runner, ticket, placement)
        runner.on_cpu = runner.attempt.size_bytes - sum(placement.values())

        def grow(share):
            if self._is_alive(runner) and not self._hold(runner, scaled(placement, share)):
                self._end_attempt(runner, "failed")
                self._load_failed(runner)

        def finish():
            if self._is_alive(runner):
                runner.is_ready = True
                runner.used_at = self.world.now
                self._end_attempt(runner, "spilled" if runner.on_cpu else "whole")
                self._loaded(runner)

        for delay_s, share in self._ramp():
            self.world.after(delay_s, partial(grow, share))
        self.world.after(self.load_s, finish)

    def _ramp(self):
        """Returns the steps of a load, each as its delay and the share of the memory that is held after it."""
        if self.jumps:
            return [(self.load_s * JUMP_AT, 1)]
        return [(self.load_s * step / (RAMP_STEPS + 1), step / RAMP_STEPS) for step in range(1, RAMP_STEPS + 1)]

    def _hold(self, runner, sizes):
        """Makes the runner hold these bytes, or returns False if a GPU lacks them."""
        growth = {gpu: sizes.get(gpu, 0) - runner.held.get(gpu, 0) for gpu in self.gpus}
        if any(size > max(0, self.world.free_bytes(gpu)) for gpu, size in growth.items()):
            return False
        runner.held = sizes
        for gpu, size in growth.items():
            if size < 0:
                self.world.release(runner.name, gpu, -size)
        return True

    def _is_alive(self, runner):
        return self.models.get(runner.name) is runner

    def _loaded(self, runner):
        while runner.waiting:
            self._answer(runner, runner.waiting.pop(0))

    def _load_failed(self, runner):
        self._stop(runner)

    def _answer(self, runner, ticket):
        def finish():
            if ticket in runner.running:
                self._end_request(runner, ticket)
                self.world.finish(ticket, "served")

        runner.running.append(ticket)
        self.world.after(ticket.work_s, finish)

    def _end_request(self, runner, ticket):
        runner.running.remove(ticket)
        runner.used_at = self.world.now

    def hang_up(self, ticket):
        runner = self.models.get(ticket.use.model)
        if runner and ticket in runner.waiting:
            runner.waiting.remove(ticket)
        if runner and ticket in runner.running:
            self._end_request(runner, ticket)

    def _stop(self, runner):
        """Ends the process, and with it the requests that it had."""
        self._hold(runner, {})
        self._end_attempt(runner, "abandoned")
        del self.models[runner.name]
        while runner.running:
            self.world.finish(runner.running.pop(0), "cut")
        while runner.waiting:
            self.world.fail(runner.waiting.pop(0))


def scaled(sizes, share):
    return {gpu: int(size * share) for gpu, size in sizes.items()}


def spread(size_bytes, room):
    """Divides a model between GPUs in proportion to their room, without leaving a byte over."""
    total = sum(room.values())
    weights = room if total else dict.fromkeys(room, 1)
    shares = {gpu: size_bytes * weight // sum(weights.values()) for gpu, weight in weights.items()}
    shares[max(shares, key=shares.get)] += size_bytes - sum(shares.values())
    return shares
