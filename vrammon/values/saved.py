"""What the daemon remembers across its own restart. These are stored formats: a field may be added, with a default."""

from msgspec import Struct, field

from vrammon.values.launches import Device
from vrammon.values.reports import Event


class Baseline(Struct, frozen=True, omit_defaults=True):
    """A GPU's room at the moment from which growth is counted."""

    available: int
    spilled: int | None = None  # GTT in use, on a discrete AMD card
    held: dict[str, int] = field(default_factory=dict)  # by each model and process


class Stopped(Struct, frozen=True, omit_defaults=True):
    """A model that vrammon stopped, and that does not come back by itself."""

    server: str
    model: str
    bytes: dict[str, int]  # what it needs back, by GPU id
    address: str | None = None
    spare: dict[str, int] = field(default_factory=dict)  # what was left beside it, before whatever it gave way to
    on_request: bool = False  # only a request at its gate brings it back


class Command(Struct, frozen=True):
    """A running process. A pid alone may be reused."""

    pid: int
    started: int


class Reservation(Struct, frozen=True, kw_only=True):
    """Bytes that were granted, and may not be granted again before they are taken."""

    id: str
    who: str
    since: float  # monotonic
    bytes: dict[str, int] = field(default_factory=dict)  # by GPU id
    commands: tuple[Command, ...] = ()  # it lasts while any of these runs
    devices: tuple[Device, ...] = ()
    hold: bool = False
    starting_engine: bool = False
    own_before: dict[str, int] = field(default_factory=dict)
    unexplained_before: dict[str, int] = field(default_factory=dict)


class Saved(Struct, frozen=True, kw_only=True):
    boot_id: str | None = None
    models: frozenset[tuple[str, str]] = frozenset()  # by server and name: those loaded when the baselines were saved
    baselines: dict[str, Baseline] = field(name="notes", default_factory=dict)
    stopped: tuple[Stopped, ...] = field(name="sleepers", default=())
    commands: tuple[Command, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    paused_until: float | None = None  # monotonic
    pins: dict[str, float | None] = field(default_factory=dict)  # by name, with their ends
    kept_cold: frozenset[tuple[str, str]] = frozenset()  # Warm models that were unloaded by hand, by address and name.
    unloading: tuple[Event, ...] = ()  # The receipts of the unloads that are under way, without their outcomes.

    def after_reboot(self) -> "Saved":
        lasting_pins: dict[str, float | None] = {name: None for name, until in self.pins.items() if until is None}
        return Saved(pins=lasting_pins, unloading=self.unloading)


class Size(Struct, frozen=True):
    """What a model was seen to take."""

    server: str  # its address
    model: str
    variant: str
    bytes: dict[str, int]  # by GPU id
    whole: bool  # False if that is only a guess at the whole model, such as its weights alone.
    certain: int | None = None  # if the counters told, the part that cannot have been a neighbour's growth
    checked: bool = False  # Its load was checked. A size from an earlier release may be that of a spill.
    at_least: bool = False  # The model may have been partly on the CPU, so that its real size is unknown.
    room: int = 0  # The free memory, reserves included, that a spill has shown it to need.
    refuted_needs: int = 0  # A configured `needs` with which it spilled or failed.
    load_s: float | None = None
    options: str | None = None  # The `Use.options` of that load, with which a warm model is loaded again.


class Sizes(Struct, frozen=True):
    sizes: tuple[Size, ...] = ()
    # By a server's address, the GPUs that it has passed over, and so probably cannot see.
    skipped_gpus: dict[str, frozenset[str]] = field(default_factory=dict)
