"""What goes over the control socket."""

from msgspec import Struct

from vrammon.values.launches import Answer, Request
from vrammon.values.reports import Event, Status

MAX_ASK_BYTES = 256 * 1024


class _Ask(Struct, tag=True):
    root: str


class AskStatus(_Ask):
    pass


class AskHistory(_Ask):
    pass


class AskRoom(_Ask):
    request: Request


class EngineStarted(_Ask):
    pass


class _Reply(Struct, tag=True):
    pass


class Greeting(_Reply):
    """Always first. The daemon goes on only if the roots are the same."""

    root: str


class Progress(_Reply):
    text: str


class Refused(_Reply):
    reason: str


class Done(_Reply):
    status: Status | None = None
    hidden_processes: int = 0
    receipts: tuple[Event, ...] = ()
    answer: Answer | None = None


Ask = AskStatus | AskHistory | AskRoom | EngineStarted
Reply = Greeting | Progress | Refused | Done
