"""amdgpu: counters in sysfs, devices in KFD, and HIP's masks."""

import re
import time
from collections.abc import Sequence

from vrammon.machine import pci
from vrammon.machine.drivers import chips, kfd, masks
from vrammon.machine.drivers.driver import Driver, Environment, Holdings
from vrammon.machine.drivers.masks import CUDA, Slot
from vrammon.machine.fdinfo import Client
from vrammon.machine.files import whole_number
from vrammon.machine.pci import DEVICES, Function
from vrammon.values.hardware import Card, Held, Measure, Pool, Reading
from vrammon.values.launches import Device
from vrammon.values.text import size_text

ROCR, HIP = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
KFD_PROCESSES = "sys/class/kfd/kfd/proc"
COUNTERS = ("vram_used", "vram_total", "gtt_used", "gtt_total")
VULKAN_IS_FREE = "Vulkan is not bound by that: if it is all you run, `pressure: combined` may suit you better."


class Amd(Driver):
    vendor, pci_vendor, module, masks = "amd", 0x1002, "amdgpu", (ROCR, HIP, CUDA)

    def cards(self, functions: Sequence[Function]) -> list[Card]:
        found, cards = kfd.read_chips(self.files, {function.address for function in functions}), []
        for function in functions:
            chip = (found or {}).get(function.address, kfd.Chip())
            unified, evidence, apu_name = chips.classify(self.files, function, chip.gfx_version)
            unnamed = f"AMD {'APU' if unified else 'GPU'} {function.device:04x}"
            cards.append(
                Card(
                    id=function.address,
                    vendor=self.vendor,
                    name=apu_name or pci.product_name(self.files, function) or unnamed,
                    gfx=chips.gfx_name(chip.gfx_version),
                    unified=unified,
                    evidence=evidence,
                    partitions=None if found is None else chip.partitions,
                    kfd_ids=chip.kfd_ids,
                    offered=chip.offered,
                    has_drm_clients=True,
                )
            )
        return cards

    def read(self, card: Card) -> Reading:
        """These four files neither wake the GPU nor fail during a reset."""
        at, values, problems, missing = time.monotonic(), {}, [], set()
        for counter in COUNTERS:
            try:
                values[counter] = whole_number(self.files.read(f"{DEVICES}/{card.id}/mem_info_{counter}").strip())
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
        if card.unified is False and pci.is_asleep(self.files, card.id):
            return Reading(card=card, at=at, state="asleep", vram=vram, gtt=gtt)
        return Reading(card=card, at=at, vram=vram, gtt=gtt, cause=problems[0] if problems else None)

    @staticmethod
    def held_by(client: Client) -> Held | None:
        vram, gtt = client.amount("vram"), client.amount("gtt")
        return None if vram is None and gtt is None else Held(vram or 0, gtt or 0)

    def add_holders(self, cards: Sequence[Card], holdings: Holdings) -> dict[int, str]:
        """KFD counts the same bytes as fdinfo, so it only fills in where fdinfo said nothing."""
        for pid in filter(None, map(whole_number, self.files.listing(KFD_PROCESSES))):
            for card in cards:
                if card.id not in holdings.get(pid, {}):
                    sizes = (self.files.number(f"{KFD_PROCESSES}/{pid}/vram_{kfd_id}") for kfd_id in card.kfd_ids)
                    if size := sum(filter(None, sizes)):
                        holdings.setdefault(pid, {})[card.id] = Held(size)
        return {}

    @staticmethod
    def visible(cards: Sequence[Card], environment: Environment) -> list[Device]:
        slots, hip_mask = masks.slots_of(cards), environment.get(HIP, environment.get(CUDA))
        if ROCR in environment:
            slots = [slots[place] for place in _rocr_mask(environment[ROCR], slots)]
        return masks.devices_at(slots, range(len(slots)) if hip_mask is None else _hip_mask(hip_mask, slots))

    @staticmethod
    def mask(devices: Sequence[Device], every_card: Sequence[Card], environment: Environment) -> dict[str, str]:
        mask = masks.indices(devices)
        if CUDA not in environment:
            return {HIP: mask}
        # vLLM refuses two masks that differ. Where CUDA has cards of its own, the same numbers would select those.
        return {HIP: mask, CUDA: "" if any(card.vendor == "nvidia" for card in every_card) else mask}

    @staticmethod
    def remarks(cards: Sequence[Card], environment: Environment) -> list[str]:
        if any(card.partitions is None for card in cards):
            return ["There is no KFD here, so AMD's PCI functions stand for its devices, in PCI order."]
        if any(not partition.permitted for card in cards for partition in card.partitions or ()):
            return ["HIP cannot open /dev/kfd or a render node as this user; join the render group."]
        return []

    @staticmethod
    def explain(gpu: Measure) -> list[str]:
        if not gpu.card.unified or not gpu.vram or not gpu.gtt:
            return ["Only the card's own memory (VRAM) counts. Some tools add the host RAM that it may borrow (GTT)."]
        vram = f"{size_text(gpu.vram.used)} of {size_text(gpu.vram.size)}"
        if gpu.limit == "vram":
            return [
                f"ROCm works in the carve-out ({vram}) and does not spill into GTT, so tools that add the two show "
                f"more room than there is. {VULKAN_IS_FREE}"
            ]
        carve_out = f" rocm-smi and other VRAM monitors show only the carve-out ({vram}), where nearly full is normal."
        in_gtt = f"It works in GTT ({size_text(gpu.gtt.used)} of {size_text(gpu.gtt.size)})."
        notes = [in_gtt + carve_out * bool(gpu.vram.size)]
        if gpu.card.offered and gpu.card.offered < max(gpu.vram.size or 0, gpu.gtt.size or 0):
            notes.append(f"KFD offers ROCm {size_text(gpu.card.offered)}, and no more. {VULKAN_IS_FREE}")
        if gpu.limit == "host":
            notes.append(f"GTT is a limit, not a reservation: free RAM backs only {size_text(gpu.available)} more.")
        if gpu.hidden_page_pool:
            notes.append("On this kernel, memory that Vulkan frees may stay out of MemAvailable until it is needed.")
        return notes

    @staticmethod
    def remedy(gpu: Measure) -> str:
        if gpu.state == "active":
            return f"Add `gpus: {{{gpu.card.id}: {{unified: true}}}}` for an APU, or `false` for a card."
        return Driver.remedy(gpu)


def _rocr_mask(mask: str, slots: Sequence[Slot]) -> list[int]:
    """Stops at the first invalid or repeated item (ROCR's amd_filter_device.cpp)."""

    def resolve(item: str) -> int | None:
        if re.fullmatch(r"\+?[0-9]{1,9}", item.strip()):
            return int(item)
        matches = masks.with_prefix(item.strip(), slots, str.upper) if len(item.strip()) > len("GPU-") else []
        return matches[0] if len(matches) == 1 else None

    places = masks.until_invalid(mask, resolve, len(slots))
    return places[: next((end for end, place in enumerate(places) if place in places[:end]), len(places))]


def _hip_mask(mask: str, slots: Sequence[Slot]) -> list[int]:
    """Stops at the first invalid item, and skips repeats (clr's rocdevice.cpp)."""

    def resolve(item: str) -> int | None:
        if re.fullmatch("0|[1-9][0-9]{0,8}", item):
            return int(item)
        return next(iter(masks.with_prefix(item, slots)), None) if item.startswith("GPU-") else None

    return list(dict.fromkeys(masks.until_invalid(mask, resolve, len(slots))))
