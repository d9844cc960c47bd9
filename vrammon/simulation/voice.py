"""A simulated service. Like a speech server, it has no way to unload its model other than to stop."""

import asyncio
from pathlib import Path
from typing import Self

from aiohttp import web

from vrammon.plumbing.tasks import Tasks
from vrammon.simulation.halo import STEP_S, SimulatedHalo


class SimulatedVoice:
    """It runs while its switch, a file, exists. So the daemon starts and stops it with real commands."""

    name = "voice-assistant"

    def __init__(self, halo: SimulatedHalo, switch: Path, size: int) -> None:
        self._halo = halo
        self._switch = switch
        self._size = size
        self._is_ready = False
        self._tasks = Tasks()
        self.may_finish_starting = asyncio.Event()
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self._tasks.start(self._follow_switch())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.stop()
        await self._runner.cleanup()

    @property
    def port(self) -> int:
        return int(self._runner.addresses[0][1])

    def entry(self) -> dict[str, object]:
        """Returns its entry under `servers`."""
        switch = str(self._switch)
        return {
            "kind": "command",
            "name": self.name,
            "url": f"http://127.0.0.1:{self.port}",
            "gate": "127.0.0.1:0",
            "test": ["test", "-e", switch],
            "restore": ["touch", switch],
            "unload": ["rm", "-f", switch],
        }

    async def _follow_switch(self) -> None:
        while True:
            await self._until_switch(is_on=True)
            pid = await self._halo.start("llama-server", self._size, ("--port", str(self.port)))
            await self.may_finish_starting.wait()
            self._is_ready = True
            await self._until_switch(is_on=False)
            self._is_ready = False
            self.may_finish_starting.clear()
            self._halo.end(pid)

    async def _until_switch(self, *, is_on: bool) -> None:
        while self._switch.exists() != is_on:
            await asyncio.sleep(STEP_S)

    async def _answer(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._is_ready else 503)
