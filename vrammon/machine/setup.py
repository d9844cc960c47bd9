"""Facts about the machine's set-up that no reading needs, but that explain odd ones."""

import re
from typing import NamedTuple

from vrammon.machine import kfd, pci
from vrammon.machine.files import Files

PAGE_BYTES = 4096  # every AMD APU is x86-64
MOUNT_TABLES = ("proc/self/mountinfo", "proc/mounts")
MEMINFO_MOUNT = " /proc/meminfo "
NUMA_NODES = "sys/devices/system/node"


class Setup(NamedTuple):
    kernel: str | None
    other_gpus: list[pci.Function]  # that vrammon cannot measure
    ttm_limit: int | None
    physical_ram: int | None  # by the NUMA nodes, which a container does not rewrite
    meminfo_is_mounted_over: bool
    hidden_kfd_nodes: int


def read_setup(files: Files) -> Setup:
    pages = files.number("sys/module/amdttm/parameters/pages_limit") or files.number(
        "sys/module/ttm/parameters/pages_limit"
    )
    nodes = "\n".join(files.text(f"{NUMA_NODES}/{node}/meminfo") or "" for node in files.listing(NUMA_NODES))
    return Setup(
        kernel=files.text("proc/sys/kernel/osrelease"),
        other_gpus=[
            function
            for function in pci.display_functions(files)
            if function.vendor in (pci.AMD, pci.NVIDIA, pci.INTEL)
            and not (function.is_amd_gpu or function.is_nvidia_gpu)
        ],
        ttm_limit=pages * PAGE_BYTES if pages else None,
        physical_ram=sum(int(kib) * 1024 for kib in re.findall(r"MemTotal: *([0-9]{1,16}) kB", nodes)) or None,
        meminfo_is_mounted_over=any(MEMINFO_MOUNT in (files.text(table) or "") for table in MOUNT_TABLES),
        hidden_kfd_nodes=sum(files.text(f"{node}/properties") is None for node in kfd.node_folders(files)),
    )
