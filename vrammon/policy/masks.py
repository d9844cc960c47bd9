"""The devices that HIP and CUDA see, with the *_VISIBLE_DEVICES masks applied as each runtime applies them."""

import re
from collections.abc import Callable, Mapping, Sequence

from vrammon.values.hardware import Card, Partition, Vendor
from vrammon.values.launches import Device

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
ORDER, PCI_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"

Slot = tuple[Card, Partition]


def visible_devices(cards: Sequence[Card], environment: Mapping[str, str]) -> list[Device]:
    amd, nvidia = _slots(cards, "amd"), _slots(cards, "nvidia")
    if ROCR in environment:
        amd = [amd[place] for place in _rocr_mask(environment[ROCR], amd)]
    hip_mask, cuda_mask = environment.get(HIP, environment.get(CUDA)), environment.get(CUDA)
    return [
        *_devices(amd, range(len(amd)) if hip_mask is None else _hip_mask(hip_mask, amd)),
        *_devices(nvidia, range(len(nvidia)) if cuda_mask is None else _cuda_mask(cuda_mask, nvidia)),
    ]


def masks_for(devices: Sequence[Device], cards: Sequence[Card], environment: Mapping[str, str]) -> dict[str, str]:
    """What to set so that a command sees only these devices. Integers, because UUIDs break some vLLM versions."""
    mask = ",".join(str(device.mask_index) for device in devices)
    if devices[0].vendor == "nvidia":
        return {CUDA: mask, ORDER: PCI_ORDER}
    if CUDA not in environment:
        return {HIP: mask}
    # vLLM refuses two masks that differ. Where CUDA has cards of its own, the same numbers would select those.
    return {HIP: mask, CUDA: "" if any(card.vendor == "nvidia" for card in cards) else mask}


def _slots(cards: Sequence[Card], vendor: Vendor) -> list[Slot]:
    own = [card for card in cards if card.vendor == vendor]
    slots = [
        (card, partition)
        for place, card in enumerate(own)
        for partition in ((Partition(place),) if card.partitions is None else card.partitions)  # no KFD: PCI order
        if partition.permitted
    ]
    return sorted(slots, key=lambda slot: slot[1].ordinal)


def _devices(slots: Sequence[Slot], places: Sequence[int]) -> list[Device]:
    return [
        Device(
            gpu=card.id,
            vendor=card.vendor,
            index=index,
            mask_index=place,
            uuid=partition.uuid,
            shares=partition.shares,
            size=partition.size,
        )
        for index, place in enumerate(places)
        for card, partition in [slots[place]]
        if not card.lost
    ]


def _until_invalid(mask: str, resolve: Callable[[str], int | None], count: int) -> list[int]:
    places = []
    for item in mask.split(","):
        place = resolve(item)
        if place is None or not 0 <= place < count:
            break
        places.append(place)
    return places


def _with_prefix(prefix: str, slots: Sequence[Slot], fold: Callable[[str], str] = str) -> list[int]:
    return [place for place, (_, partition) in enumerate(slots) if fold(partition.uuid or "").startswith(fold(prefix))]


def _rocr_mask(mask: str, slots: Sequence[Slot]) -> list[int]:
    """Stops at the first invalid or repeated item (ROCR's amd_filter_device.cpp)."""

    def resolve(item: str) -> int | None:
        if re.fullmatch(r"\+?[0-9]{1,9}", item.strip()):
            return int(item)
        matches = _with_prefix(item.strip(), slots, str.upper) if len(item.strip()) > len("GPU-") else []
        return matches[0] if len(matches) == 1 else None

    places = _until_invalid(mask, resolve, len(slots))
    return places[: next((end for end, place in enumerate(places) if place in places[:end]), len(places))]


def _hip_mask(mask: str, slots: Sequence[Slot]) -> list[int]:
    """Stops at the first invalid item, and skips repeats (clr's rocdevice.cpp)."""

    def resolve(item: str) -> int | None:
        if re.fullmatch("0|[1-9][0-9]{0,8}", item):
            return int(item)
        return next(iter(_with_prefix(item, slots)), None) if item.startswith("GPU-") else None

    return list(dict.fromkeys(_until_invalid(mask, resolve, len(slots))))


def _cuda_mask(mask: str, slots: Sequence[Slot]) -> list[int]:
    """Stops at the first invalid item; a repeat hides every device (NVIDIA's guide, and PyTorch's parser)."""
    if mask.startswith("MIG-"):  # a process gets one instance, and nvidia-smi's rows do not say of which card
        return [place for place, (card, _) in enumerate(slots) if card.mig][:1]

    def resolve(item: str) -> int | None:
        if mask.startswith("GPU-"):
            matches = _with_prefix(item.strip(), slots) if item.strip().startswith("GPU-") else []
            return matches[0] if len(matches) == 1 else None
        number = re.match(r"\s*([+-]?[0-9]{1,9})", item)
        return int(number[1]) if number else None

    places = _until_invalid(mask, resolve, len(slots))
    return places if len(set(places)) == len(places) else []
