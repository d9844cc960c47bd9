"""What the daemon remembers across its own restart. This is a stored format."""

from msgspec import Struct, field

from vrammon.values.models import Key


class Note(Struct, frozen=True):
    """A GPU's room at the moment from which growth is counted."""

    available: int
    spilled: int | None = None  # GTT in use, on a discrete AMD card


class Sleeper(Struct, frozen=True):
    """A model that vrammon stopped, and that does not come back by itself."""

    server: str
    model: str
    bytes: dict[str, int]  # what it needs back, by GPU id


class Command(Struct, frozen=True):
    """A process started by `vrammon exec`. A pid alone may be reused."""

    pid: int
    started: int


class Saved(Struct, frozen=True, kw_only=True):
    boot_id: str | None = None
    models: frozenset[Key] = frozenset()  # loaded when the notes were saved
    notes: dict[str, Note] = field(default_factory=dict)
    sleepers: tuple[Sleeper, ...] = ()
    commands: tuple[Command, ...] = ()
