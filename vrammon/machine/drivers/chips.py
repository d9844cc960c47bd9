"""Which AMD chips are APUs.

From the kernel's amdkfd/kfd_device.c, amdgpu/amdgpu_discovery.c and its tables of chips, and LLVM's AMDGPUUsage.
The GC version is not the gfx number (GC 11.0.1 is an APU, gfx1101 is not), so each has its own table.
"""

import re
from typing import NamedTuple

from vrammon.machine.files import Files
from vrammon.machine.pci import DEVICES, Function

FIRST_KERNEL_WITH_BOARD_INFO = (6, 12)  # the oldest known to have it; 6.1 does not


class Apu(NamedTuple):
    name: str
    gfx_version: int
    gc_versions: tuple[str, ...] = ()
    device_ids: tuple[int, ...] = ()


APUS = (
    Apu("Kaveri", 70000, (), tuple(range(0x1304, 0x131E))),
    Apu("Carrizo", 80001, (), (0x9870, 0x9874, 0x9875, 0x9876, 0x9877)),
    Apu("Raven", 90002, ("9.1.0", "9.2.2"), (0x15DD, 0x15D8)),
    Apu("Renoir", 90012, ("9.3.0",), (0x1636, 0x1638, 0x164C, 0x15E7)),
    Apu("Cyan Skillfish", 100103, ("10.1.3", "10.1.4"), (0x13FE, 0x143F, 0x13DB, *range(0x13F9, 0x13FD))),
    Apu("Van Gogh", 100303, ("10.3.1",), (0x163F, 0x1435)),
    Apu("Rembrandt", 100305, ("10.3.3",), (0x1681, 0x164D)),
    Apu("Raphael", 100306, ("10.3.6",), (0x164E, 0x13C0)),
    Apu("Mendocino", 100306, ("10.3.7",), (0x1506,)),
    Apu("Phoenix", 110003, ("11.0.1", "11.0.4"), (0x15BF, 0x15C8, 0x1900, 0x1901)),
    Apu("Strix Point", 110500, ("11.5.0",), (0x150E,)),
    Apu("Strix Halo", 110501, ("11.5.1",), (0x1586,)),
    Apu("Krackan", 110502, ("11.5.2",), (0x1114,)),
    Apu("Krackan", 110503, ("11.5.3",), (0x1902,)),
    Apu("AMD APU", 110504, ("11.5.4", "11.5.6")),
    Apu("AMD APU", 110700, ("11.7.0",)),
    Apu("AMD APU", 110701, ("11.7.1",)),
    Apu("AMD APU", 110702),
)
APU_BY_GFX = {apu.gfx_version: apu.name for apu in reversed(APUS)}
APU_BY_GC = {version: apu.name for apu in APUS for version in apu.gc_versions}
APU_BY_DEVICE = {device: apu.name for apu in APUS for device in apu.device_ids} | {0x74A0: "Instinct MI300A"}

DISCRETE_GFX = frozenset(
    {70001, 80002, 80003, 90000, 90004, 90006, 90008, 90010, 90500, 100100, 100101, 100102}
    | {100300, 100301, 100302, 100304, 110000, 110001, 110002, 120000, 120001}
)
DISCRETE_GC = frozenset(
    {"9.0.1", "9.2.1", "9.4.0", "9.4.1", "9.4.2", "9.5.0", "10.1.1", "10.1.2", "10.1.10", "10.3.0", "10.3.2"}
    | {"10.3.4", "10.3.5", "11.0.0", "11.0.2", "11.0.3", "12.0.0", "12.0.1"}
)
MI300_GFX = frozenset({90400, 90401, 90402})  # the APU and the discrete cards share these


def gfx_name(version: int) -> str | None:
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def classify(files: Files, function: Function, gfx_version: int) -> tuple[bool | None, str, str | None]:
    """Whether it is an APU, how that was settled, and the APU's name."""
    folder = f"{DEVICES}/{function.address}"
    parts = (files.text(f"{folder}/ip_discovery/die/0/GC/0/{part}") or "" for part in ("major", "minor", "revision"))
    gc_version = ".".join(parts)
    unified, evidence = _weigh_evidence(files, folder, function.device, gfx_version, gc_version)
    name = APU_BY_DEVICE.get(function.device) or APU_BY_GFX.get(gfx_version) or APU_BY_GC.get(gc_version)
    return unified, evidence, name if unified else None


def _weigh_evidence(
    files: Files, folder: str, device: int, gfx_version: int, gc_version: str
) -> tuple[bool | None, str]:
    gfx = gfx_name(gfx_version)
    if gfx_version in APU_BY_GFX:
        return True, f"KFD reports {gfx}, an APU"
    if gfx_version in DISCRETE_GFX:
        return False, f"KFD reports {gfx}, a discrete chip"
    if files.exists(f"{folder}/board_info"):
        return False, "it has board_info, which the kernel hides on APUs"
    if files.exists(f"{folder}/uma"):
        return True, "it has uma/, which the kernel makes only for APUs"
    if gc_version in APU_BY_GC:
        return True, f"its graphics core is version {gc_version}, an APU's"
    if gc_version in DISCRETE_GC:
        return False, f"its graphics core is version {gc_version}, a discrete chip's"
    if device in APU_BY_DEVICE:
        return True, f"its PCI id {device:04x} is an APU's"
    if files.exists(f"{folder}/mem_info_vram_vendor"):
        return False, "it names the maker of its VRAM"
    vram_total = f"{folder}/mem_info_vram_total"
    if files.exists(f"{folder}/mem_info_gtt_total") and (not files.exists(vram_total) or files.number(vram_total) == 0):
        return True, "it has GTT and no VRAM"
    if gfx_version in MI300_GFX:
        return False, f"KFD reports {gfx}, and its PCI id is not the MI300A's"
    release = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", files.text("proc/sys/kernel/osrelease") or "")
    if release and (int(release[1]), int(release[2])) >= FIRST_KERNEL_WITH_BOARD_INFO:
        return True, "it lacks board_info, which this kernel shows for every discrete card"
    return None, "nothing on this kernel says whether it is an APU"
