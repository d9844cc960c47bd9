"""From what the user named to granted devices, or a refusal that says why."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from vrammon.control.client import DaemonError
from vrammon.launch import asking, devices
from vrammon.launch.asking import Remark
from vrammon.launch.devices import Devices, NoSuchGpu, Refusal
from vrammon.machine.drivers import DRIVERS
from vrammon.machine.facts import large_zfs_cache, zfs_advice
from vrammon.machine.files import Files
from vrammon.machine.reader import Reader
from vrammon.settings import Settings
from vrammon.values.launches import Device, Grant, Request
from vrammon.values.text import size_text


class Granted(NamedTuple):
    grants: tuple[Grant, ...]
    masks: dict[str, str]
    reservation: str | None


def choices_in(given: Sequence[str]) -> list[str]:
    """None for `auto`. An empty one stays, and is refused: it is what a failed `$(vrammon pick)` leaves."""
    choices = [choice.strip() for text in given for choice in text.strip(", ").split(",")]
    return [] if [choice.lower() for choice in choices] == ["auto"] else choices


def grant(
    files: Files,
    settings: Settings,
    vendor: str | None,
    choices: Sequence[str],
    wish: Request,
    remark: Remark,
    *,
    runtime: bool = True,
) -> Granted:
    """`wish` is the request without its devices. Without `runtime`, nothing is launched, so no index is needed."""
    with Reader(files, settings) as reader:
        vendor = reader.only_vendor = vendor or devices.vendor_of(reader, choices)
        reader.expect_use(frozenset(DRIVERS))
        here = devices.look(reader, settings, os.environ)
        found = devices.candidates(here, settings, vendor, choices, runtime=runtime)
        if len(choices) > 1:
            if wish.count not in (1, len(choices)):
                raise NoSuchGpu(
                    f"--count is {wish.count}, and --gpu names {len(choices)} devices, which are all taken."
                )
            wish = structs.replace(wish, count=len(choices), in_order=True)
        if wish.everything and wish.count > 1:
            raise NoSuchGpu("`all` clears one GPU; give a size for several.")
        if not found:
            kind = f"{vendor.upper()} " if vendor else ""
            raise Refusal(f"There is no {kind}GPU that can be used from here.", *devices.remarks(here, vendor))
        if not (found := _without_doubt(files, settings, here, found, wish.need)):
            doubt = f"Not every card that it may run on has {size_text(wish.need)} available now."
            raise Refusal(doubt, *devices.remarks(here, vendor))
        try:
            answer = asking.room(reader, settings, wish.on(found), remark)
        except DaemonError as error:
            raise Refusal(error.sentence) from None
    if not answer.grants:
        is_in_host = any(gpu.limit == "host" for device in found if (gpu := here.measures.get(device.gpu)))
        cache = large_zfs_cache(files) if is_in_host else None
        advice = [" ".join(zfs_advice(cache))] if cache else []
        raise Refusal(*answer.refusal, *devices.remarks(here, vendor) * runtime, *advice)
    chosen = [each.device for each in answer.grants]
    remarks = [*devices.remarks(here, chosen[0].vendor), *devices.fallback_remarks(here, found, answer.grants)]
    for line in remarks if runtime else ():
        remark(line)
    return Granted(answer.grants, here.mask(chosen), answer.reservation)


def _without_doubt(files: Files, settings: Settings, here: Devices, found: list[Device], need: int) -> list[Device]:
    """Where it is not known which card a device is, it will do only if every card that it may be has the room."""

    def will_do(vendor: str) -> bool:
        cards = here.cards(vendor)
        if not need or not DRIVERS[vendor].doubt(cards, here.environment):
            return True
        available, reserved = (
            {name: gpu.available for name, gpu in here.measures.items()},
            asking.reserved(files, settings),
        )
        return all(
            (available.get(card.id) or 0) - reserved.get(card.id, 0) >= need for card in cards if card.partitions
        )

    vendors = set(filter(will_do, {device.vendor for device in found}))
    return [device for device in found if device.vendor in vendors]
