"""Facts about the machine's set-up that no reading needs, but that explain odd ones."""

import re
from typing import NamedTuple

from vrammon.machine import pci
from vrammon.machine.drivers import DRIVERS, kfd
from vrammon.machine.files import Files
from vrammon.values.text import GIB, size_text

PAGE_BYTES = 4096  # every AMD APU is x86-64
LARGE_CACHE_BYTES = 4 * GIB
MOUNT_TABLES = ("proc/self/mountinfo", "proc/mounts")
MEMINFO_MOUNT = " /proc/meminfo "
NUMA_NODES = "sys/devices/system/node"


class Facts(NamedTuple):
    kernel: str | None
    other_gpus: list[pci.Function]  # that vrammon cannot measure
    ttm_limit: int | None
    physical_ram: int | None  # by the NUMA nodes, which a container does not rewrite
    meminfo_is_mounted_over: bool
    hidden_kfd_nodes: int
    zfs_cache: int | None


def read_facts(files: Files) -> Facts:
    pages = files.number("sys/module/amdttm/parameters/pages_limit") or files.number(
        "sys/module/ttm/parameters/pages_limit"
    )
    nodes = "\n".join(files.text(f"{NUMA_NODES}/{node}/meminfo") or "" for node in files.listing(NUMA_NODES))
    return Facts(
        kernel=files.text("proc/sys/kernel/osrelease"),
        other_gpus=[
            function
            for function in pci.display_functions(files)
            if not any(driver.claims(function) for driver in DRIVERS.values())
        ],
        ttm_limit=pages * PAGE_BYTES if pages else None,
        physical_ram=sum(int(kib) * 1024 for kib in re.findall(r"MemTotal: *([0-9]{1,16}) kB", nodes)) or None,
        meminfo_is_mounted_over=any(MEMINFO_MOUNT in (files.text(table) or "") for table in MOUNT_TABLES),
        hidden_kfd_nodes=sum(files.text(f"{node}/properties") is None for node in kfd.node_folders(files)),
        zfs_cache=large_zfs_cache(files),
    )


def large_zfs_cache(files: Files) -> int | None:
    """It is not in MemAvailable, and how fast it shrinks is disputed. So it is named, and not counted."""
    size = re.search(r"^size +[0-9]+ +([0-9]{1,19})$", files.text("proc/spl/kstat/zfs/arcstats") or "", re.MULTILINE)
    return int(size[1]) if size and int(size[1]) >= LARGE_CACHE_BYTES else None


def zfs_advice(size: int) -> tuple[str, str]:
    problem = f"ZFS's cache holds {size_text(size)} of host RAM, which does not count as available."
    return problem, "Lower zfs_arc_max, in /sys/module/zfs/parameters and /etc/modprobe.d."
