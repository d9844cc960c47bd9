"""How a GPU was classified, and why other tools show other numbers for it."""

from msgspec import Struct

from vrammon.values.hardware import Measure
from vrammon.values.text import size_text


class Explanation(Struct, frozen=True):
    id: str
    name: str
    unified: bool | None
    evidence: str
    notes: list[str]


def explain(gpu: Measure) -> Explanation:
    card = gpu.card
    notes = [f"Its memory is unknown: {gpu.cause}."] if gpu.pressure is None else _why_others_differ(gpu)
    return Explanation(card.id, card.name, card.unified, card.evidence, notes)


def _why_others_differ(gpu: Measure) -> list[str]:
    if gpu.card.vendor == "nvidia":
        if gpu.card.unified:
            return [
                "nvidia-smi shows no figures, because this GPU's memory is the host's. vrammon reads /proc/meminfo."
            ]
        reserved = size_text(gpu.reserved)
        return [f"nvidia-smi's memory.used leaves out {reserved} that the driver reserves. vrammon counts it as used."]
    if not gpu.card.unified or not gpu.vram or not gpu.gtt:
        return ["Only VRAM counts. Tools that add GTT, which is slow host RAM here, show more room than there is."]
    vram = f"{size_text(gpu.vram.used)} of {size_text(gpu.vram.size)}"
    if gpu.limit == "vram":
        return [
            f"ROCm works in the carve-out ({vram}) and does not spill into GTT, so tools that add the two show more "
            f"room than there is. Vulkan uses both: if that is all you run, `pressure: combined` may suit you better."
        ]
    notes = [
        f"It works in GTT ({size_text(gpu.gtt.used)} of {size_text(gpu.gtt.size)}). rocm-smi and other VRAM monitors "
        f"show only the carve-out ({vram}), where nearly full is normal."
    ]
    if gpu.limit == "host":
        notes.append(f"GTT is a limit, not a reservation: free RAM backs only {size_text(gpu.available)} more of it.")
    if gpu.hidden_page_pool:
        notes.append("On this kernel, memory that Vulkan frees may stay out of MemAvailable until it is needed.")
    return notes
