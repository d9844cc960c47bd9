"""Shows the pool to vrammon, as amdgpu's counters in a simulated /sys and its clients in a simulated /proc."""

import shutil
import threading

from tests.support.machines import DGPU, DGPU2, add_discrete
from vrammon.machine.drivers.amd import KFD_PROCESSES
from vrammon.simulation.machine import SimulatedMachine
from vrammon.values.text import GIB

# The plug-in gives the cards the same addresses.
ADDRESSES = (DGPU, DGPU2)
# These files of a process are the real ones.
PROCESS_FILES = ("comm", "cmdline", "stat", "status", "cgroup", "cwd", "environ", "exe", "root")
FIRST_DESCRIPTOR = 900
FIRST_RENDER_NODE = 128
FIRST_KFD_ID = 1001


class Sysfs:
    """Unless processes are `visible`, vrammon sees only the counters, as it does in a container."""

    def __init__(self, root, pool, gtt, visible):
        self.gpus = list(ADDRESSES[: len(pool.sizes)])
        self._tree = SimulatedMachine(root)
        self._pool = pool
        self._gtt = gtt
        self._visible = visible
        self._shown = {}
        self._gtt_shown = None
        self._lock = threading.Lock()
        for gpu, size in zip(self.gpus, pool.sizes, strict=True):
            add_discrete(self._tree, gpu, size=size / GIB)
        for name in ("net", "stat"):
            self._tree.link(f"proc/{name}", f"/proc/{name}")

    def show_server(self, pid):
        """Shows a process that holds nothing itself, so that vrammon can find it by its port."""
        if self._visible:
            self._tree.link(f"proc/{pid}", f"/proc/{pid}")

    def update(self):
        with self._lock:
            self._update_gtt()
            holders = self._pool.holders()
            if holders == self._shown:
                return
            for card, gpu in enumerate(self.gpus):
                self._tree.set_used(gpu, "vram", sum(sizes[card] for sizes in holders.values()))
            if self._visible == "kfd":
                self._update_kfd(holders)
            elif self._visible:
                self._update_processes(holders)
            self._shown = holders

    def _update_gtt(self):
        used = self._gtt.used()
        if used != self._gtt_shown:
            for gpu, size in zip(self.gpus, used, strict=True):
                self._tree.set_used(gpu, "gtt", size)
            self._gtt_shown = used

    def _update_kfd(self, holders):
        for pid in self._shown.keys() - holders.keys():
            shutil.rmtree(self._tree.root / f"{KFD_PROCESSES}/{pid}")
        for pid, sizes in holders.items():
            for card, size in enumerate(sizes):
                self._tree.put(f"{KFD_PROCESSES}/{pid}/vram_{FIRST_KFD_ID + card}", size)

    def _update_processes(self, holders):
        for pid in self._shown.keys() - holders.keys():
            shutil.rmtree(self._tree.root / f"proc/{pid}")
        for pid, sizes in holders.items():
            if sizes != self._shown.get(pid):
                self._write_fdinfo(pid, sizes)
            if pid not in self._shown:
                self._link_process(pid)

    def _link_process(self, pid):
        for name in PROCESS_FILES:
            self._tree.link(f"proc/{pid}/{name}", f"/proc/{pid}/{name}")
        for card in range(len(self.gpus)):
            self._tree.link(f"proc/{pid}/fd/{FIRST_DESCRIPTOR + card}", f"/dev/dri/renderD{FIRST_RENDER_NODE + card}")

    def _write_fdinfo(self, pid, sizes):
        for card, gpu in enumerate(self.gpus):
            fields = {
                "drm-driver": "amdgpu",
                "drm-client-id": f"{pid}{card}",
                "drm-pdev": gpu,
                "drm-memory-vram": f"{sizes[card] // 1024} KiB",
                "drm-memory-gtt": "0 KiB",
            }
            text = "\n".join(f"{name}:\t{value}" for name, value in fields.items())
            self._tree.put(f"proc/{pid}/fdinfo/{FIRST_DESCRIPTOR + card}", text)
