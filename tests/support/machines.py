"""Simulated machines."""

import json
import sys
import threading
from pathlib import Path

from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB

DGPU, DGPU2, APU = "0000:03:00.0", "0000:07:00.0", "0000:c5:00.0"
RTX, RTX2 = "0000:01:00.0", "0000:3b:00.0"
HOSTILE = '<img src=x onerror="window.pwned=1">[bold red]\x1b[31m\'"\\\n$(id)'


def gib(*sizes):
    return tuple(size * GIB for size in sizes)


def add_discrete(machine, gpu=DGPU, used=0, size=24, **more):
    machine.add_amd(gpu, 0x744C, 110000, gib(used, size), gib(0, 32), **more)


def add_halo(machine, vram=(1.98, 2), gtt=(0, 124), host=(125, 120), offered=0, **meminfo):
    machine.add_amd(APU, 0x1586, 110501, gib(*vram), gib(*gtt), offered=offered * GIB)
    machine.set_host(*gib(*host), **{name: size * GIB for name, size in meminfo.items()})


def add_arc(machine, gpu=DGPU, used=0, size=12, driver="xe"):
    """Returns its render node. With no size, the dmem cgroup does not list it."""
    node = f"renderD{192 + len(list(machine.root.glob('sys/class/drm/*')))}"
    for path in (f"dev/dri/{node}", f"{device_folder(gpu)}/drm/{node}/dev"):
        machine.put(path, "")
    machine.link(f"sys/class/drm/{node}/device", str(machine.root / device_folder(gpu)))
    for name, figure in (("capacity", size), ("current", used)) if size else ():
        file = machine.root / f"sys/fs/cgroup/dmem.{name}"
        others = [line for line in file.read_text().splitlines() if gpu not in line] if file.exists() else []
        machine.put(f"sys/fs/cgroup/dmem.{name}", "\n".join([*others, f"drm/{gpu}/vram0 {int(figure * GIB)}"]))
    machine.add_function(gpu, 0x8086, 0xE20B, driver)
    return node


def add_zfs(machine, size):
    machine.put("proc/spl/kstat/zfs/arcstats", f"name type data\nc_max 4 {64 * GIB}\nsize    4    {int(size * GIB)}")


class Card:
    """A discrete card whose counter is the sum of what its users hold."""

    def __init__(self, machine, gpu=DGPU, size=24):
        self.machine, self.id, self.held, self._lock = machine, gpu, {}, threading.Lock()
        add_discrete(machine, gpu, size=size)

    def hold(self, user, size):
        with self._lock:
            self.held[user] = size * GIB
            self.machine.set_used(self.id, "vram", sum(self.held.values()))


class NvidiaSmi:
    """Puts a stand-in for nvidia-smi on PATH, and NVIDIA cards on the machine."""

    def __init__(self, machine):
        self.machine, self.folder = machine, machine.root.parent / "bin"
        self.state = {"cards": {}, "mode": "fine"}
        self.install()
        self._save()

    def install(self):
        self.folder.mkdir(exist_ok=True)
        draft = self.folder / "draft"
        draft.write_text(f"#!{sys.executable} -IS\n" + Path(__file__).with_name("fake_nvidia_smi.py").read_text())
        draft.chmod(0o755)
        draft.rename(self.folder / "nvidia-smi")

    def add(self, gpu=RTX, memory=(16376, 434, 1474), name="NVIDIA GeForce RTX 4080", device=0x2702, **more):
        """`memory` is total, reserved and used, in MiB. A `hidden` card is one that a container was not given."""
        if not more.get("hidden"):
            self.machine.put(f"dev/nvidia{len(self.state['cards'])}", "")
        self.state["cards"][gpu] = {"memory": memory, "name": name, **more}
        self._save()
        self.machine.add_function(gpu, 0x10DE, device, "nvidia")
        return self

    def change(self, gpu=RTX, **fields):
        self.state["cards"][gpu].update(fields)
        self._save()

    def behave(self, mode="fine", **quirks):
        self.state |= {"mode": mode, **quirks}
        self._save()

    def set_power(self, status, gpu=RTX, runtime_d3="Enabled (fine-grained)"):
        self.machine.put(f"proc/driver/nvidia/gpus/{gpu}/power", f"Runtime D3 status:          {runtime_d3}")
        self.machine.set_power(gpu, status)

    def calls(self, containing=""):
        """The pid and the arguments of each start."""
        log = self.folder / "calls"
        lines = log.read_text().splitlines() if log.exists() else []
        return [(int(line.split()[0]), line) for line in lines if containing in line]

    def _save(self):
        (self.folder / "state.new").write_text(json.dumps(self.state))
        (self.folder / "state.new").rename(self.folder / "state.json")
