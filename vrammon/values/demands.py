"""What can be asked of the policy. A wish may cost a model its place; an order is carried out at once."""

from typing import Annotated

from msgspec import Meta, Struct

from vrammon.values.launches import Request
from vrammon.values.models import Use
from vrammon.values.saved import Command

Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]


class Refresh(Struct, frozen=True):
    """Nothing but a fresh look."""

    patiently: bool = False  # a slow server is waited for


class PressureDemand(Struct, frozen=True):
    """A GPU is short."""

    gpu: str


class UnloadDemand(Struct, frozen=True):
    """These models or servers are to go or, with no names, every model on these GPUs or on any."""

    names: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()


class GateRequest(Struct, frozen=True):
    """A request at the gate of the server with this address."""

    server: str
    use: Use


class Pause(Struct, frozen=True, tag=True):
    seconds: Seconds | None  # None: resume


class PinOrder(Struct, frozen=True, tag="Pin"):
    name: str
    seconds: Seconds | None = None


class Unpin(Struct, frozen=True, tag=True):
    name: str


class Amend(Struct, frozen=True, tag=True):
    """News of a reservation, from the process that made it."""

    reservation: str
    child: Command | None = None  # the command runs as this process
    engine_started: bool = False
    released: bool = False


DemandKind = Refresh | PressureDemand | UnloadDemand | Request | GateRequest
Order = Pause | PinOrder | Unpin | Amend
