"""What comes out of the policy: what to do."""

from typing import Literal

from msgspec import Struct

from vrammon.values.hardware import Level, Measure
from vrammon.values.launches import Answer
from vrammon.values.models import Key, Wanted
from vrammon.values.reports import Event
from vrammon.values.saved import Saved, Sizes


class Action(Struct, frozen=True):
    pass


class ListModels(Action, frozen=True):
    server: str
    wanted: Wanted


class ListCatalogue(Action, frozen=True):
    server: str


class ScanProcesses(Action, frozen=True):
    pass


class Observe(Action, frozen=True):
    """Scan and list anew, then read the GPUs, and then say `Observed`. Only the `awaited` servers may be slow."""

    ticket: int
    lists: tuple[ListModels, ...]
    awaited: frozenset[str]
    scan: bool
    wake: frozenset[str]  # The vendors whose cards are about to be used.


class AskBusy(Action, frozen=True):
    key: Key
    name: str


class Unload(Action, frozen=True):
    key: Key
    name: str


class Restore(Action, frozen=True):
    key: Key
    name: str


class Warm(Action, frozen=True):
    """Make a `GateRequest` for this model, and load the model if that is forwarded."""

    server: str
    name: str
    options: str | None


class Reply(Action, frozen=True):
    """For whoever holds the ticket."""

    ticket: int


class Progress(Reply, frozen=True):
    text: str


class Examine(Reply, frozen=True):
    """Find out what this request would load, on GPUs of this size."""

    gpu_bytes: int


class Forward(Reply, frozen=True):
    model: str | None = None  # The name under which its server lists the model, if that is known.


class Conclude(Reply, frozen=True):
    answer: Answer


class Measured(Action, frozen=True):
    """What a reading came to."""

    gpus: tuple[Measure, ...]
    levels: tuple[Level, ...]


class Emit(Action, frozen=True):
    event: Event


class Log(Action, frozen=True):
    severity: Literal["info", "warning"]
    text: str
    fields: dict[str, object]


class Save(Action, frozen=True):
    record: Saved | Sizes


class WakeAt(Action, frozen=True):
    """Read the GPUs again by then."""

    time: float
