"""A server whose list is written by the test, and whose memory follows that list at once."""

from msgspec import structs

from tests.support.world.server import Server
from vrammon.values.models import Listed, Listing, Load, Use
from vrammon.values.text import GIB

POLL_S = 0.1


class ScriptedServer(Server):
    return_s = None  # A client loads an unloaded model again after this long.
    frees = True  # Whether an unload gives the memory back.

    def __init__(self, world, traits):
        super().__init__(world, traits)
        self.models = {}
        self.requests = {}  # How many are running, by model.
        self._gpus = {}  # Where each model is.
        self.asleep = None

    def load(self, name, size, on=None, **fields):
        self.models[name] = Listed(name, int(size * GIB), **fields)
        self._gpus[name] = on or [self.world.gpu]
        self.world.drain_pool(size)

    def change(self, name, **fields):
        if name in self.models:
            self.models[name] = structs.replace(self.models[name], **fields)

    def bytes_of(self, name, gpu):
        model = self.models[name]
        if model.device != "gpu" or gpu not in self._gpus[name]:
            return 0
        return int(model.size + self.world.extra.get(name, 0) * GIB) // len(self._gpus[name])

    def bytes_on(self, gpu):
        return sum(self.bytes_of(name, gpu) for name in self.models)

    def bytes_on_cpu(self):
        return sum(model.size for model in self.models.values() if model.device == "cpu")

    def listing(self, wanted):
        return Listing(tuple(self.models.values()), dict(self.failed))

    def is_busy(self, name):
        return bool(self.requests.get(name))

    def use_of(self, name, options, keep_alive_s):
        return Use(name, options, keep_alive_s=keep_alive_s)

    def examine(self, use):
        if use.model not in self.sizes:
            return None
        estimate = self.estimates.get(use.model, self.sizes[use.model])
        return Load(use.model, estimate and int(estimate * GIB))

    def serve(self, ticket):
        name = ticket.use.model
        if name not in self.models:
            if name not in self.sizes or self.sizes[name] > self.world.free():
                self.world.fail(ticket)
                return
            self.load(name, self.sizes[name], loading=True, loads=0, busy=None)
            self.world.after(self.load_s, lambda: self.change(name, loading=False, loads=1))
        if self.models[name].loading:
            self.world.after(POLL_S, lambda: self.serve(ticket))
            return

        def finish():
            self.requests[name] -= 1
            self.world.finish(ticket, "served" if name in self.models else "cut")

        self.requests[name] = self.requests.get(name, 0) + 1
        self.world.after(ticket.work_s, finish)

    def unload(self, name):
        if name not in self.models:
            return
        if self.is_busy(name) and self.traits.drains:
            self.change(name, busy=True)
            self.world.after(POLL_S, lambda: self.unload(name))
            return
        model = self.models.pop(name)
        self.asleep = structs.replace(model, busy=model.busy and None)
        self.world.extra.pop(name, None)
        if not self.frees:
            self.world.take(("leak", len(self.world.unloads)), model.size / GIB)
        if self.world.reclaim is None:  # An older kernel keeps the pages in its pool.
            self.world.pooled += model.size / GIB
        if self.return_s is not None:
            again = structs.replace(self.asleep, activity=self.world.now)
            self.world.after(self.return_s, lambda: self.models.setdefault(name, again))

    def restore(self, name):
        model = self.asleep or Listed(name, int(self.sizes[name] * GIB))
        self.models[model.name] = model
        self._gpus.setdefault(model.name, [self.world.gpu])
