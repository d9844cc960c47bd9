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
    mask_index: int  # what selects it in its runtime's mask
    uuid: str | None = None
    shares: Annotated[int, Meta(ge=1)] = 1
    size: int | None = None


class Request(Struct, frozen=True, kw_only=True):
    devices: tuple[Device, ...] = ()
    need: Annotated[int, Meta(ge=0)] = 0  # per device
    everything: bool = False  # It needs all that can be had on one GPU.
    count: Annotated[int, Meta(ge=1)] = 1
    in_order: bool = False  # every one of the devices is wanted, as they stand
    evict: bool = False
    dry_run: bool = False
    launch: bool = False  # the caller becomes the command, and the bytes are reserved for it
    hold: bool = False  # for as long as it runs
    wait_s: Annotated[float, Meta(ge=0)] = 0.0  # how long it queues
    engine: str | None = None
    who: Annotated[str, Meta(max_length=200)] = "make-room"  # a program's name, never its arguments

    @property
    def wants_room(self) -> bool:
        return self.everything or self.need > 0

    def on(self, devices: Iterable[Device]) -> "Request":
        return structs.replace(self, devices=tuple(devices))


class Grant(Struct, frozen=True, kw_only=True):
    device: Device
    available: int
    total: int  # as the runtime will see it


class Answer(Struct, frozen=True):
    grants: tuple[Grant, ...] = ()
    refusal: tuple[str, ...] = ()  # lines that say why not
    lines: tuple[str, ...] = ()  # what was done
    unknown_name: bool = False  # the refusal is of a name that was mistyped
    reservation: str | None = None
