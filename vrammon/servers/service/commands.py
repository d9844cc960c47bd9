"""Runs a server through the user's own commands."""

from vrammon.plumbing import children
from vrammon.plumbing.errors import CallError
from vrammon.servers.service.manager import Manager, RunState
from vrammon.values.models import ServerSettings

TEST_TIMEOUT_S = 5.0  # `test` and `busy` run every 2 s.


class Commands(Manager):
    start_is_repeatable = False  # A user's script may start a second copy.
    start_timed_out = "`restore` did not return; it must start the server in the background"

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings.url)
        self._settings = settings

    async def ask(self) -> RunState:
        # `test` may be a health check, so a "no" does not show that a start has failed.
        return RunState(await self._test(self._settings.test) == 0)

    async def still_holds(self, state: RunState) -> bool:
        return not state.is_running and await self.port_is_closed()

    async def is_busy(self) -> bool | None:
        if not self._settings.busy:
            return None
        # Any other status is a broken probe, which must not pass for idle.
        return {0: True, 1: False}.get(await self._test(self._settings.busy))

    async def start(self, timeout_s: float) -> None:
        await _do(self._settings.restore, timeout_s)

    async def stop(self) -> None:
        await _do(self._settings.unload, self._settings.timeout_s)

    async def _test(self, argv: tuple[str, ...]) -> int:
        return await _status(argv, min(TEST_TIMEOUT_S, self._settings.timeout_s), spare_offspring=False)


async def _do(argv: tuple[str, ...], timeout_s: float) -> None:
    if status := await _status(argv, timeout_s, spare_offspring=True):
        raise CallError(f"{argv[0]} exited with status {status}; run it by hand to see why")


async def _status(argv: tuple[str, ...], timeout_s: float, *, spare_offspring: bool) -> int:
    status = (await children.run(argv, timeout_s, capture=None, spare_offspring=spare_offspring)).status
    if status < 0:
        raise CallError(f"{argv[0]} was killed by signal {-status}")
    return status
