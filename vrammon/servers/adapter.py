"""The protocol behind which every server sits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from urllib.parse import urlsplit

from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed, Traits


class ServerError(Exception):
    """The message is safe to show: it quotes no key and no reply."""


class Adapter(ABC):
    traits: Traits

    @abstractmethod
    async def models(self) -> Sequence[Listed]:
        """What holds memory now. This must never load, wake or keep alive a model."""

    @abstractmethod
    async def unload(self, name: str) -> None:
        """Ask for this one model to go. The caller checks that it went."""

    async def is_busy(self, name: str) -> bool | None:
        """Asked just before an unload, of a server with the trait `asks_busy`."""
        return None

    async def restore(self, name: str) -> None:
        """Called for a server with the trait `needs_restore`."""
        raise ServerError("it cannot be restored")

    async def identify(self) -> None:  # noqa: B027
        """Called when its processes could not be matched to its models, to learn more for the next list."""

    async def close(self) -> None:  # noqa: B027
        """Release connections."""


def traits_of(settings: ServerSettings, **abilities: bool) -> Traits:
    return Traits(
        name=settings.name,
        kind=settings.kind,
        gpus=settings.gpus,
        port=urlsplit(settings.url).port,
        unit=settings.unit,
        interrupt=settings.interrupt,
        **abilities,
    )
