"""The devices that a command started from here would see."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vrammon.machine.drivers import DRIVERS
from vrammon.machine.files import whole_number
from vrammon.machine.reader import Reader
from vrammon.policy.gpus.pressure import measure
from vrammon.policy.room.placement import Offer, preference
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Measure
from vrammon.values.launches import Device, Grant
from vrammon.values.pci import ADDRESS, pci_address


class Refusal(Exception):
    def __init__(self, *lines: str) -> None:
        super().__init__(" ".join(line.strip() for line in lines))
        self.lines = lines


class NoSuchGpu(Refusal):
    pass


class Devices(NamedTuple):
    every_card: tuple[Card, ...]
    measures: dict[str, Measure]
    visible: list[Device]
    environment: Mapping[str, str]

    def of_vendor(self, vendor: str | None) -> list[Device]:
        return [device for device in self.visible if vendor in (None, device.vendor)]

    def cards(self, vendor: str | None = None) -> list[Card]:
        return [card for card in self.every_card if vendor in (None, card.vendor)]

    def mask(self, devices: Sequence[Device]) -> dict[str, str]:
        return DRIVERS[devices[0].vendor].mask(devices, self.every_card, self.environment)


def look(reader: Reader, settings: Settings, environment: Mapping[str, str]) -> Devices:
    sample = reader.read()
    measures = {reading.card.id: measure(reading, sample.host, settings) for reading in sample.readings}
    by_driver = (
        (driver, [card for card in sample.cards if card.vendor == vendor]) for vendor, driver in DRIVERS.items()
    )
    visible = [device for driver, cards in by_driver for device in driver.visible(cards, environment)]
    return Devices(sample.cards, measures, visible, environment)


def vendor_of(reader: Reader, choices: Sequence[str]) -> str | None:
    """Known before any card is asked, so that naming one vendor's card wakes no other's."""
    reader.discover()
    named = {pci_address(choice) for choice in choices if ADDRESS.fullmatch(choice)}
    return next((card.vendor for card in reader.cards if card.id in named), None)


def preferred_vendor(devices: Devices) -> str | None:
    """That of the device which `pick` would take. A sleeping card is a discrete one, and is taken to be empty."""

    def rank(device: Device) -> tuple[object, ...]:
        gpu = devices.measures.get(device.gpu)
        if gpu is None or (gpu.available is None and gpu.state != "asleep"):
            return True, device.index
        return False, *preference(Offer(gpu, gpu.available or gpu.available_on_waking or 0), device.index)

    best = min(devices.visible, key=rank, default=None)
    return best.vendor if best else None


def candidates(
    devices: Devices, settings: Settings, vendor: str | None, choices: Sequence[str], *, runtime: bool = True
) -> list[Device]:
    """What `--gpu` allows. Without `runtime`, a GPU that its runtime cannot see will do as well."""
    seen = devices.of_vendor(vendor)
    unseen = [
        Device(gpu=card.id, vendor=card.vendor, index=place, mask_index=place)
        for place, card in enumerate(devices.cards(vendor))
        if not runtime and all(device.gpu != card.id for device in seen)
    ]
    if not choices:
        mig = {card.id for card in devices.cards() if card.mig}
        usable = [device for device in seen or unseen if not overrides_for(settings, device.gpu).ignore]
        return [device for device in usable if device.gpu not in mig or not runtime]
    named = [_named(devices, vendor, choice, seen + unseen * bool(ADDRESS.fullmatch(choice))) for choice in choices]
    if len(named) == 1:
        return named[0]
    chosen: list[Device] = []
    for choice, found in zip(choices, named, strict=True):
        if not (fresh := [device for device in found if device not in chosen]):
            raise NoSuchGpu(f"GPU {choice} is named twice.")
        chosen.append(fresh[0])
    if len({device.vendor for device in chosen}) > 1:
        raise NoSuchGpu("Devices of different vendors cannot be used together.")
    return chosen


def _named(devices: Devices, vendor: str | None, choice: str, among: list[Device]) -> list[Device]:
    if (index := whole_number(choice)) is not None:
        preferred = vendor or preferred_vendor(devices)
        found = [device for device in among if device.index == index and device.vendor == preferred]
    elif ADDRESS.fullmatch(choice):
        found = [device for device in among if device.gpu == pci_address(choice)]
    else:
        found = [device for device in among if device.uuid and device.uuid.lower() == choice.lower()]
    if not found:
        raise NoSuchGpu(
            f"There is no GPU {choice or 'with an empty name'} here.",
            *_listing(devices, vendor),
            *remarks(devices, vendor),
        )
    return found


def _listing(devices: Devices, vendor: str | None) -> list[str]:
    lines, seen = [], devices.of_vendor(vendor)
    for card in devices.cards():
        if indices := ",".join(str(device.index) for device in seen if device.gpu == card.id):
            lines.append(f"  {indices}: {card.id} {card.name} ({card.vendor})")
    if len({device.vendor for device in seen}) > 1:
        lines.append("Each vendor numbers its own devices; add --vendor, or give the id.")
    return lines or ["No device is visible."]


def remarks(devices: Devices, vendor: str | None) -> list[str]:
    """Whatever makes the runtime's view differ from the cards that are there."""
    cards, environment = devices.cards(vendor), devices.environment
    drivers = [DRIVERS[each] for each in dict.fromkeys(card.vendor for card in cards)]
    found = [line for driver in drivers for line in driver.remarks(devices.cards(driver.vendor), environment)]
    for card in cards:
        if card.lost:
            found.append(f"{card.id} is left out: its driver cannot reach it.")
        elif card.partitions == () and not card.withheld:
            found.append(f"{card.id} is left out: its device files are not here, or its runtime does not support it.")
        elif card.mig:
            found.append(f"{card.id} is in MIG mode: it counts as one device, and is never picked.")
    if not devices.of_vendor(vendor):
        names = dict.fromkeys(name for driver in drivers for name in driver.masks)
        found += [f"{name} is set to {environment[name]!r}." for name in names if name in environment]
    return found


def fallback_remarks(devices: Devices, offered: Sequence[Device], grants: Sequence[Grant]) -> list[str]:
    unified, chosen = {card.id for card in devices.cards() if card.unified}, [grant.device for grant in grants]
    if all(device.gpu in unified or device in chosen for device in offered):
        return []
    return [
        f"Device {device.index} ({device.gpu}) is an integrated GPU; no discrete card is known to have the room now."
        for device in chosen
        if device.gpu in unified
    ]
