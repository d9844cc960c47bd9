"""Requests for room on a GPU, and their answers."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, structs

from vrammon.values.hardware import Vendor


class Device(Struct, frozen=True, kw_only=True):
    """A device that a launch could use, as the caller's runtime numbers it."""

    gpu: str
    vendor: Vendor
    index: int  # after every mask that the caller has set
    mask_index: int  # what selects it in HIP_ or CUDA_VISIBLE_DEVICES
    uuid: str | None = None
    shares: Annotated[int, Meta(ge=1)] = 1
    size: int | None = None


class Request(Struct, frozen=True, kw_only=True):
    devices: tuple[Device, ...] = ()
    need: Annotated[int, Meta(ge=0)] = 0  # per device
    count: Annotated[int, Meta(ge=1)] = 1
    evict: bool = False
    dry_run: bool = False
    launch: bool = False  # the caller becomes the command, and is promised the bytes
    engine: str | None = None

    def on(self, devices: Iterable[Device]) -> "Request":
        return structs.replace(self, devices=tuple(devices))


class Grant(Struct, frozen=True, kw_only=True):
    device: Device
    available: int
    total: int  # as the runtime will see it


class Answer(Struct, frozen=True):
    grants: tuple[Grant, ...] = ()
    refusal: tuple[str, ...] = ()  # lines that say why there are none
