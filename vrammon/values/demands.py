"""What can be asked of the policy. A demand may cost a model its place; an order is carried out at once."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from vrammon.values.launches import Request
from vrammon.values.models import Key, Use
from vrammon.values.saved import Command

Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Purpose = Literal["request", "load", "warm"]  # A client's request, `vrammon load`, or a `warm` rule.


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


class UpkeepDemand(Struct, frozen=True):
    """The daemon wants to unload this idle model, for its `ttl`, a spill or a job."""

    model: Key


class GateRequest(Struct, frozen=True):
    """A request at the gate of the server with this address, or vrammon's own request for a load."""

    server: str
    use: Use
    client: str | None = None  # The IP address that it came from.
    purpose: Purpose = "request"
    name: str = ""  # The name in the server's catalogue, where vrammon itself asks.


class Pause(Struct, frozen=True, tag=True):
    seconds: Seconds | None  # None: resume


class PinOrder(Struct, frozen=True, tag="Pin"):
    name: str
    seconds: Seconds | None = None


class Unpin(Struct, frozen=True, tag=True):
    name: str


class Forget(Struct, frozen=True, tag=True):
    """Forget the sizes that were learnt of this model or server."""

    name: str


class Amend(Struct, frozen=True, tag=True):
    """News of a reservation, from the process that made it."""

    reservation: str
    child: Command | None = None  # the command runs as this process
    engine_started: bool = False
    released: bool = False


DemandKind = Refresh | PressureDemand | UnloadDemand | UpkeepDemand | Request | GateRequest
Order = Pause | PinOrder | Unpin | Forget | Amend
