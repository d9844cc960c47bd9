"""Which devices a launch gets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from vrammon.values.hardware import Measure
from vrammon.values.launches import Device, Request


class Offer(NamedTuple):
    """What one GPU with known memory can offer."""

    gpu: Measure
    available: int  # What can be granted now.
    evictable: int = 0
    unsized_launches: int = 0


def preference(offer: Offer, index: int) -> tuple[bool, int, int, int]:
    return bool(offer.gpu.card.unified), offer.unsized_launches, -offer.available, index


def runtime_total(gpu: Measure, device: Device) -> int:
    """Returns the size that HIP or CUDA reports for this device, of which vLLM takes its share."""
    if device.size:
        return device.size
    gtt_size = gpu.gtt.size if gpu.gtt and gpu.limit != "vram" else None
    return ((gtt_size or gpu.pool) - gpu.driver_bytes) // device.shares


def device_available(offer: Offer, device: Device) -> int:
    available = max(0, offer.available)
    if device.shares > 1:
        return min(available, runtime_total(offer.gpu, device))
    return available


def choose(
    request: Request, offers: Mapping[str, Offer], users: Callable[[Device], int] = lambda _: 0
) -> tuple[Device, ...] | None:
    """Prefers discrete cards to an iGPU and, within each kind, what fits now to what needs an eviction."""
    by_gpu = _usable_devices(request, offers, users)
    ranked = sorted(by_gpu, key=lambda gpu: preference(offers[gpu], min(device.index for device in by_gpu[gpu])))
    discrete = [gpu for gpu in ranked if not offers[gpu].gpu.card.unified]
    for gpus in (discrete, ranked):
        for evicting in (False, request.evict):
            fitting = [_fitting(by_gpu[gpu], offers[gpu], request.need, evicting) for gpu in gpus]
            if chosen := _spread([devices for devices in fitting if devices], request.count):
                return request.devices if request.in_order else chosen
    return None


def _usable_devices(
    request: Request, offers: Mapping[str, Offer], users: Callable[[Device], int]
) -> dict[str, list[Device]]:
    """Returns each GPU's devices that are large enough, the least used first."""
    by_gpu: dict[str, list[Device]] = {}
    for device in sorted(request.devices, key=lambda device: (users(device), device.index)):
        offer = offers.get(device.gpu)
        if offer and (device.shares == 1 or request.need <= runtime_total(offer.gpu, device)):
            by_gpu.setdefault(device.gpu, []).append(device)
    return by_gpu


def without_fallback(request: Request, offers: Mapping[str, Offer]) -> Request:
    """Leaves the iGPU out if a card is large enough, since a program that nobody steers will run on the card."""
    cards = {gpu for gpu, offer in offers.items() if not offer.gpu.card.unified and offer.gpu.pool >= request.need}
    return request.on(device for device in request.devices if device.gpu in cards) if cards else request


def needs_by_gpu(devices: Sequence[Device], need: int) -> dict[str, int]:
    return {gpu: count * need for gpu, count in Counter(device.gpu for device in devices).items()}


def _fitting(devices: list[Device], offer: Offer, need: int, evicting: bool) -> list[Device]:
    reachable = max(0, offer.available + (offer.evictable if evicting else 0))
    return devices[: reachable // need] if need else devices


def _spread(by_card: list[list[Device]], count: int) -> tuple[Device, ...] | None:
    """Takes devices of one vendor, one from each card before a second from any."""
    for vendor in dict.fromkeys(devices[0].vendor for devices in by_card):
        rounds = zip_longest(*(devices for devices in by_card if devices[0].vendor == vendor))
        devices = [device for row in rounds for device in row if device]
        if len(devices) >= count:
            return tuple(sorted(devices[:count], key=lambda device: device.index))
    return None
