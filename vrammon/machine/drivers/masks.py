"""What the runtimes' device masks have in common."""

from collections.abc import Callable, Iterable, Sequence

from vrammon.values.hardware import Card, Partition
from vrammon.values.launches import Device

CUDA = "CUDA_VISIBLE_DEVICES"

Slot = tuple[Card, Partition]


def slots_of(cards: Sequence[Card]) -> list[Slot]:
    """In the runtime's order."""
    slots = [
        (card, partition)
        for place, card in enumerate(cards)
        for partition in ((Partition(place),) if card.partitions is None else card.partitions)  # no KFD: PCI order
        if partition.permitted
    ]
    return sorted(slots, key=lambda slot: slot[1].ordinal)


def devices_at(slots: Sequence[Slot], places: Iterable[int]) -> list[Device]:
    devices = []
    for index, place in enumerate(places):
        card, part = slots[place]
        if not card.lost:
            devices.append(
                Device(
                    gpu=card.id,
                    vendor=card.vendor,
                    index=index,
                    mask_index=place,
                    uuid=part.uuid,
                    shares=part.shares,
                    size=part.size,
                )
            )
    return devices


def indices(devices: Sequence[Device]) -> str:
    """Integers, because UUIDs break some vLLM versions."""
    return ",".join(str(device.mask_index) for device in devices)


def until_invalid(mask: str, resolve: Callable[[str], int | None], count: int) -> list[int]:
    places = []
    for item in mask.split(","):
        place = resolve(item)
        if place is None or not 0 <= place < count:
            break
        places.append(place)
    return places


def with_prefix(prefix: str, slots: Sequence[Slot], fold: Callable[[str], str] = str) -> list[int]:
    return [place for place, (_, partition) in enumerate(slots) if fold(partition.uuid or "").startswith(fold(prefix))]
