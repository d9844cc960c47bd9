"""Which devices a launch gets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from vrammon.values.hardware import Measure
from vrammon.values.launches import Device, Request


class Room(NamedTuple):
    """What one GPU with known memory can offer."""

    gpu: Measure
    available: int  # less what was promised to other launches
    evictable: int = 0
    unsized_launches: int = 0


def preference(room: Room, index: int) -> tuple[bool, int, int, int]:
    return bool(room.gpu.card.unified), room.unsized_launches, -room.available, index


def runtime_total(gpu: Measure, device: Device) -> int:
    """The size that HIP or CUDA reports for this device, of which vLLM takes its share."""
    if device.size:
        return device.size
    gtt_size = gpu.gtt.size if gpu.gtt and gpu.limit != "vram" else None
    return ((gtt_size or gpu.pool) - gpu.reserved) // device.shares


def device_available(room: Room, device: Device) -> int:
    return max(0, min(room.available, runtime_total(room.gpu, device)) if device.shares > 1 else room.available)


def choose(
    request: Request, rooms: Mapping[str, Room], users: Callable[[Device], int] = lambda _: 0
) -> tuple[Device, ...] | None:
    """Discrete cards before an iGPU, and within each, what fits now before what needs an eviction."""
    by_gpu: dict[str, list[Device]] = {}
    for device in sorted(request.devices, key=lambda device: (users(device), device.index)):
        room = rooms.get(device.gpu)
        if room and (device.shares == 1 or request.need <= runtime_total(room.gpu, device)):
            by_gpu.setdefault(device.gpu, []).append(device)
    ranked = sorted(by_gpu, key=lambda gpu: preference(rooms[gpu], min(device.index for device in by_gpu[gpu])))
    for unified_too in (False, True):
        for evicting in (False, True) if request.evict else (False,):
            offers = [
                _offer(by_gpu[gpu], rooms[gpu], request.need, evicting)
                for gpu in ranked
                if unified_too or not rooms[gpu].gpu.card.unified
            ]
            if chosen := _spread([offer for offer in offers if offer], request.count):
                return chosen
    return None


def without_fallback(request: Request, rooms: Mapping[str, Room]) -> Request:
    """Room on an iGPU is no use to a program that will run on the card, and that nobody will tell otherwise."""
    cards = {gpu for gpu, room in rooms.items() if not room.gpu.card.unified and room.gpu.pool >= request.need}
    return request.on(device for device in request.devices if device.gpu in cards) if cards else request


def needs_by_gpu(devices: Sequence[Device], need: int) -> dict[str, int]:
    return {gpu: count * need for gpu, count in Counter(device.gpu for device in devices).items()}


def _offer(devices: list[Device], room: Room, need: int, evicting: bool) -> list[Device]:
    reachable = max(0, room.available + (room.evictable if evicting else 0))
    return devices[: reachable // need] if need else devices


def _spread(offers: list[list[Device]], count: int) -> tuple[Device, ...] | None:
    """Devices of one vendor, one from each card before a second from any."""
    for vendor in dict.fromkeys(offer[0].vendor for offer in offers):
        rounds = zip_longest(*(offer for offer in offers if offer[0].vendor == vendor))
        devices = [device for row in rounds for device in row if device]
        if len(devices) >= count:
            return tuple(sorted(devices[:count], key=lambda device: device.index))
    return None
