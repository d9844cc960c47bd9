"""Which AMD chips are APUs.

From the kernel's amdkfd/kfd_device.c, amdgpu/amdgpu_discovery.c and its tables of chips, and LLVM's AMDGPUUsage.
The GC version is not the gfx number (GC 11.0.1 is an APU, gfx1101 is not), so each has its own table.
"""

from typing import NamedTuple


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
