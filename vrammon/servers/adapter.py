"""What every server's file declares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple
from urllib.parse import urlsplit

from msgspec import structs

from vrammon.plumbing.errors import CallError
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Traits, Use, Wanted


class Program(NamedTuple):
    """A process, for a server's file to recognise."""

    name: str
    argv: list[str]
    folder: Callable[[], str]

    @property
    def script(self) -> list[str]:
        return self.argv[1:3] if self.name.startswith("python") else []


CHEAP = Wanted()


class Adapter(ABC):
    """Every call raises CallError."""

    kind: ClassVar[str]
    port: ClassVar[int | None] = None
    programs: ClassVar[tuple[str, ...]] = ()
    abilities: ClassVar[Abilities] = Abilities()
    hides_busy: ClassVar[bool] = False  # and it would cut a request

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.failed_loads: dict[str, str] = {}  # as of the last list: a mark of the try, by model
        self.traits = Traits(
            **structs.asdict(self.abilities),
            name=settings.name,
            kind=settings.kind,
            address=self.address_of(settings),
            url=settings.url or None,
            gpus=settings.gpus,
            port=urlsplit(settings.url).port,
            unit=settings.unit,
            interrupt=settings.interrupt,
            gated=bool(settings.gates),
            gate_ports=frozenset(port for _, port in settings.gates if port),
        )

    @classmethod
    def address_of(cls, settings: ServerSettings) -> str:
        return settings.url.replace("://localhost:", "://127.0.0.1:")

    @classmethod
    def runs_as(cls, program: Program) -> bool:
        return program.name in cls.programs or program.argv[0].rpartition("/")[2] in cls.programs

    @abstractmethod
    async def models(self, wanted: Wanted = CHEAP) -> Sequence[Listed]:
        """What holds memory now. This must never load, wake or keep alive a model."""

    @abstractmethod
    async def unload(self, name: str) -> None:
        """Ask for this one model to go. The caller checks that it went."""

    async def catalogue(self) -> list[str]:
        """The names of all the models that it has, loaded or not."""
        return [self.traits.name]

    async def is_busy(self, name: str) -> bool | None:
        """Asked just before an unload, of a server that `asks_busy`."""
        return None

    async def restore(self, name: str) -> None:
        """Called for a server that `needs_restore`."""
        raise CallError("it cannot be restored")

    async def load(self, use: Use) -> None:
        """Has a `loadable` server load the model as a request with these options would, and returns when it has."""
        raise CallError("it cannot be told to load a model")

    async def examine(self, use: Use, gpu_bytes: int) -> Load | None:
        """Returns what vrammon's own request for this model would load, or None if the server would refuse it."""
        return Load(self.traits.name)

    def use_by_name(self, name: str) -> Use:
        """Returns what a request that names this model, and sets no option, would ask for."""
        return Use(name)

    async def close(self) -> None:  # noqa: B027
        """Release connections."""

    def succeed(self, earlier: "Adapter") -> None:  # noqa: B027
        """Takes over what was learnt of the same server before its entry was edited."""
