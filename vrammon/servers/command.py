"""Any other server, through the user's own commands. It is one model, named after the server."""

from typing import Any
from zlib import crc32

from msgspec import structs

from vrammon.servers.adapter import CHEAP, Adapter
from vrammon.servers.service.adapter import Service
from vrammon.values.models import Abilities, Listed, ServerSettings, Wanted


class CommandServer(Adapter):
    kind = "command"
    abilities = Abilities(one_model=True, lists_early=True)

    def __new__(cls, settings: ServerSettings) -> Any:
        """Makes a service of an entry that has a `url`."""
        return Service(settings) if settings.url else super().__new__(cls)

    def __init__(self, settings: ServerSettings) -> None:
        from vrammon.servers.service.commands import Commands

        super().__init__(settings)
        self.traits = structs.replace(
            self.traits, needs_restore=bool(settings.restore), loadable=bool(settings.restore)
        )
        self._commands = Commands(settings)

    @classmethod
    def address_of(cls, settings: ServerSettings) -> str:
        """Without a URL it is known by its commands. They may hold a secret, and an address is stored."""
        if settings.url:
            return Service.address_of(settings)
        return f"command:{crc32(ascii((settings.test, settings.unload)).encode()):08x}"

    async def models(self, wanted: Wanted = CHEAP) -> list[Listed]:
        if not (await self._commands.ask()).is_running:
            return []
        return [Listed(self.traits.name, busy=await self._commands.is_busy())]

    async def unload(self, name: str) -> None:
        await self._commands.stop()

    async def restore(self, name: str) -> None:
        await self._commands.start(self.settings.timeout_s)
