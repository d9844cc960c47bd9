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
    available: int  # less what is reserved
    evictable: int = 0
    unsized_launches: int = 0


def preference(offer: Offer, index: int) -> tuple[bool, int, int, int]:
    return bool(offer.gpu.card.unified), offer.unsized_launches, -offer.available, index


def runtime_total(gpu: Measure, device: Device) -> int:
    """The size that HIP or CUDA reports for this device, of which vLLM takes its share."""
    if device.size:
        return device.size
    gtt_size = gpu.gtt.size if gpu.gtt and gpu.limit != "vram" else None
    return ((gtt_size or gpu.pool) - gpu.driver_bytes) // device.shares


def device_available(offer: Offer, device: Device) -> int:
    return max(0, min(offer.available, runtime_total(offer.gpu, device)) if device.shares > 1 else offer.available)


def choose(
    request: Request, offers: Mapping[str, Offer], users: Callable[[Device], int] = lambda _: 0
) -> tuple[Device, ...] | None:
    """Discrete cards before an iGPU, and within each, what fits now before what needs an eviction."""
    by_gpu: dict[str, list[Device]] = {}
    for device in sorted(request.devices, key=lambda device: (users(device), device.index)):
        offer = offers.get(device.gpu)
        if offer and (device.shares == 1 or request.need <= runtime_total(offer.gpu, device)):
            by_gpu.setdefault(device.gpu, []).append(device)
    ranked = sorted(by_gpu, key=lambda gpu: preference(offers[gpu], min(device.index for device in by_gpu[gpu])))
    for unified_too in (False, True):
        for evicting in (False, True) if request.evict else (False,):
            fitting = [
                _fitting(by_gpu[gpu], offers[gpu], request.need, evicting)
                for gpu in ranked
                if unified_too or not offers[gpu].gpu.card.unified
            ]
            if chosen := _spread([devices for devices in fitting if devices], request.count):
                return request.devices if request.in_order else chosen
    return None


def without_fallback(request: Request, offers: Mapping[str, Offer]) -> Request:
    """Room on an iGPU is no use to a program that will run on the card, and that nobody will tell otherwise."""
    cards = {gpu for gpu, offer in offers.items() if not offer.gpu.card.unified and offer.gpu.pool >= request.need}
    return request.on(device for device in request.devices if device.gpu in cards) if cards else request


def needs_by_gpu(devices: Sequence[Device], need: int) -> dict[str, int]:
    return {gpu: count * need for gpu, count in Counter(device.gpu for device in devices).items()}


def _fitting(devices: list[Device], offer: Offer, need: int, evicting: bool) -> list[Device]:
    reachable = max(0, offer.available + (offer.evictable if evicting else 0))
    return devices[: reachable // need] if need else devices


def _spread(by_card: list[list[Device]], count: int) -> tuple[Device, ...] | None:
    """Devices of one vendor, one from each card before a second from any."""
    for vendor in dict.fromkeys(devices[0].vendor for devices in by_card):
        rounds = zip_longest(*(devices for devices in by_card if devices[0].vendor == vendor))
        devices = [device for row in rounds for device in row if device]
        if len(devices) >= count:
            return tuple(sorted(devices[:count], key=lambda device: device.index))
    return None
