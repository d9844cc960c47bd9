"""A simulated model server with no port: the daemon calls it as it would an embedding program's."""

import asyncio
import time

from msgspec import structs

from vrammon.simulation.halo import SimulatedHalo
from vrammon.values.models import Model

UNLOAD_S = 1.0


class SimulatedOllama:
    name = "simulated-ollama"

    def __init__(self, halo: SimulatedHalo) -> None:
        self._halo = halo
        self._models: dict[str, Model] = {}
        self.asked_to_unload: list[str] = []

    async def models(self) -> list[Model]:
        return list(self._models.values())

    async def unload(self, name: str) -> None:
        self.asked_to_unload.append(name)
        await asyncio.sleep(UNLOAD_S)
        self._end(name)

    async def load(self, name: str, size: int) -> None:
        pid = await self._halo.start("ollama", size)
        self._models[name] = Model(name, last_used=time.monotonic(), pid=pid)

    def set_busy(self, name: str, *, busy: bool) -> None:
        self._models[name] = structs.replace(self._models[name], busy=busy, last_used=time.monotonic())

    def stop(self) -> None:
        for name in list(self._models):
            self._end(name)

    def _end(self, name: str) -> None:
        if pid := self._models.pop(name).pid:
            self._halo.end(pid)
