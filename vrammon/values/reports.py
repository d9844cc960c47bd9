"""What vrammon tells: statuses and events. Their JSON is a public interface."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from msgspec import Struct, field, structs

from vrammon.values.hardware import Level, Limit, Pool, State, Vendor

Outcome = Literal["freed", "no_effect", "failed", "dry_run"]
LoadOutcome = Literal["whole", "spilled", "cpu", "failed", "unknown"]
SizeSource = Literal["configured", "measured", "estimated", "unknown"]

LEVEL_EVENTS: tuple[str, ...] = get_args(Level)
RECEIPT_EVENTS = ("evicted", "eviction_failed")
EVENTS = (
    *LEVEL_EVENTS,
    *RECEIPT_EVENTS,
    *("restored", "spilled", "load_failed", "wait_expired", "server_down", "gpu_lost"),
    *("loaded", "server_up", "daemon_started"),
)


def timestamp(unix_time: float | None = None) -> str:
    moment = datetime.now(UTC) if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Holder(Struct, frozen=True, kw_only=True):
    name: str
    server: str | None = None
    pid: int | None = None
    bytes: int | None = None
    unit: str | None = None
    container: str | None = None
    pod: str | None = None
    user: str | None = None
    started: str | None = None


class Verdict(Struct, frozen=True, kw_only=True):
    """Whether a model goes next, and why or why not."""

    server: str
    name: str
    bytes: int | None
    next: bool = False
    reason: str
    state: Literal["loading", "resident", "leaving", "stopped"] = "resident"
    on_cpu: int | None = None
    spilled: bool = False  # it is partly on the CPU for want of room, and not by choice


class Waiter(Struct, frozen=True, kw_only=True):
    who: str
    bytes: int | None
    since: str
    reason: str = ""
    server: str | None = None  # The server at whose gate it waits. None for a launch.
    until: str | None = None  # When its wait ends at the latest.
    priority: int = 0


class Loading(Struct, frozen=True, kw_only=True):
    """A load that has been granted its room, and has not ended."""

    server: str
    model: str
    bytes: int | None
    gpus: tuple[str, ...]
    since: str
    is_start: bool = False  # It is the start of a service.


class KnownModel(Struct, frozen=True, kw_only=True):
    """One row of `vrammon models`."""

    server: str
    model: str
    state: Literal["loading", "resident", "leaving", "stopped", "unloaded", "unknown"]
    needs: int | None
    source: SizeSource
    load_s: float | None
    priority: int = 0
    warm: bool = False


class Gpu(Struct, frozen=True, kw_only=True):
    """One GPU at one moment. None is unknown, or does not apply."""

    id: str
    vendor: Vendor
    name: str
    gfx: str | None
    unified: bool | None
    state: State
    ordinals: tuple[int, ...] | None
    vram: Pool | None
    gtt: Pool | None
    combined: float | None
    pressure: float | None
    available: int | None
    limit: Limit | None
    level: Level
    contended: bool | None
    cause: str | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()
    unowned: int | None = None
    evictable: int | None = None
    models: tuple[Verdict, ...] = ()
    driver: int = 0  # the part of `unowned` that the driver keeps for itself
    reserved: int = 0
    waiting: tuple[Waiter, ...] = ()
    lost: bool = False
    remedy: str | None = None  # What to do if it is gone or cannot be measured.


class ServerState(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    up: bool | None  # None before its first answer
    cause: str | None = None
    url: str | None = None
    gate: str | None = None
    gate_cause: str | None = None  # why it is not listening
    failed_loads: tuple[str, ...] = ()
    hanging_loads: tuple[str, ...] = ()
    takes_no_gpu: bool = False  # Its last load had room and took none of it, so nothing is evicted for it.
    bypassed: str | None = None  # When a model was last loaded around its gate, if that was within a day.


class Pin(Struct, frozen=True):
    name: str
    until: str | None = None


class Status(Struct, frozen=True, kw_only=True):
    gpus: tuple[Gpu, ...]
    servers: tuple[ServerState, ...] = ()
    unplaced: tuple[Verdict, ...] = ()  # models on none of these GPUs
    loading: tuple[Loading, ...] = ()
    time: str = field(default_factory=timestamp)
    daemon: bool = False
    dry_run: bool = False
    simulated: bool = False
    paused_until: str | None = None
    reload_refused: str | None = None  # Why the last reload was refused, if it was.
    pins: tuple[Pin, ...] = ()  # those made by `vrammon pin`


class Event(Struct, frozen=True, kw_only=True):
    """Something that happened. An eviction's event is also its receipt."""

    event: str
    time: str
    gpu: str  # empty if it concerns none
    level: Level
    previous_level: Level | None
    pressure: float | None
    available: int | None
    contended: bool | None
    server: str | None = None
    model: str | None = None
    outcome: Outcome | LoadOutcome | None = None
    expected_bytes: int | None = None
    freed_bytes: int | None = None
    reason: str | None = None
    demanded_by: str | None = None
    message: str = ""
    short: bool = False  # Only in a receipt: the model freed far less than it held.
    # Only a `loaded` event has the rest. Its `reason` is what it waited for.
    gated: bool | None = None
    client: str | None = None
    waited_s: float | None = None
    load_s: float | None = None
    took_bytes: int | None = None
    evicted: tuple[str, ...] | None = None  # The models that vrammon evicted for it.
    dropped: tuple[str, ...] | None = None  # The models that its server dropped for it.


class Records(NamedTuple):
    """All that is stored. Each list is oldest first."""

    receipts: Sequence[Event] = ()
    events: Sequence[Event] = ()
    loads: Sequence[Event] = ()

    def since(self, time: str | None) -> "Records":
        return Records(*([event for event in log if event.time >= (time or "")] for log in self))


SERVER_FIELDS = ("server", "model", "outcome", "expected_bytes", "freed_bytes", "reason", "demanded_by")
RECEIPT_FIELDS = ("short",)
LOAD_FIELDS = ("gated", "client", "waited_s", "load_s", "took_bytes", "evicted", "dropped")


def event_without_gpu(name: str, message: str) -> Event:
    """Returns an event that happens now, and concerns no GPU and no server."""
    return Event(
        event=name,
        time=timestamp(),
        gpu="",
        level="unknown",
        previous_level=None,
        pressure=None,
        available=None,
        contended=None,
        message=message,
    )


def is_receipt(event: Event) -> bool:
    return event.event in RECEIPT_EVENTS


def fields_of_other_kinds(event: Event) -> tuple[str, ...]:
    """Returns the names of the fields that only a receipt or only a load has, unless this event is one."""
    if is_receipt(event):
        return LOAD_FIELDS
    return RECEIPT_FIELDS if event.event == "loaded" else (*RECEIPT_FIELDS, *LOAD_FIELDS)


def record_fields(event: Event) -> dict[str, object]:
    """Returns the event as the history gives it."""
    left_out = fields_of_other_kinds(event)
    return {name: value for name, value in structs.asdict(event).items() if name not in left_out}


def event_fields(event: Event) -> dict[str, object]:
    """Returns the event as a hook gets it, with the fields of a server only if it concerns one."""
    fields = record_fields(event)
    return fields if event.server else {name: value for name, value in fields.items() if name not in SERVER_FIELDS}
