"""Any other server, through the user's own commands. It is one model, named after the server."""

from vrammon.plumbing import children
from vrammon.servers.adapter import Adapter, ServerError, traits_of
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed

ASK_TIMEOUT_S = 5.0


class CommandServer(Adapter):
    def __init__(self, settings: ServerSettings) -> None:
        self.traits = traits_of(settings, needs_restore=bool(settings.restore), lists_early=True)
        self._settings = settings

    async def models(self) -> list[Listed]:
        if await self._ask(self._settings.test) != 0:
            return []
        # Any other status is a broken probe, which must not pass for idle.
        busy = {0: True, 1: False}.get(await self._ask(self._settings.busy)) if self._settings.busy else None
        return [Listed(self.traits.name, busy=busy)]

    async def unload(self, name: str) -> None:
        await self._do(self._settings.unload)

    async def restore(self, name: str) -> None:
        await self._do(self._settings.restore)

    async def _ask(self, argv: tuple[str, ...]) -> int:
        return await _status(argv, min(ASK_TIMEOUT_S, self._settings.timeout_s), spare_offspring=False)

    async def _do(self, argv: tuple[str, ...]) -> None:
        if status := await _status(argv, self._settings.timeout_s, spare_offspring=True):
            raise ServerError(f"{argv[0]} exited with status {status}")


async def _status(argv: tuple[str, ...], timeout_s: float, *, spare_offspring: bool) -> int:
    try:
        status = (await children.run(argv, timeout_s, capture=None, spare_offspring=spare_offspring)).status
    except children.ChildError as error:
        raise ServerError(str(error)) from None
    if status < 0:
        raise ServerError(f"{argv[0]} was killed by signal {-status}")
    return status
