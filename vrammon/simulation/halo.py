"""A simulated Strix Halo, on which programs take memory and give it back."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from vrammon.simulation.machine import SimulatedMachine
from vrammon.values.text import GIB

GPU = "0000:c5:00.0"
RAM, FREE_RAM = 125 * GIB, 119 * GIB
CARVE_OUT = (1.98 * GIB, 2 * GIB)
DESKTOP_PID, FIRST_PID = 1200, 4101
STEP_S = 0.1
BYTES_PER_STEP = 4 * GIB  # Loads are faster than real ones, so that the demo is short.


class SimulatedHalo:
    def __init__(self, root: Path) -> None:
        self._machine = SimulatedMachine(root)
        self._machine.add_amd(GPU, 0x1586, 110501, CARVE_OUT, (0, 124 * GIB))
        self._machine.add_process(DESKTOP_PID, "gnome-shell", {GPU: (CARVE_OUT[0], 0)})
        self._held: dict[int, int] = {}
        self._next_pid = FIRST_PID
        self._publish()

    @property
    def available(self) -> int:
        return FREE_RAM - sum(self._held.values())

    async def start(self, program: str, size: int, arguments: Sequence[str] = ()) -> int:
        """Returns its pid once it has taken all of its memory."""
        pid, self._next_pid = self._next_pid, self._next_pid + 1
        while self._held.get(pid, 0) < size:
            self._held[pid] = min(size, self._held.get(pid, 0) + BYTES_PER_STEP)
            self._machine.add_process(pid, program, {GPU: (0, self._held[pid])}, arguments=arguments)
            self._publish()
            await asyncio.sleep(STEP_S)
        return pid

    def end(self, pid: int) -> None:
        del self._held[pid]
        self._machine.end_process(pid)
        self._publish()

    def _publish(self) -> None:
        self._machine.set_used(GPU, "gtt", sum(self._held.values()))
        self._machine.set_host(RAM, self.available, GPUReclaim=0)
