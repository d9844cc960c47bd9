"""Writes the files of a simulated machine under a folder, for `--root`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from vrammon.values.text import GIB

KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
Usage = tuple[float, float]  # used and total, in bytes


class SimulatedMachine:
    def __init__(self, root: Path, *, kernel: str = "6.17.0") -> None:
        self.root = root
        self._nodes = 0
        self.put("proc/sys/kernel/osrelease", kernel)
        self.set_host(64 * GIB, 56 * GIB)

    def put(self, path: str, value: object) -> None:
        """Replaces the file in one step, as the kernel's files never read half written."""
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = self.root / f".draft-{os.getpid()}-{id(file)}"
        draft.write_text(f"{value}\n", encoding="utf-8")
        draft.replace(file)

    def link(self, path: str, target: str) -> None:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        (self.root / path).symlink_to(target)

    def set_host(self, total: float, available: float, **more: float) -> None:
        fields = {"MemTotal": total, "MemAvailable": available, **more}
        self.put("proc/meminfo", "\n".join(f"{name}: {int(size) // 1024:>12} kB" for name, size in fields.items()))

    def add_function(self, gpu: str, vendor: int, device: int, driver: str, pci_class: int = 0x030000) -> None:
        for name, value in (("vendor", vendor), ("device", device), ("class", pci_class)):
            self.put(f"{device_folder(gpu)}/{name}", hex(value))
        self.put(f"{device_folder(gpu)}/power/runtime_status", "active")
        self.bind(gpu, driver)

    def bind(self, gpu: str, driver: str) -> None:
        for earlier in self.root.glob(f"sys/bus/pci/drivers/*/{gpu}"):
            earlier.unlink()
        self.link(f"{device_folder(gpu)}/driver", f"../../drivers/{driver}")
        self.link(f"sys/bus/pci/drivers/{driver}/{gpu}", f"../../devices/{gpu}")

    def add_amd(
        self,
        gpu: str,
        device: int,
        gfx: int | None,
        vram: Usage | None,
        gtt: Usage,
        partitions: int = 1,
        offered: float | None = None,
    ) -> None:
        """`offered` is the size that KFD gives for each partition."""
        for pool, usage in (("vram", vram), ("gtt", gtt)):
            if usage:
                self.put(f"{device_folder(gpu)}/mem_info_{pool}_total", int(usage[1]))
                self.set_used(gpu, pool, usage[0])
        for partition in range(partitions if gfx else 0):
            self._add_kfd_node(gpu, device, gfx or 0, partition, partitions)
            if offered:
                self.put(f"{KFD_NODES}/{self._nodes}/mem_banks/0/properties", f"size_in_bytes {int(offered)}")
        self.add_function(gpu, 0x1002, device, "amdgpu")

    def set_power(self, gpu: str, status: str) -> None:
        self.put(f"{device_folder(gpu)}/power/control", "auto")
        self.put(f"{device_folder(gpu)}/power/runtime_status", status)

    def set_used(self, gpu: str, pool: str, size: float) -> None:
        self.put(f"{device_folder(gpu)}/mem_info_{pool}_used", int(size))

    def add_process(
        self,
        pid: int,
        name: str,
        held: Mapping[str, Usage] | None = None,
        *,
        arguments: Sequence[str] = (),
        parent: int = 1,
        cgroup: str = "/user.slice",
    ) -> None:
        """`held` gives its VRAM and GTT on each GPU."""
        self.put(f"proc/{pid}/comm", name)
        self.put(f"proc/{pid}/cmdline", "\0".join([name, *arguments, ""]))
        self.put(f"proc/{pid}/stat", f"{pid} ({name}) S {parent}{' 0' * 17} 100")
        self.put(f"proc/{pid}/cgroup", f"0::{cgroup}")
        for fd, (gpu, (vram, gtt)) in enumerate((held or {}).items(), 3):
            client = f"drm-driver:\tamdgpu\ndrm-pdev:\t{gpu}\ndrm-client-id:\t{pid}"
            self.put(
                f"proc/{pid}/fdinfo/{fd}", f"{client}\ndrm-resident-vram:\t{int(vram)}\ndrm-resident-gtt:\t{int(gtt)}"
            )
            self.link(f"proc/{pid}/fd/{fd}", "/dev/dri/renderD128")

    def end_process(self, pid: int) -> None:
        shutil.rmtree(self.root / f"proc/{pid}")

    def _add_kfd_node(self, gpu: str, device: int, gfx: int, partition: int, partitions: int) -> None:
        self.put(f"{KFD_NODES}/0/properties", "cpu_cores_count 16\nsimd_count 0")
        self._nodes += 1
        domain, bus, slot = (int(part, 16) for part in gpu[:-2].split(":"))
        properties = {
            "simd_count": 80 // partitions,
            "gfx_target_version": gfx,
            "device_id": device,
            "domain": domain,
            "location_id": bus << 8 | slot << 3 | partition,
            "drm_render_minor": 127 + self._nodes,
            "unique_id": 0xABC0000000000000 + (bus << 8),
        }
        self.put(
            f"{KFD_NODES}/{self._nodes}/properties", "\n".join(f"{key} {value}" for key, value in properties.items())
        )
        self.put(f"{KFD_NODES}/{self._nodes}/gpu_id", 1000 + self._nodes)
        self.put(f"dev/dri/renderD{127 + self._nodes}", "")
        self.put("dev/kfd", "")


def device_folder(gpu: str) -> str:
    return f"sys/bus/pci/devices/{gpu}"
