"""The pure policy on a simulated machine, in simulated time. It plays the loop's part, a second at a time."""

from msgspec import structs

from tests.support.machines import APU, DGPU
from vrammon.policy.planner import Planner
from vrammon.policy.pressure import measure
from vrammon.settings import Settings
from vrammon.values.hardware import Card, Host, Pool, Reading
from vrammon.values.models import Listed, Traits
from vrammon.values.text import GIB

SERVER = "server"


class World:
    """Sizes are in GiB. The APU has `ram` for GTT and everything else; the discrete card has `vram`."""

    def __init__(self, *, vram=24, ram=None, settings=None, reclaim=0, **traits):
        self.vram, self.ram, self.reclaim = vram, ram, reclaim
        self.cards = tuple(
            Card(id=gpu, vendor="amd", name=gpu, unified=gpu == APU) for gpu, size in ((DGPU, vram), (APU, ram)) if size
        )
        self.settings = Settings.from_dict({"servers": [{"kind": "ollama", "name": SERVER}]} | (settings or {}))
        self.traits = Traits(name=SERVER, kind="ollama", **traits)
        self.models, self.others = {}, {}
        self.host_hog, self.spilled, self.frees, self.blind, self.answers = 0, 0, True, False, True
        self.now, self.evicted, self.levels, self.stalls = 1000.0, [], [], 0
        self.planner = Planner(self.settings, self.now)
        self.gpu = self.cards[0].id

    def load(self, name, size, **fields):
        self.models[name] = Listed(name, int(size * GIB), **fields)

    def change(self, name, **fields):
        self.models[name] = structs.replace(self.models[name], **fields)

    def take(self, user, size, gpu=None):
        self.others[gpu or self.gpu, user] = size

    def restart(self):
        saved = self.planner.to_save("boot")
        self.planner = Planner(self.settings, self.now)
        self.planner.resume(saved, self.now)

    def run(self, seconds):
        for _ in range(seconds):
            self.look()
            for card in self.cards:
                if victim := self.planner.decide(card.id, self.now).victim:
                    self.evict(victim, card.id)
        return self

    def look(self):
        self.now += 0.5
        self.planner.see_models(self.traits, list(self.models.values()) if self.answers else None, self.now)
        self.now += 0.5
        host = self._host()
        gpus = [measure(self._reading(card), host, self.settings) for card in self.cards]
        changes = self.planner.see_gpus(self.cards, gpus, self.now)
        self.levels += [self.planner.watches[change.gpu].level for change in changes]

    def evict(self, victim, gpu):
        self.evicted.append(victim.name)
        if self.settings.eviction.dry_run:
            self.planner.rehearse(victim, gpu, self.now)
            return
        settlement = self.planner.begin(victim, gpu, self.now)
        size = self.models.pop(victim.name).size / GIB
        if not self.frees:
            self.take(("leak", len(self.evicted)), size)
        elif self.reclaim is None:  # an older kernel keeps the pages in its pool
            self.host_hog += size
        self.look()
        settlement.see(self.planner.watches[gpu].gpu)
        self.stalls += self.planner.finish(victim, settlement, self.now, accepted=True, left=True)

    def reasons(self, gpu=None):
        decision = self.planner.decide(gpu or self.gpu, self.now)
        waiting = {model.name: decision.hold and decision.hold.reason for model in decision.queue}
        return waiting | {model.name: hold.reason for model, hold in decision.staying}

    def _used(self, gpu):
        models = sum(model.size for model in self.models.values() if gpu == self.gpu and model.device == "gpu")
        return int(models + GIB * sum(size for (where, _), size in self.others.items() if where == gpu))

    def _host(self):
        on_cpu = sum(model.size for model in self.models.values() if model.device == "cpu")
        total = int((self.ram or 64) * GIB)
        left = max(0, int(total - self._used(APU) - on_cpu - self.host_hog * GIB))
        return Host(total=total, available=left, gpu_reclaim=self.reclaim)

    def _reading(self, card):
        used = None if self.blind else self._used(card.id)
        if card.unified:
            return Reading(card=card, at=self.now, vram=Pool(0, GIB // 2), gtt=Pool(used, int(2 * self.ram * GIB)))
        return Reading(
            card=card, at=self.now, vram=Pool(used, int(self.vram * GIB)), gtt=Pool(int(self.spilled * GIB), 32 * GIB)
        )
