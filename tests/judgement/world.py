"""One GPU with its servers, clients and programs, in virtual time. Every rate and delay here is an assumption."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.judgement.driver import Counters, Driver, Machine, Request, Seen, State
from tests.judgement.spec import RETRY_S, RUN_S, SCAN_S, TICK_S, Client, Draw, Model, Scenario, dice

RESERVE = 0.3  # what Ollama and ComfyUI leave free
SPILL = 0.25  # less than this in GTT harms nobody
SLOWDOWN = {"comfyui": 2.0}  # extra time for the share that is off the GPU; 8 for the others
STARVED_S = 120.0


@dataclass(eq=False)
class Job:
    """What a client wants done. Each try has a request of its own."""

    request: Request
    client: Client
    draw: Draw
    work: float
    asked: float  # When its first try was sent.
    done: float = 0.0
    timeouts: int = 0
    found: dict[str, State] = field(default_factory=dict)  # Each model's state in the tick of the first try.
    started: float | None = None
    ended: float | None = None
    outcome: str | None = None
    was_turned_away: bool = False


@dataclass(eq=False)
class Instance:
    name: str
    spec: Model
    rate: float
    release_s: float
    estimate: float
    state: State = "absent"
    weights: float = 0.0
    extra: float = 0.0
    read: float = 0.0  # how far its load has come
    placed: float = 0.0  # how much of it is to be on the GPU
    since: float = 0.0  # of its last use, or its unload
    draining: bool = False
    woken: bool = False
    loads: int = 0
    uses: int = 0
    scanned: tuple[State, float] = ("absent", 0.0)
    queue: list[Job] = field(default_factory=list)
    running: list[Job] = field(default_factory=list)

    @property
    def held(self) -> float:
        return self.weights + self.extra

    @property
    def idle(self) -> bool:
        return self.state == "ready" and not (self.running or self.queue or self.spec.pinned)


class World:
    def __init__(self, scenario: Scenario, seed: object) -> None:
        self.gpu, self.now = scenario.gpu, 0.0
        self.tally: Counter[str] = Counter()
        self.waits: list[float] = []
        self.jobs: list[Job] = []
        self._draw = draw = dice(seed, "world")
        self._free, self._noise, self._noise_until = self.gpu.total - self.gpu.base, 0.0, 0.0
        self._programs = dict.fromkeys(scenario.programs, 0.0)
        self._models: dict[str, Instance] = {}
        self._unsent: list[Job] = []
        self._driver = Driver(self)
        for index, spec in enumerate(scenario.models):
            name, rate = f"{spec.server}-{index}", 8.0 if spec.server == "vllm" else draw(1, 3)
            model = self._models[name] = Instance(name, spec, rate, draw(0.5, 1.5), spec.size * draw(0.9, 1.1))
            if spec.preloaded:
                model.state, model.weights, model.placed, model.loads = "ready", spec.size, spec.size, 1
                model.scanned = "ready", spec.size
                self._free -= spec.size
            for number, client in enumerate(spec.clients):
                self._plan(name, client, dice(seed, name, number), client.start)

    def run(self, make_driver: Callable[[Machine], Driver]) -> "World":
        self._driver = make_driver(self)
        while self.now < RUN_S:
            self.now += TICK_S
            self._run_programs()
            for model in self._models.values():
                if self.now % SCAN_S == 0 or model.scanned[0] != model.state:
                    model.scanned = model.state, model.held
            self._driver.tick()
            self._time_out()
            self._send()
            for model in self._models.values():
                self._run_model(model)
            if self._free < -SPILL:
                self.tally["spill_ticks"] += 1
        unserved = self._unsent + [job for model in self._models.values() for job in model.queue]
        self.waits += [self.now - job.asked for job in unserved]
        self.tally["starved"] = sum(wait > STARVED_S for wait in self.waits)
        return self

    def instances(self) -> dict[str, Instance]:
        """Returns the truth about each model, which is for the scores and not for a driver."""
        return self._models

    # What a driver may call.

    def counters(self) -> Counters:
        on_host = sum(size for program, size in self._programs.items() if program.on_host)
        on_host += self.gpu.base + self._noise if self.gpu.kind == "halo" else 0.0
        free = max(0.0, self._free)
        return Counters(free, max(0.0, self.gpu.total - free - on_host), max(0.0, -self._free))

    def models(self) -> list[Seen]:
        return [self._show(model) for model in self._models.values()]

    def ask_busy(self, name: str) -> bool | None:
        model = self._models[name]
        return None if model.spec.server == "ollama" else bool(model.running or model.queue)

    def unload(self, name: str) -> None:
        model = self._models[name]
        if model.state == "ready" and not model.draining:
            self.tally["evictions"] += 1
            model.draining = True
            if model.spec.server == "llama.cpp" or not model.running:
                self._stop(model)

    def wake(self, name: str) -> None:
        self._models[name].woken = self._models[name].state == "absent"

    def is_waking(self, name: str) -> bool:
        return self._models[name].woken or self._models[name].state == "loading"

    def turn_away(self, request: Request) -> None:
        self.tally["turned_away"] += 1
        next(job for job in self._unsent if job.request is request).was_turned_away = True

    def _show(self, model: Instance) -> Seen:
        spec, held = model.spec, model.scanned[1]
        on_cpu = spec.size - model.placed if spec.server == "ollama" and model.state == "ready" else 0.0
        busy = None if spec.server in ("ollama", "llama.cpp") else bool(model.running or model.queue)
        uses = None if spec.server == "llama.cpp" else model.uses
        rule = spec.pinned, spec.priority, spec.warm
        return Seen(model.name, spec.server, model.state, held, on_cpu, model.estimate, busy, uses, *rule)

    # Memory.

    def _take(self, size: float) -> bool:
        if size > max(0.0, self._free) and self.gpu.kind != "amd":
            self.tally["oom"] += 1
            return False
        self._free -= size
        return True

    def _run_programs(self) -> None:
        if self.now >= self._noise_until:
            step = min(self._draw(0, self.gpu.noise) - self._noise, max(0.0, self._free))
            self._free, self._noise = self._free - step, self._noise + step
            self._noise_until = self.now + self._draw(5, 90)
        for program, size in list(self._programs.items()):
            chunks = max(0.0, self.now - program.start) * program.rate // program.chunk
            wanted = min(program.size, chunks * program.chunk)
            if self.now < program.end and self._take(wanted - size):
                self._programs[program] = wanted
            else:
                self._free += self._programs.pop(program)

    # Requests.

    def _plan(self, name: str, client: Client, draw: Draw, at: float) -> None:
        if at < client.end:
            self.jobs.append(Job(Request(name, at), client, draw, draw(*client.work), asked=at))
            self._enqueue(self.jobs[-1])

    def _enqueue(self, job: Job) -> None:
        self._unsent.append(job)
        self._unsent.sort(key=lambda each: each.request.arrived)

    def _time_out(self) -> None:
        """Lets each client that has waited too long hang up, and try again or give up."""
        for queue in (self._unsent, *(model.queue for model in self._models.values())):
            for job in list(queue):
                if job.client.timeout is None or self.now - job.request.arrived < job.client.timeout:
                    continue
                queue.remove(job)
                self._driver.abandoned(job.request)
                job.timeouts += 1
                if job.timeouts < job.client.tries:
                    job.request = Request(job.request.model, self.now + RETRY_S)
                    self._enqueue(job)
                else:
                    self._close(job, "given_up")

    def _send(self) -> None:
        for job in [job for job in self._unsent if job.request.arrived <= self.now]:
            is_admitted = self._driver.admit(job.request)
            job.found = job.found or {name: model.state for name, model in self._models.items()}
            if is_admitted:
                self._unsent.remove(job)
                self._models[job.request.model].queue.append(job)
            else:
                self.tally["held"] += 1

    def _end(self, jobs: list[Job], outcome: str) -> None:
        for job in jobs:
            if outcome == "served":
                self.tally["delay_ms"] += round(1000 * max(0.0, self.now - job.asked - job.work))
            self._driver.finished(job.request)
            self._close(job, outcome)

    def _close(self, job: Job, outcome: str) -> None:
        self.tally[outcome] += 1
        job.outcome = outcome
        job.ended = self.now
        self._plan(job.request.model, job.client, job.draw, self.now + job.draw(*job.client.pause))

    # Servers.

    def _run_model(self, model: Instance) -> None:
        spec = model.spec
        if model.state == "leaving" and self.now >= model.since + model.release_s:
            self._free += model.held
            model.state, model.weights, model.extra = "absent", 0.0, 0.0
        if model.state == "absent" and (model.woken or (model.queue and (spec.server != "vllm" or spec.client_wakes))):
            self._begin_load(model)
        job_starts = spec.server == "comfyui" and model.state == "ready" and model.queue and not model.running
        if job_starts and model.placed < spec.size and self._free - RESERVE - spec.grows > 1:
            self._begin_load(model)  # it takes what it now can
        if model.state == "loading":
            self._load(model)
        if model.state == "ready":
            self._serve(model)

    def _begin_load(self, model: Instance) -> None:
        spec, kind = model.spec, self.gpu.kind
        adapts = spec.server in ("ollama", "comfyui")
        room = self._free + model.weights - (RESERVE + spec.grows if adapts else 0.0)
        own = [each for each in self._models.values() if each.spec.server == "ollama" and each.state != "absent"]
        if spec.server == "ollama" and room < spec.size and own:  # it makes room among its own models, in turn
            if not any(each.draining or each.state != "ready" for each in own):
                min(own, key=lambda each: (bool(each.running), each.since)).draining = True
            return
        model.woken = False
        offloads = adapts and kind != "halo"
        refuses = not offloads and (kind == "nvidia" or spec.server in ("ollama", "vllm"))
        if room < spec.size and (offloads or refuses):
            self._fell_short(model, spec.size - room)
            if refuses:
                jobs, model.queue = model.queue, []
                self._end(jobs, "refused")
                return
        self.tally["reloads"] += model.loads > 0 and model.state == "absent"
        model.state, model.read = "loading", model.weights
        model.placed = max(0.0, min(spec.size, room)) if offloads else spec.size

    def _load(self, model: Instance) -> None:
        model.read += model.rate * TICK_S
        step = min(model.read, model.placed) - model.weights
        if not self._take(step):
            self._fell_short(model, model.placed - model.weights - self._free)
            jobs, model.queue = model.queue, []
            self._end(jobs, "refused")
            self._stop(model)
            return
        model.weights += step
        if model.read >= model.spec.size:
            model.state, model.since, model.loads = "ready", self.now, model.loads + 1
            if self._free < -SPILL and model.placed == model.spec.size:
                self._fell_short(model, -self._free)

    def _fell_short(self, model: Instance, missing: float) -> None:
        self.tally["short"] += 1
        idle = (each for each in self._models.values() if each is not model and (each.idle or each.state == "leaving"))
        self.tally["short_idle"] += sum(each.held for each in idle) >= missing

    def _serve(self, model: Instance) -> None:
        spec = model.spec
        if model.queue and not model.draining:
            self.waits += [self.now - job.asked for job in model.queue]
            for job in model.queue:
                job.started = self.now
            model.running, model.queue = model.running + model.queue, []
        if not model.running:
            if model.draining or self.now - model.since > spec.keep_alive:
                self._stop(model)
            return
        off_gpu = 1 - model.placed / spec.size + max(0.0, -self._free) / self.gpu.total
        progress = TICK_S / (1 + SLOWDOWN.get(spec.server, 8.0) * off_gpu)
        for job in model.running:
            job.done += progress
        if spec.server == "comfyui":
            extra = spec.grows * any(job.done > job.work * 2 / 3 for job in model.running)
        else:
            extra = min(spec.grows, model.extra + spec.grows * progress / 40)
        if not self._take(extra - model.extra):
            self._stop(model)
            return
        model.extra, model.since = extra, self.now
        if ended := [job for job in model.running if job.done >= job.work]:
            model.running, model.uses = [job for job in model.running if job not in ended], model.uses + len(ended)
            self._end(ended, "served")
            if not model.running and (spec.shrinks or spec.server == "comfyui"):
                self._free, model.extra = self._free + model.extra, 0.0

    def _stop(self, model: Instance) -> None:
        jobs, model.running = model.running, []
        model.state, model.since, model.draining = "leaving", self.now, False
        self._end(jobs, "cut")
