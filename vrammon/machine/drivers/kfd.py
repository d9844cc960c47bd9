"""KFD's topology: which chip each card is, and the devices that HIP makes of it."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from vrammon.machine.files import Files, whole_number
from vrammon.values.hardware import Partition

NODES = "sys/class/kfd/kfd/topology/nodes"
PROPERTY = re.compile(r"^(\w+) ([0-9]{1,20})$", re.MULTILINE)


class Chip(NamedTuple):
    gfx_version: int = 0
    kfd_ids: tuple[int, ...] = ()
    partitions: tuple[Partition, ...] = ()  # those that HIP can reach from here
    offered: int | None = None  # to ROCm, if it is in one piece


class _Node(NamedTuple):
    folder: str
    address: str
    properties: dict[str, int]

    @property
    def layout(self) -> tuple[int, int]:
        return self.properties.get("device_id", 0), self.properties["simd_count"]


def node_folders(files: Files) -> list[str]:
    """In HIP's order, which is numeric."""
    numbers = (whole_number(name) for name in files.listing(NODES))
    return [f"{NODES}/{number}" for number in sorted(number for number in numbers if number is not None)]


def read_chips(files: Files, addresses: Collection[str]) -> dict[str, Chip] | None:
    """By PCI address, or None on a machine without KFD."""
    folders = node_folders(files)
    if not folders:
        return None
    nodes = [node for folder in folders if (node := _read_node(files, folder, addresses))]
    shares = _shares(nodes)
    has_kfd, may_open_kfd = files.exists("dev/kfd"), files.permitted("dev/kfd")
    chips: dict[str, Chip] = {}
    ordinal = 0
    for node in nodes:
        size = _properties(files, f"{node.folder}/mem_banks/0").get("size_in_bytes") or None
        offered = size if shares[node.address] == 1 else None
        chip = chips.get(node.address, Chip(node.properties.get("gfx_target_version", 0), offered=offered))
        if kfd_id := files.number(f"{node.folder}/gpu_id"):
            chip = chip._replace(kfd_ids=(*chip.kfd_ids, kfd_id))
        # ROCR skips a node whose render device is missing, and numbers the rest anew (libhsakmt/src/topology.c).
        render_device = f"dev/dri/renderD{node.properties.get('drm_render_minor')}"
        if has_kfd and files.exists(render_device):
            unique_id = node.properties.get("unique_id")
            partition = Partition(
                ordinal,
                uuid=f"GPU-{unique_id:016x}" if unique_id else None,
                shares=shares[node.address],
                size=size,
                permitted=may_open_kfd and files.permitted(render_device),
            )
            chip = chip._replace(partitions=(*chip.partitions, partition))
            ordinal += 1
        chips[node.address] = chip
    return chips


def _properties(files: Files, folder: str) -> dict[str, int]:
    return {key: int(value) for key, value in PROPERTY.findall(files.text(f"{folder}/properties") or "")}


def _read_node(files: Files, folder: str, addresses: Collection[str]) -> _Node | None:
    """None for a CPU node, and for one that the device cgroup hides with EPERM (kfd_priv.h)."""
    properties = _properties(files, folder)
    if not properties.get("simd_count"):
        return None
    place = properties.get("location_id", 0)
    slot = f"{properties.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}"
    # A partition's number is ORed into the function bits (kfd_topology.c).
    address = f"{slot}.{place & 7}"
    return _Node(folder, address if address in addresses else f"{slot}.0", properties)


def _shares(nodes: list[_Node]) -> dict[str, int]:
    """Into how many parts each card is cut. One may show fewer nodes than its twins: eight CPX cards show 63."""
    per_card = Counter(node.address for node in nodes)
    most: dict[tuple[int, int], int] = {}
    for node in nodes:
        most[node.layout] = max(most.get(node.layout, 1), per_card[node.address])
    return {node.address: most[node.layout] for node in nodes}
