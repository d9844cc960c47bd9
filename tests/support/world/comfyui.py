"""A server that queues its jobs as ComfyUI does."""

from functools import partial

from tests.support.world.lifelike import LifelikeServer
from vrammon.servers.comfyui import LEFTOVER_BYTES, ComfyUi
from vrammon.values.models import Listed, Listing, Load, Use
from vrammon.values.text import GIB

PEAK_FROM = 0.5  # The share of a job's work after which its memory jumps to the peak.
PEAK_UNTIL = 0.9  # The share after which it is back at the weights.


class ComfyServer(LifelikeServer):
    """`sizes` has, for each workflow, the GiB of its weights and of its peak. It uses the first of its GPUs."""

    adapter = ComfyUi
    declared = (("gpu_choice", "fixed"), ("drops", "never"))
    listed_share = 0.5  # On NVIDIA, PyTorch's figure leaves the weights out.
    needs = None  # The GiB that the settings give as its `needs`.

    def __init__(self, world, traits):
        super().__init__(world, traits)
        self.gpus = self.gpus[:1]
        self.runner = self._start_runner(traits.name)  # Its `running` is the queue, and the first job is under way.
        self.runner.is_ready = True
        self._jobs_done = 0  # Since it was last freed.
        self._must_free = False
        self._measured = set()  # The workflows that have ended well, and left the queue empty, since the last failure.

    def use_of(self, workflow, options, keep_alive_s):
        return Use(self.runner.name, workflow)

    def size_bytes(self, use):
        _, peak = self.sizes[use.options]
        return int(peak * GIB)

    def need_bytes(self, use):
        """A workflow has no estimate, so a gate may give it the whole GPU until it has been seen to run."""
        if self.needs is not None:
            return int(self.needs * GIB)
        if use.options not in self._measured:
            return self.world.capacity_bytes(self.gpus[0])
        return max(int(peak * GIB) for _, peak in self.sizes.values())  # Its peaks cannot always be told apart.

    def is_served_by(self, runner, use):
        return False

    def examine(self, use):
        estimate = self.estimates.get(use.options)
        return Load(self.runner.name, estimate and int(estimate * GIB), variant=use.options)

    def listing(self, wanted):
        size = int(sum(self.runner.held.values()) * self.listed_share)
        shown = size if size >= LEFTOVER_BYTES else None
        is_busy = bool(self.runner.running)
        model = Listed(self.runner.name, shown, busy=is_busy, loads=self._jobs_done, doubtful=not (shown or is_busy))
        return Listing((model,), dict(self.failed))

    def serve(self, ticket):
        self.runner.running.append(ticket)
        self.world.finish(ticket, "queued")
        if len(self.runner.running) == 1:
            self._start_job()

    def hang_up(self, ticket):
        """A job that was queued is carried out, whatever becomes of its client."""

    def unload(self, name):
        """It frees its memory between two jobs."""
        self._must_free = True
        if not self.runner.running:
            self._free()

    def _free(self):
        self._hold(self.runner, {})
        self._must_free = False
        self._jobs_done = 0
        self.runner.options = None

    def _start_job(self):
        ticket = self.runner.running[0]
        weights, peak = self.sizes[ticket.use.options]
        self._begin_attempt(self.runner, ticket, {self.gpus[0]: self.size_bytes(ticket.use)})
        has_weights = self.runner.options == ticket.use.options
        load_s = 0 if has_weights else self.load_s
        steps = [] if has_weights else [(delay_s, weights * share) for delay_s, share in self._ramp()]
        steps.append((load_s + ticket.work_s * PEAK_FROM, peak))
        steps.append((load_s + ticket.work_s * PEAK_UNTIL, weights))
        self.runner.options = ticket.use.options
        for delay_s, size in steps:
            self.world.after(delay_s, partial(self._resize, ticket, size))
        self.world.after(load_s + ticket.work_s, partial(self._end_job, ticket, "served"))

    def _resize(self, ticket, size):
        if ticket in self.runner.running and not self._hold(self.runner, {self.gpus[0]: int(size * GIB)}):
            self._must_free = True  # It unloads every model after it has run out of memory.
            self._end_job(ticket, "failed")

    def _end_job(self, ticket, outcome):
        if ticket not in self.runner.running:
            return
        ticket.outcome = outcome
        self._end_request(self.runner, ticket)
        self._end_attempt(self.runner, "whole" if outcome == "served" else "failed")
        self.failed = {} if outcome == "served" else {self.runner.name: f"job {ticket.number}"}
        self._jobs_done += 1
        if outcome == "failed":
            self._measured.clear()
        elif not self.runner.running:
            self._measured.add(ticket.use.options)
        if self._must_free:
            self._free()
        if self.runner.running:
            self._start_job()
