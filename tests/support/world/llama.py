"""A server that behaves as llama.cpp's router does."""

from tests.support.world.lifelike import LifelikeServer, spread
from vrammon.servers.llamacpp import LlamaCpp
from vrammon.values.models import Listed, Listing, Load, Use
from vrammon.values.text import MIB

WEIGHTS_SHARE = 0.7  # Its list shows a model's weights, and not its context.
WITH_FIT = {"spills": True, "hides_spills": True, "reserve": 1024 * MIB}  # Its traits under `--fit on`.


class LlamaServer(LifelikeServer):
    """It fails a load that lacks room, unless it has the traits `WITH_FIT`. It never drops a model by itself."""

    adapter = LlamaCpp
    declared = (
        ("spills", False),
        ("hides_spills", False),
        ("reserve", 256 * MIB),
        ("gpu_choice", "split"),
        ("drops", "never"),
    )

    def use_of(self, name, options, keep_alive_s):
        return Use(name)

    def examine(self, use):
        if use.model not in self.sizes:
            return None
        return Load(use.model, self._estimate_bytes(use), variant="arguments")

    def listing(self, wanted):
        return Listing(tuple(self._listed(runner) for runner in self.models.values()), dict(self.failed))

    def serve(self, ticket):
        name = ticket.use.model
        if name not in self.sizes:
            self.world.finish(ticket, "failed")
            return
        runner = self.models.get(name) or self._start_loading(ticket)
        if runner.is_ready:
            self._answer(runner, ticket)
        else:
            runner.waiting.append(ticket)

    def unload(self, name):
        if name in self.models:
            self._stop(self.models[name])

    def _start_loading(self, ticket):
        use = ticket.use
        size_bytes = self.size_bytes(use)
        room = self._room()
        on_gpus = min(size_bytes, sum(room.values())) if self.traits.spills else size_bytes
        self.failed.pop(use.model, None)
        runner = self._start_runner(use.model)
        self._load(runner, ticket, spread(on_gpus, room))
        return runner

    def _load_failed(self, runner):
        self.failed[runner.name] = str(runner.pid)
        super()._load_failed(runner)

    def _listed(self, runner):
        return Listed(
            runner.name,
            size=int(runner.attempt.size_bytes * WEIGHTS_SHARE) if runner.is_ready else None,
            busy=None,
            loading=not runner.is_ready,
            loads=int(runner.is_ready),
            port=runner.pid,
            variant="arguments",
        )
