"""An amdgpu card: whether its memory is unified, and its counters."""

import re
import time

from vrammon.machine import chips
from vrammon.machine.files import Files, whole_number
from vrammon.machine.kfd import Chip
from vrammon.machine.pci import DEVICES, Function
from vrammon.values.hardware import Card, Pool, Reading

FIRST_KERNEL_WITH_BOARD_INFO = (6, 12)  # the oldest known to have it; 6.1 does not


def describe(files: Files, function: Function, chip: Chip | None, has_kfd: bool) -> Card:
    folder = f"{DEVICES}/{function.address}"
    gfx_version = chip.gfx_version if chip else 0
    gc_version = ".".join(
        files.text(f"{folder}/ip_discovery/die/0/GC/0/{part}") or "" for part in ("major", "minor", "revision")
    )
    unified, evidence = _classify(files, folder, function.device, gfx_version, gc_version)
    apu_name = unified and (
        chips.APU_BY_DEVICE.get(function.device) or chips.APU_BY_GFX.get(gfx_version) or chips.APU_BY_GC.get(gc_version)
    )
    return Card(
        id=function.address,
        vendor="amd",
        name=apu_name or f"AMD {'APU' if unified else 'GPU'} {function.device:04x}",
        gfx=chips.gfx_name(gfx_version),
        unified=unified,
        evidence=evidence,
        partitions=chip.partitions if chip else () if has_kfd else None,
        kfd_ids=chip.kfd_ids if chip else (),
    )


def _classify(files: Files, folder: str, device: int, gfx_version: int, gc_version: str) -> tuple[bool | None, str]:
    gfx = chips.gfx_name(gfx_version)
    if gfx_version in chips.APU_BY_GFX:
        return True, f"KFD reports {gfx}, an APU"
    if gfx_version in chips.DISCRETE_GFX:
        return False, f"KFD reports {gfx}, a discrete chip"
    if files.exists(f"{folder}/board_info"):
        return False, "it has board_info, which the kernel hides on APUs"
    if files.exists(f"{folder}/uma"):
        return True, "it has uma/, which the kernel makes only for APUs"
    if gc_version in chips.APU_BY_GC:
        return True, f"its graphics core is version {gc_version}, an APU's"
    if gc_version in chips.DISCRETE_GC:
        return False, f"its graphics core is version {gc_version}, a discrete chip's"
    if device in chips.APU_BY_DEVICE:
        return True, f"its PCI id {device:04x} is an APU's"
    if files.exists(f"{folder}/mem_info_vram_vendor"):
        return False, "it names the maker of its VRAM"
    vram_total = f"{folder}/mem_info_vram_total"
    if files.exists(f"{folder}/mem_info_gtt_total") and (not files.exists(vram_total) or files.number(vram_total) == 0):
        return True, "it has GTT and no VRAM"
    if gfx_version in chips.MI300_GFX:
        return False, f"KFD reports {gfx}, and its PCI id is not the MI300A's"
    release = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", files.text("proc/sys/kernel/osrelease") or "")
    if release and (int(release[1]), int(release[2])) >= FIRST_KERNEL_WITH_BOARD_INFO:
        return True, "it lacks board_info, which this kernel shows for every discrete card"
    return None, "nothing on this kernel says whether it is an APU"


def read_counters(files: Files, card: Card) -> Reading:
    """These four files neither wake the GPU nor fail during a reset."""
    at, values, problems, missing = time.monotonic(), {}, [], set()
    for counter in ("vram_used", "vram_total", "gtt_used", "gtt_total"):
        try:
            values[counter] = whole_number(files.read(f"{DEVICES}/{card.id}/mem_info_{counter}").strip())
            if values[counter] is None:
                problems.append(f"mem_info_{counter} is not a number")
        except OSError as error:
            values[counter] = None
            problems.append(f"mem_info_{counter}: {error.strerror}")
            if isinstance(error, FileNotFoundError):
                missing.add(counter)
    vram, gtt = Pool(values["vram_used"], values["vram_total"]), Pool(values["gtt_used"], values["gtt_total"])
    if card.unified and missing == {"vram_used", "vram_total"}:  # MI300A has no carve-out
        vram, problems = Pool(0, 0), problems[2:]
    return Reading(card=card, at=at, vram=vram, gtt=gtt, cause=problems[0] if problems else None)
