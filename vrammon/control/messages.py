"""What goes over the control socket."""

from msgspec import Struct, field

from vrammon.values.demands import Order, UnloadDemand
from vrammon.values.launches import Answer, Request
from vrammon.values.reports import Event, KnownModel, Status

MAX_ASK_BYTES = 256 * 1024

Trends = dict[str, list[tuple[float, float | None]]]  # by GPU: seconds ago, and pressure


class _Ask(Struct, tag=True):
    root: str


class AskStatus(_Ask):
    pass


class AskOverview(_Ask):
    """The status as it stands, with what led to it."""


class AskHistory(_Ask):
    pass


class AskModels(_Ask):
    pass


class AskRoom(_Ask):
    request: Request


class AskRemoval(_Ask):
    removal: UnloadDemand


class AskLoad(_Ask):
    name: str


class GiveOrder(_Ask):
    order: Order


class AskReload(_Ask):
    pass


class _Reply(Struct, tag=True):
    pass


class Greeting(_Reply):
    """Always first. The daemon goes on only if the roots are the same."""

    root: str
    configs: tuple[str, ...] = ()  # the file that it reads or, with none, those that it looks for


class Progress(_Reply):
    text: str


class Refused(_Reply):
    reason: str


class Done(_Reply):
    status: Status | None = None
    hidden_processes: int = 0
    receipts: tuple[Event, ...] = ()
    events: tuple[Event, ...] = ()
    loads: tuple[Event, ...] = ()
    models: tuple[KnownModel, ...] = ()
    trends: Trends = field(default_factory=dict)
    answer: Answer = Answer()


Ask = AskStatus | AskOverview | AskHistory | AskModels | AskRoom | AskRemoval | AskLoad | GiveOrder | AskReload
Reply = Greeting | Progress | Refused | Done
