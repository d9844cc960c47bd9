"""Any other server, through the user's own commands. It is one model, named after the server."""

from zlib import crc32

from msgspec import structs

from vrammon.plumbing.errors import CallError
from vrammon.servers.adapter import CHEAP, Adapter
from vrammon.values.models import Abilities, Listed, ServerSettings, Wanted

ASK_TIMEOUT_S = 5.0


class CommandServer(Adapter):
    kind = "command"
    abilities = Abilities(one_model=True, lists_early=True)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self.traits = structs.replace(self.traits, needs_restore=bool(settings.restore))

    @classmethod
    def address_of(cls, settings: ServerSettings) -> str:
        """It has none, so it is known by its commands. They may hold a secret, and an address is stored."""
        return f"command:{crc32(ascii((settings.test, settings.unload)).encode()):08x}"

    async def models(self, wanted: Wanted = CHEAP) -> list[Listed]:
        if await self._ask(self.settings.test) != 0:
            return []
        # Any other status is a broken probe, which must not pass for idle.
        busy = {0: True, 1: False}.get(await self._ask(self.settings.busy)) if self.settings.busy else None
        return [Listed(self.traits.name, busy=busy)]

    async def unload(self, name: str) -> None:
        await self._do(self.settings.unload)

    async def restore(self, name: str) -> None:
        await self._do(self.settings.restore)

    async def _ask(self, argv: tuple[str, ...]) -> int:
        return await _status(argv, min(ASK_TIMEOUT_S, self.settings.timeout_s), spare_offspring=False)

    async def _do(self, argv: tuple[str, ...]) -> None:
        if status := await _status(argv, self.settings.timeout_s, spare_offspring=True):
            raise CallError(f"{argv[0]} exited with status {status}")


async def _status(argv: tuple[str, ...], timeout_s: float, *, spare_offspring: bool) -> int:
    from vrammon.plumbing import children

    status = (await children.run(argv, timeout_s, capture=None, spare_offspring=spare_offspring)).status
    if status < 0:
        raise CallError(f"{argv[0]} was killed by signal {-status}")
    return status
