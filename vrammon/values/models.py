"""Models, and the servers that hold them."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

Key = tuple[str, str]  # server, model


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
    device: Literal["gpu", "cpu", "elsewhere"] = "gpu"
    loading: bool = False
    loads: int = 1  # finished loads or jobs; a rise means that its memory has just settled
    activity: float | None = None  # moves when the model is used, and is higher for a later use
    port: int | None = None  # of the process that runs it
    weights: str | None = None  # the file name that this process was given
    obstacle: str | None = None  # why it cannot be unloaded safely


class Traits(Struct, frozen=True, kw_only=True):
    """What the policy needs to know about a server."""

    name: str
    kind: str
    gpus: tuple[str, ...] = ()
    port: int | None = None
    unit: str | None = None
    interrupt: bool = False
    drains: bool = False  # it finishes requests before it unloads
    asks_busy: bool = False  # busy is not in its list, but can be asked for
    needs_restore: bool = False
    hides_loading: bool = False  # a model's process holds memory before the model is listed
    lists_early: bool = False  # a model may be listed before it holds memory
