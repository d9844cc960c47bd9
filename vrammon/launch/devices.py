"""The devices that a command started from here would see."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vrammon.machine.discovery import discover
from vrammon.machine.files import Files, whole_number
from vrammon.machine.survey import Sample, survey
from vrammon.policy.masks import CUDA, HIP, ORDER, PCI_ORDER, ROCR, visible_devices
from vrammon.policy.placement import Room, preference
from vrammon.policy.pressure import measure
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card
from vrammon.values.launches import Device, Grant
from vrammon.values.pci import ADDRESS, pci_address


class NoSuchGpu(Exception):
    def __init__(self, lines: list[str]) -> None:
        super().__init__(lines[0])
        self.lines = lines


class View(NamedTuple):
    sample: Sample
    devices: list[Device]
    environment: Mapping[str, str]

    def of_vendor(self, vendor: str | None) -> list[Device]:
        return [device for device in self.devices if vendor in (None, device.vendor)]

    def cards(self, vendor: str | None = None) -> list[Card]:
        return [card for card in self.sample.cards if vendor in (None, card.vendor)]


def look(
    files: Files, settings: Settings, environment: Mapping[str, str], vendor: str | None, *, wake: bool = False
) -> View:
    sample = survey(files, settings, nvidia=vendor != "amd", wake=wake)
    return View(sample, visible_devices(sample.cards, environment), environment)


def vendor_of(files: Files, settings: Settings, choice: str) -> str | None:
    """Known before nvidia-smi is asked, so that naming an AMD card wakes no other."""
    if not ADDRESS.fullmatch(choice):
        return None
    return next((card.vendor for card in discover(files, settings) if card.id == pci_address(choice)), None)


def preferred_vendor(view: View, settings: Settings) -> str | None:
    """That of the device which `pick` would take. A sleeping card is a discrete one, and is taken to be empty."""
    measures = {reading.card.id: measure(reading, view.sample.host, settings) for reading in view.sample.readings}

    def rank(device: Device) -> tuple[object, ...]:
        gpu = measures.get(device.gpu)
        if gpu is None or (gpu.available is None and gpu.state != "asleep"):
            return True, device.index
        return False, *preference(Room(gpu, gpu.available or 0), device.index)

    best = min(view.devices, key=rank, default=None)
    return best.vendor if best else None


def candidates(
    view: View, settings: Settings, vendor: str | None, choice: str, *, runtime: bool = True
) -> list[Device]:
    """What `--gpu` allows. Without `runtime`, a GPU that HIP and CUDA cannot see will do as well."""
    devices = view.of_vendor(vendor)
    unseen = [
        Device(gpu=card.id, vendor=card.vendor, index=place, mask_index=place)
        for place, card in enumerate(view.cards(vendor))
        if not runtime and all(device.gpu != card.id for device in devices)
    ]
    if choice.lower() == "auto":
        mig = {card.id for card in view.cards() if card.mig}
        usable = [device for device in devices or unseen if not overrides_for(settings, device.gpu).ignore]
        return [device for device in usable if device.gpu not in mig or not runtime]
    if (index := whole_number(choice)) is not None:
        preferred = vendor or preferred_vendor(view, settings)
        found = [device for device in devices if device.index == index and device.vendor == preferred]
    elif ADDRESS.fullmatch(choice):
        found = [device for device in devices + unseen if device.gpu == pci_address(choice)]
    else:
        found = [device for device in devices if (device.uuid or "").lower() == choice.lower()]
    if not found:
        raise NoSuchGpu([f"There is no GPU {choice} here.", *_listing(view, devices), *remarks(view, vendor)])
    return found


def _listing(view: View, devices: list[Device]) -> list[str]:
    lines = []
    for card in view.cards():
        if indices := ",".join(str(device.index) for device in devices if device.gpu == card.id):
            lines.append(f"  {indices}: {card.id} {card.name} ({card.vendor})")
    if len({device.vendor for device in devices}) > 1:
        lines.append("Each vendor numbers its own devices; add --vendor, or give the id.")
    return lines or ["No device is visible."]


def remarks(view: View, vendor: str | None) -> list[str]:
    """Whatever makes the runtime's view differ from the cards that are there."""
    amd = view.cards("amd") if vendor != "nvidia" else []
    nvidia = view.cards("nvidia") if vendor != "amd" else []
    found = []
    if any(card.partitions is None for card in amd):
        found.append("There is no KFD here, so AMD's PCI functions stand for its devices, in PCI order.")
    if any(not partition.permitted for card in amd for partition in card.partitions or ()):
        found.append("HIP cannot open /dev/kfd or a render node as this user; join the render group.")
    for card in amd + nvidia:
        if card.lost:
            found.append(f"{card.id} is left out: nvidia-smi cannot reach it.")
        elif card.partitions == ():
            found.append(f"{card.id} is left out: its device files are not here, or its runtime does not support it.")
        elif card.mig:
            found.append(f"{card.id} is in MIG mode: it counts as one device, and is never picked.")
    names = ((ROCR, HIP) if amd else ()) + ((CUDA,) if amd or nvidia else ())
    if not view.of_vendor(vendor):
        found += [f"{name} is set to {view.environment[name]!r}." for name in names if name in view.environment]
    return found


def fallback_remarks(view: View, offered: Sequence[Device], grants: Sequence[Grant]) -> list[str]:
    unified, chosen = {card.id for card in view.cards() if card.unified}, [grant.device for grant in grants]
    if all(device.gpu in unified or device in chosen for device in offered):
        return []
    return [
        f"Device {device.index} ({device.gpu}) is an integrated GPU; no discrete card is known to have the room now."
        for device in chosen
        if device.gpu in unified
    ]


def order_remark(view: View, *, launching: bool) -> str | None:
    """CUDA puts its fastest card first unless told otherwise. A launch tells it, but cannot know what a mask meant."""
    if launching and not view.environment.get(CUDA, "")[:1].isdigit():
        return None
    if len({card.name for card in view.cards("nvidia")}) > 1 and view.environment.get(ORDER) != PCI_ORDER:
        return f"These NVIDIA cards differ, and indices here follow PCI order; set {ORDER}={PCI_ORDER}."
    return None
