"""A stand-in for PyTorch, whose tensors move the counters of a simulated machine. SIMULATED_GPUS describes that.

Like the real one it obeys its runtime's mask, takes a context first, and keeps freed memory until `empty_cache`.
"""

import fcntl
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from vrammon.simulation.machine import SimulatedMachine

__version__, uint8 = "stand-in", 1
MIB = 2**20
CONTEXT = 300 * MIB
WORLD = json.loads(os.environ["SIMULATED_GPUS"])
ROOT, VENDOR = Path(WORLD["root"]), WORLD["vendor"]
MASK = os.environ.get({"amd": "HIP_VISIBLE_DEVICES", "nvidia": "CUDA_VISIBLE_DEVICES"}.get(VENDOR, "ZE_AFFINITY_MASK"))
VISIBLE = [WORLD["gpus"][int(index)] for index in MASK.split(",")] if MASK and WORLD["obeys"] else WORLD["gpus"]

_sizes = {"in use": 0, "cached": 0}


class Machine(SimulatedMachine):
    def __init__(self):
        self.root = ROOT  # it is there already, and is not to be set up anew


class Tensor:
    def __init__(self, size):
        self.size = size
        _sizes["in use"] += size
        _sizes["cached"] = max(0, _sizes["cached"] - size)
        _publish()

    def __del__(self):
        _sizes["in use"] -= self.size
        _sizes["cached"] += self.size

    def fill_(self, _):
        return self


def ones(size, dtype, device):
    assert device == ("xpu" if VENDOR == "intel" else "cuda")
    return Tensor(int(size * dtype * WORLD["scale"]))


def _empty_cache():
    _sizes["cached"] = 0
    _publish()


def _publish():
    machine, pid, gpu = Machine(), os.getpid(), VISIBLE[0]
    own = CONTEXT + sum(_sizes.values())
    with (ROOT / "tensors").open("a+") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        print(pid, own, file=ledger)
        ledger.seek(0)
        held = {int(each): int(size) for each, size in map(str.split, ledger)}
        total, pools = sum(held.values()), (0, own) if WORLD["apu"] else (own, 0)
        machine.add_process(pid, "python", {gpu: pools} if VENDOR == "amd" else {}, arguments=sys.argv)
        if VENDOR == "amd":
            machine.set_used(gpu, "gtt" if WORLD["apu"] else "vram", total)
            machine.set_host(2**36, 2**35 - total)
        elif VENDOR == "intel":
            machine.put(f"proc/{pid}/fdinfo/3", f"drm-pdev: {gpu}\ndrm-client-id: {pid}\ndrm-resident-vram0: {own}")
            machine.link(f"proc/{pid}/fd/3", "/dev/dri/renderD192")
            lines = (f"drm/{each}/vram0 {total * (each == gpu)}" for each in WORLD["gpus"])
            machine.put("sys/fs/cgroup/dmem.current", "\n".join(lines))
        else:
            state = json.loads((ROOT / "../bin/state.json").read_text())
            state["cards"][gpu]["memory"][2] = total // MIB
            state["cards"][gpu]["apps"] = [(each, "python", size // MIB) for each, size in held.items()]
            machine.put("../bin/state.json", json.dumps(state))


def _runtime(is_available):
    return SimpleNamespace(
        is_available=lambda: is_available and bool(VISIBLE),
        device_count=lambda: len(VISIBLE),
        get_device_properties=lambda _: SimpleNamespace(total_memory=WORLD["total"]),
        synchronize=lambda: None,
        empty_cache=_empty_cache,
    )


cuda, xpu = _runtime(VENDOR != "intel"), _runtime(VENDOR == "intel")
version = SimpleNamespace(hip="0" if VENDOR == "amd" else None, cuda="0" if VENDOR == "nvidia" else None)
