"""The memory of a simulated machine: who really holds it, and what the counters and a process scan show of that."""

from tests.support.machines import APU, DGPU, DGPU2
from tests.support.world.clock import Clock
from vrammon.values.hardware import Card, Held, Host, Pool, Process, Reading, Sample
from vrammon.values.text import GIB


class Machine(Clock):
    """Tests give sizes in GiB. The APU has `ram` for GTT and everything else, and each discrete card has `vram`."""

    def __init__(self, *, vram, ram, cards, reclaim, visible):
        super().__init__()
        self.vram = vram
        self.ram = ram
        self.reclaim = reclaim
        self.visible = visible  # Whether a scan finds the processes of the lifelike servers.
        gpus = [*(DGPU, DGPU2)[: cards * bool(vram)], *[APU] * bool(ram)]
        self.cards = tuple(Card(id=gpu, vendor="amd", name=gpu, unified=gpu == APU) for gpu in gpus)
        self.gpu = gpus[0]
        self.servers = {}
        self.others = {}  # GiB that other programs hold, by GPU and name.
        self.extra = {}  # GiB that a scripted model holds beyond its listed size, by name.
        self.processes = {}  # The fields of each process that `show` has made visible, by name.
        self.host_hog = 0  # GiB of host RAM that are in use off the GPUs.
        self.pooled = 0  # GiB that an older kernel keeps in its page pool.
        self.spilled = 0  # GiB of GTT that a discrete card uses.
        self.blind = False  # The counters cannot be read.
        self.release_s = 0  # How long the driver keeps the memory that a lifelike server has freed.
        self.others_log = []  # The time, the GPU and the growth in bytes of each change in `others`.
        self.release_log = []  # The time, the GPU, the bytes and the model of each free by a lifelike server.
        self._unreleased = dict.fromkeys(gpus, 0)

    def take(self, user, size, gpu=None):
        """Sets what another program holds."""
        key = (gpu or self.gpu, user)
        growth = size - self.others.get(key, 0)
        self.drain_pool(growth)
        self.others[key] = size
        self.others_log.append((self.now, key[0], int(growth * GIB)))

    def show(self, user, pid, **fields):
        """Lets a scan find the process of this program or scripted model."""
        self.processes[user] = {"pid": pid, "name": user} | fields

    def free(self, gpu=None):
        return self.free_bytes(gpu or self.gpu) / GIB

    def capacity_bytes(self, gpu):
        return int((self.ram if gpu == APU else self.vram) * GIB)

    def free_bytes(self, gpu):
        return self.capacity_bytes(gpu) - self.used_bytes(gpu)

    def used_bytes(self, gpu):
        of_servers = sum(server.bytes_on(gpu) for server in self.servers.values())
        return of_servers + self.others_bytes(gpu) + self._unreleased[gpu]

    def others_bytes(self, gpu):
        return int(GIB * sum(size for (where, _), size in self.others.items() if where == gpu))

    def drain_pool(self, size):
        """New allocations come out of the page pool first."""
        self.pooled = max(0, self.pooled - max(0, size))

    def release(self, model, gpu, size_bytes):
        """Keeps freed memory in use, and in no process, for `release_s`."""
        self.release_log.append((self.now, gpu, size_bytes, model))
        if not self.release_s:
            return

        def release():
            self._unreleased[gpu] -= size_bytes

        self._unreleased[gpu] += size_bytes
        self.after(self.release_s, release)

    def sample(self):
        return Sample(self.cards, tuple(map(self.reading, self.cards)), self._host())

    def reading(self, card):
        used = None if self.blind else self.used_bytes(card.id)
        if card.unified:
            return Reading(card=card, at=self.now, vram=Pool(0, GIB // 2), gtt=Pool(used, int(2 * self.ram * GIB)))
        size = self.capacity_bytes(card.id)
        in_gtt = int(self.spilled * GIB) + max(0, (used or 0) - size)
        return Reading(card=card, at=self.now, vram=Pool(used and min(used, size), size), gtt=Pool(in_gtt, 320 * GIB))

    def scan(self):
        """Returns the visible processes that hold GPU memory."""
        candidates = [(fields, self._held_by(user)) for user, fields in self.processes.items()]
        if self.visible:
            candidates += [process for server in self.servers.values() for process in server.processes()]
        found = []
        for fields, sizes in candidates:
            held = {gpu: Held(0, size) if gpu == APU else Held(size) for gpu, size in sizes.items() if size}
            if held:
                found.append(Process(held=held, **fields))
        return tuple(found)

    def _held_by(self, user):
        for server in self.servers.values():
            if user in server.models:
                return {card.id: server.bytes_of(user, card.id) for card in self.cards}
        return {card.id: int(self.others.get((card.id, user), 0) * GIB) for card in self.cards}

    def _host(self):
        total = int((self.ram or 64) * GIB)
        used = sum(server.bytes_on_cpu() for server in self.servers.values())
        used += int((self.host_hog + self.pooled) * GIB)
        if self.ram:
            used += self.used_bytes(APU)
        return Host(total=total, available=max(0, total - used), gpu_reclaim=self.reclaim)
