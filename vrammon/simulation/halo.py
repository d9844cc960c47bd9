"""A simulated Strix Halo with a model server on it, and the story that the demo tells."""

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path

from vrammon.simulation.machine import SimulatedMachine
from vrammon.values.models import Model
from vrammon.values.text import GIB

GPU = "0000:c5:00.0"
RAM, FREE_RAM = 125 * GIB, 119 * GIB
CARVE_OUT = (1.98 * GIB, 2 * GIB)
DESKTOP_PID, FIRST_PID = 1200, 4101
STEP_S, BYTES_PER_STEP = 0.1, 2 * GIB
UNLOAD_S = 1.0
CRITICAL_AFTER_S = 1.0  # the default `for`
SETTINGS = {"listen": "127.0.0.1:0", "eviction": {"min_idle": "2s"}, "models": [{"match": "nomic*", "pinned": True}]}


class SimulatedHalo:
    """It is also the server that holds its models."""

    name = "simulated-ollama"

    def __init__(self, root: Path) -> None:
        self._machine = SimulatedMachine(root)
        self._machine.add_amd(GPU, 0x1586, 110501, CARVE_OUT, (0, 124 * GIB))
        self._machine.add_process(DESKTOP_PID, "gnome-shell", {GPU: (CARVE_OUT[0], 0)})
        self._held: dict[int, float] = {}
        self._models: dict[str, Model] = {}
        self._next_pid = FIRST_PID
        self._publish()

    async def models(self) -> list[Model]:
        return list(self._models.values())

    async def unload(self, name: str) -> None:
        await asyncio.sleep(UNLOAD_S)
        pid = self._models.pop(name).pid
        assert pid
        del self._held[pid]
        self._machine.end_process(pid)
        self._publish()

    async def story(self) -> AsyncIterator[str]:
        """Yields a caption once each scene has played."""
        yield "The 2 GiB carve-out is 99% full. That is normal on an APU, and raises no alarm."
        for name, size in (("nomic-embed-text", 1), ("qwen3:32b", 22), ("gpt-oss:120b", 64)):
            pid = await self._start("ollama", size * GIB)
            self._models[name] = Model(name, last_used=time.monotonic(), pid=pid)
        await asyncio.sleep(2.5)
        yield "Three models have loaded. Nothing is short, so nothing goes."
        await self._start("blender", 24 * GIB)
        await asyncio.sleep(CRITICAL_AFTER_S)
        yield "Blender has taken 24 GiB, and host RAM is running out."

    async def _start(self, program: str, size: int) -> int:
        pid, self._next_pid = self._next_pid, self._next_pid + 1
        while self._held.get(pid, 0) < size:
            self._held[pid] = min(size, self._held.get(pid, 0) + BYTES_PER_STEP)
            self._machine.add_process(pid, program, {GPU: (0, self._held[pid])})
            self._publish()
            await asyncio.sleep(STEP_S)
        return pid

    def _publish(self) -> None:
        self._machine.set_used(GPU, "gtt", sum(self._held.values()))
        self._machine.set_host(RAM, FREE_RAM - sum(self._held.values()), GPUReclaim=0)
