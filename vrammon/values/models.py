"""Models, and the servers that hold them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct, field

from vrammon.values.names import Patterns

Key = tuple[str, str]  # a server's address, and a model's name there
Placement = Literal["gpu", "cpu", "elsewhere", "remote"]


class Model(Struct, frozen=True):
    """A loaded model, as its server describes it."""

    name: str
    size: int | None = None  # bytes of GPU memory
    busy: bool | None = False  # None: the server cannot tell
    last_used: float | None = None  # time.monotonic()
    pinned: bool = False
    pid: int | None = None
    gpus: tuple[str, ...] = ()  # PCI addresses, where the server knows them


class Server(Protocol):
    """Something that holds models and can let one go."""

    @property
    def name(self) -> str: ...

    async def models(self) -> Sequence[Model]:
        """List what is loaded now, without loading or keeping anything alive."""

    async def unload(self, name: str) -> None:
        """Free that model's memory, or raise."""


class Listed(Model, frozen=True):
    """A model with what the built-in servers can add."""

    aliases: tuple[str, ...] = ()
    aliases_unknown: str | None = None  # why it may have others
    device: Placement = "gpu"
    on_cpu: int | None = None  # bytes that are off the GPU, where its server tells
    loading: bool = False
    loads: int = 1  # finished loads or jobs; a rise means that its memory has just settled
    activity: float | None = None  # moves when the model is used, and is higher for a later use
    port: int | None = None  # of the process that runs it
    weights: str | None = None  # the file name that this process was given
    variant: str | None = ""  # whatever decides its size; None where the list does not show that
    options: str | None = None  # those of a `Use` that it is known to serve as it is
    doubtful: bool = False  # only its processes can show whether it holds anything
    obstacle: str | None = None  # why it cannot be unloaded safely
    if_nothing_is_freed: str | None = None  # the obstacle that an unload without effect would prove


class Wanted(Struct, frozen=True):
    """What a list should find out beyond the cheap."""

    pins: Patterns = field(default_factory=Patterns)  # whether a loaded model also goes by one of these
    processes: bool = False  # its processes could not be matched to its models
    anew: bool = False  # a model may go on this list, so nothing remembered will do
    still: bool = False  # no memory has moved since the last list


class Listing(Struct, frozen=True):
    models: tuple[Listed, ...] = ()
    failed: dict[str, str] = field(default_factory=dict)  # models whose last load failed, with a mark of that try


class Use(Struct, frozen=True):
    """What a request at a gate asks for."""

    model: str
    options: str | None = None  # those that make its server load the model anew when they change
    autoload: bool | None = None  # whether it may load the model, if it says
    path: str = ""  # where it matters which route was taken


class Load(Struct, frozen=True):
    """What that would load, as its server tells."""

    model: str
    estimate: int | None = None
    variant: str = ""
    device: Placement = "gpu"
    aliases: tuple[str, ...] = ()
    is_split: bool = False  # its options keep a part on the CPU, so the estimate is only the most
    replaces: str | None = None  # a loaded model that its server gives up for it, however much room there is


class Abilities(Struct, frozen=True, kw_only=True):
    """What is true of every server of one kind."""

    one_model: bool = False
    drains: bool = False  # it finishes requests before it unloads
    asks_busy: bool = False  # busy is not in its list, but can be asked for
    needs_restore: bool = False
    hides_loading: bool = False  # a model's process holds memory before the model is listed
    lists_early: bool = False  # a model may be listed before it holds memory
    lists_weights: bool = False  # the size that it lists leaves the context out
    remembers_use: bool = False  # a later list shows whatever use an earlier one would have
    swaps: bool = False  # it unloads its own models to load another
    spills: bool = False  # short of memory it runs slowly, where others fail
    queues_jobs: bool = False  # a request is answered at once, and its work follows


class Traits(Abilities, frozen=True, kw_only=True):
    """What the policy needs to know about one server."""

    name: str
    kind: str
    address: str  # what it is known by, whatever it is called
    url: str | None = None
    gpus: tuple[str, ...] = ()
    port: int | None = None
    unit: str | None = None
    interrupt: bool = False
    gated: bool = False
    obstacle: str | None = None  # why none of its models may go

    def key(self, model: str) -> Key:
        return self.address, "" if self.one_model else model


class ServerSettings(Struct, frozen=True, kw_only=True):
    kind: str
    name: str
    gpus: tuple[str, ...] = ()
    unit: str | None = None
    interrupt: bool = False
    url: str = ""
    gate: tuple[str, int] | None = None
    api_key_file: Path | None = None
    test: tuple[str, ...] = ()
    unload: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    busy: tuple[str, ...] = ()
    timeout_s: float = 60.0
