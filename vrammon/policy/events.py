"""What goes into the policy: what was seen or asked, and when."""

from msgspec import Struct

from vrammon.settings import Settings
from vrammon.values.demands import DemandKind, GateRequest, Order
from vrammon.values.hardware import Process, Sample
from vrammon.values.models import Key, Listing, Load, Traits
from vrammon.values.saved import Command, Saved, Sizes


class PolicyEvent(Struct, frozen=True, kw_only=True):
    at: float  # On the monotonic clock.


class Configured(PolicyEvent, frozen=True):
    settings: Settings
    servers: tuple[Traits, ...]


class Resumed(PolicyEvent, frozen=True):
    saved: Saved
    sizes: Sizes


class GpusRead(PolicyEvent, frozen=True):
    sample: Sample
    unix_time: float  # It is only for reports. No decision rests on it.
    after_a_gap: bool = False  # Nothing was read for a while, as during a suspend.


class ModelsListed(PolicyEvent, frozen=True):
    server: str
    asked_at: float
    listing: Listing | None
    cause: str | None = None  # Why there is no listing.


class CatalogueListed(PolicyEvent, frozen=True):
    server: str
    names: tuple[str, ...]


class ProcessesScanned(PolicyEvent, frozen=True):
    began_at: float
    processes: tuple[Process, ...]


class Patrol(PolicyEvent, frozen=True):
    """A daemon's round, in which it may act unasked. A command that looks once never sends it."""


class DemandMade(PolicyEvent, frozen=True):
    ticket: int
    kind: DemandKind
    caller: Command | None = None
    waited_s: float = 0.0  # How long it had waited before this policy was built.


class RequestRunning(PolicyEvent, frozen=True):
    """Something is passing through a gate that did not wait for the policy. It lasts until `DemandEnded`."""

    ticket: int
    request: GateRequest
    model: str | None  # None: it may be for any of the server's models.


class Observed(PolicyEvent, frozen=True):
    ticket: int


class Examined(PolicyEvent, frozen=True):
    ticket: int
    load: Load | None  # None: its server would refuse the request, or did not say.
    error: str | None = None  # Why it did not say.


class LoadFailed(PolicyEvent, frozen=True):
    ticket: int
    may_retry: bool


class DemandEnded(PolicyEvent, frozen=True):
    """Whoever asked has finished, or has left."""

    ticket: int


class BusyAnswered(PolicyEvent, frozen=True):
    key: Key
    busy: bool | None
    error: str | None = None


class UnloadAnswered(PolicyEvent, frozen=True):
    key: Key
    error: str | None = None
    timed_out: bool = False


class RestoreAnswered(PolicyEvent, frozen=True):
    key: Key
    error: str | None = None


class Ordered(PolicyEvent, frozen=True):
    ticket: int
    order: Order
    caller: Command | None = None


class CommandsEnded(PolicyEvent, frozen=True):
    commands: frozenset[Command]


class Stopping(PolicyEvent, frozen=True):
    pass
