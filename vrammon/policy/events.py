"""What goes in at the door: what was seen or asked, and when."""

from msgspec import Struct

from vrammon.settings import Settings
from vrammon.values.hardware import Process, Sample
from vrammon.values.models import Key, Listing, Load, Traits
from vrammon.values.saved import Command, Saved, Sizes
from vrammon.values.wishes import Order, Wish


class Event(Struct, frozen=True, kw_only=True):
    at: float  # monotonic


class Configured(Event, frozen=True):
    settings: Settings
    servers: tuple[Traits, ...]


class Resumed(Event, frozen=True):
    saved: Saved
    sizes: Sizes


class GpusRead(Event, frozen=True):
    sample: Sample
    unix_time: float  # for telling, never for deciding
    after_a_gap: bool = False  # nobody was looking, as during a suspend


class ModelsListed(Event, frozen=True):
    server: str
    asked_at: float
    listing: Listing | None
    cause: str | None = None  # why there is none


class ProcessesScanned(Event, frozen=True):
    began_at: float
    processes: tuple[Process, ...]


class Patrol(Event, frozen=True):
    """A daemon's round, in which it may act unasked. A command that looks once never sends it."""


class DemandMade(Event, frozen=True):
    ticket: int
    wish: Wish
    caller: Command | None = None


class Looked(Event, frozen=True):
    ticket: int


class Examined(Event, frozen=True):
    ticket: int
    load: Load | None  # None: its server would refuse the request
    error: str | None = None  # or else it did not say


class LoadFailed(Event, frozen=True):
    ticket: int
    may_retry: bool


class DemandEnded(Event, frozen=True):
    """Whoever asked has finished, or has left."""

    ticket: int


class BusyAnswered(Event, frozen=True):
    key: Key
    busy: bool | None
    error: str | None = None


class UnloadAnswered(Event, frozen=True):
    key: Key
    error: str | None = None
    timed_out: bool = False


class RestoreAnswered(Event, frozen=True):
    key: Key
    error: str | None = None


class Ordered(Event, frozen=True):
    ticket: int
    order: Order
    caller: Command | None = None


class CommandsEnded(Event, frozen=True):
    commands: frozenset[Command]


class Stopping(Event, frozen=True):
    pass
