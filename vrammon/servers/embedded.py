"""A server that an embedding program offers through the library."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec import structs

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.servers.adapter import CHEAP, Adapter
from vrammon.values.models import Listed, Server, ServerSettings, Wanted
from vrammon.values.pci import pci_address

T = TypeVar("T")

LIST_TIMEOUT_S, UNLOAD_TIMEOUT_S = 3.0, 60.0


class Embedded(Adapter):
    kind = "embedded"

    def __init__(self, server: Server) -> None:
        super().__init__(ServerSettings(kind=self.kind, name=server.name))
        self._server = server

    @classmethod
    def address_of(cls, settings: ServerSettings) -> str:
        return f"embedded:{settings.name}"

    async def models(self, wanted: Wanted = CHEAP) -> list[Listed]:
        return await _guarded(self._list, LIST_TIMEOUT_S)

    async def unload(self, name: str) -> None:
        await _guarded(lambda: self._server.unload(name), UNLOAD_TIMEOUT_S)

    async def _list(self) -> list[Listed]:
        models = [Listed(*structs.astuple(model)) for model in await self._server.models()]
        return [structs.replace(model, gpus=tuple(map(pci_address, model.gpus))) for model in models]


async def _guarded(call: Callable[[], Awaitable[T]], timeout_s: float) -> T:
    try:
        async with asyncio.timeout(timeout_s):
            return await call()
    except TimeoutError:
        raise CallTimeout(f"no answer in {timeout_s:g} s") from None
    except Exception as error:
        raise CallError(f"it raised {error!r}") from error
