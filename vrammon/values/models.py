"""Models, and the servers that hold them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from vrammon.values.names import Patterns
from vrammon.values.text import MIB

Key = tuple[str, str]  # a server's address, and a model's name there
Placement = Literal["gpu", "cpu", "elsewhere", "remote"]
# How a server chooses among GPUs:
# - fixed: it always uses the same ones, which only its `gpus` or its last load can tell.
# - freest: it takes the GPU with the most free memory if the model fits there, and otherwise spreads the model.
# - split: it spreads every model over all of them.
GpuChoice = Literal["fixed", "freest", "split"]
# When a server drops its own models to load another:
# - memory: when the new one does not fit beside them.
# - count: when it would hold more than `Load.max_models`.
# - groups: by a configuration that it does not show, so it may or may not.
Drops = Literal["memory", "count", "groups", "never"]

DEFAULT_RESERVE_BYTES = 256 * MIB  # A runtime needs some scratch memory, even where its server keeps none free.


class OwnCall(NamedTuple):
    """A call to another server that a workflow may make."""

    port: int
    model: str = ""  # Empty if the workflow does not say which.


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
    expires_at: float | None = None  # When its server will unload it unless it is used, on the monotonic clock.
    landed_on: tuple[str, ...] = ()  # The GPUs on which the policy saw its load take memory.
    calls: frozenset[OwnCall] = frozenset()  # Those of the workflow of its running job.
    is_inelastic: bool = False  # Its context seems to have been set where its `Load` could not see that.
    doubtful: bool = False  # only its processes can show whether it holds anything
    obstacle: str | None = None  # why it cannot be unloaded safely
    if_nothing_is_freed: str | None = None  # the obstacle that an unload without effect would prove


class Wanted(Struct, frozen=True):
    """What a list should find out beyond the cheap."""

    pins: Patterns = field(default_factory=Patterns)  # whether a loaded model also goes by one of these
    processes: bool = False  # its processes could not be matched to its models
    anew: bool = False  # a model may go on this list, so nothing remembered will do
    still: bool = False  # no memory has moved since the last list
    calls: bool = False  # Another server has a gate, which a running job may call.


class Listing(Struct, frozen=True):
    models: tuple[Listed, ...] = ()
    failed: dict[str, str] = field(default_factory=dict)  # models whose last load failed, with a mark of that try


class Use(Struct, frozen=True):
    """What a request at a gate asks for."""

    model: str
    options: str | None = None  # The options that change the model's size, or the digest of a workflow. Never prose.
    autoload: bool | None = None  # Whether the request may load the model, if it says.
    path: str = ""  # The route, where that matters.
    keep_alive_s: float | None = None  # How soon after this request its server is told to unload the model.
    calls: frozenset[OwnCall] = frozenset()  # Those of its workflow.
    features: frozenset[str] = frozenset()  # What the model must support, or its server refuses the request.
    may_be_light: bool = False  # It may only fetch a page, so what a service holds afterwards is not its whole size.


class Load(Struct, frozen=True):
    """What a request would load, as its server tells."""

    model: str  # The name under which the server will list it.
    estimate: int | None = None  # The bytes that it takes when it is whole on one GPU.
    variant: str = ""  # Whatever decides its size. Measured sizes are remembered under this.
    device: Placement = "gpu"
    aliases: tuple[str, ...] = ()
    is_split: bool = False  # Its options keep a part on the CPU, so the estimate is only an upper bound.
    replaces: str | None = None  # A loaded model that the server drops for it, however much room there is.
    max_models: int | None = None  # The server drops its least recently used models to stay within this number.
    companions: tuple[str, ...] = ()  # Other models that the same request uses. The estimate has the absent ones.
    options: str | None = None  # What `Listed.options` will show. A model that shows this is not loaded again.
    is_elastic: bool = False  # It grows into whatever is free, and the estimate is the least that it needs.
    is_listed_early: bool = False  # Its server lists it as loaded before it has taken its memory.
    extra_device_bytes: int = 0  # What it takes in addition for each GPU after the first.
    layer_bytes: int = 0  # Its average layer with that layer's cache, which is the least that can spill.
    ordinals: tuple[int, ...] = ()  # The devices that its options confine it to, as their runtime numbers them.
    # These three overrule the server's `Abilities` where the load's options do.
    reserve: int | None = None
    gpu_choice: GpuChoice | None = None
    spills: bool | None = None


class Abilities(Struct, frozen=True, kw_only=True):
    """What is true of every server of one kind."""

    one_model: bool = False
    drains: bool = False  # It finishes running requests before it unloads.
    asks_busy: bool = False  # Its list does not show whether a model is busy, but it can be asked.
    needs_restore: bool = False  # An unloaded model does not come back by itself.
    is_service: bool = False  # To unload it is to stop it, and a request at its gate starts it.
    loadable: bool = False  # It can be told to load a model.
    hides_loading: bool = False  # A model's process holds memory before the model is listed.
    lists_early: bool = False  # A model may be listed before it holds memory.
    lists_weights: bool = False  # The size that it lists leaves the context out.
    remembers_use: bool = False  # A later list shows whatever use an earlier one would have.
    queues_jobs: bool = False  # A request is answered at once, and its work follows.
    spills: bool = False  # Short of memory, it puts layers on the CPU where other servers fail.
    hides_spills: bool = False  # Its list does not show that.
    reserve: int = DEFAULT_RESERVE_BYTES  # What it must see free on each device, beyond what the model takes.
    gpu_choice: GpuChoice = "fixed"
    drops: Drops = "never"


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
    gate_ports: frozenset[int] = frozenset()  # The ports on which its gate listens.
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
    gates: tuple[tuple[str, int], ...] = ()  # The addresses of its gate.
    hosts: frozenset[str] = frozenset()  # The names that its gate replaces in a Host header, in lower case.
    api_key_file: Path | None = None
    test: tuple[str, ...] = ()
    unload: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    busy: tuple[str, ...] = ()
    timeout_s: float = 60.0
    container: str | None = None
    health: str | None = None  # The path that answers when a service is ready.
    passive: tuple[str, ...] = ()  # The paths that a service's clients poll.
