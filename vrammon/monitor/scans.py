"""Scans the processes: when asked, when memory moves, and otherwise seldom, at no more than a set share of a core."""

import asyncio
import time
from collections.abc import Callable, Sequence

from vrammon.machine.processes import Scan, Scanner
from vrammon.machine.reader import Reader
from vrammon.plumbing.log import Fault
from vrammon.plumbing.tasks import Sleep, Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.policy import events
from vrammon.policy.state.ownership import held_bytes
from vrammon.values.hardware import Card, Measure
from vrammon.values.text import MIB

QUIET_S, SOONEST_S = 10.0, 1.0
QUICK_SHARE, THOROUGH_SHARE, URGENT_SHARE = 0.0005, 0.0002, 0.02  # of a core
MOVED_BYTES, UNEXPLAINED_BYTES = 64 * MIB, 128 * MIB
PATIENCE_S, FIRST_PATIENCE_S = 1.0, 10.0  # of whoever waits for one
STUCK_S = 10.0  # on some kernels amdgpu's fdinfo waits for a buffer lock


class Scans:
    def __init__(self, reader: Reader, tell: Callable[[events.PolicyEvent], None]) -> None:
        self._scanner, self._tell = Scanner(reader.files, reader.drivers), tell
        self._sleep, self._tasks = Sleep(), Tasks()
        self._gpus: Sequence[Measure] = ()
        self._running: asyncio.Task[None] | None = None
        self._again, self._began_at = False, 0.0
        self._used: dict[str, int] = {}
        self._unowned: dict[str, int] = {}
        self._quick_s = self._thorough_s = 0.0  # what the last scan of each kind cost
        self._thorough_at = float("-inf")
        self._fault = Fault("cannot scan processes", "processes can be scanned again")
        self.last: Scan | None = None

    def see(self, gpus: Sequence[Measure]) -> None:
        self._gpus = gpus
        if any(abs((gpu.used or 0) - self._used.get(gpu.card.id, -MOVED_BYTES)) >= MOVED_BYTES for gpu in gpus):
            self.hurry()

    def hurry(self) -> None:
        self._sleep.wake()

    def keep_scanning(self) -> None:
        self._tasks.start(self._keep_scanning())

    def start(self) -> asyncio.Task[None]:
        """The task ends with a scan that began after this call."""
        self._again = True
        if self._running is None or self._running.done():
            self._running, self._began_at = self._tasks.start(self._scan_until_fresh()), time.monotonic()
        return self._running

    async def scan_now(self) -> None:
        patience_s = PATIENCE_S if self.last else FIRST_PATIENCE_S
        await asyncio.wait([self.start()], timeout=self._began_at + patience_s - time.monotonic())

    async def close(self) -> None:
        if self._running:  # so that its thread is idle, if a command is about to be started from here
            await asyncio.wait([self._running], timeout=self._began_at + PATIENCE_S - time.monotonic())
        await self._tasks.stop()

    async def _keep_scanning(self) -> None:
        while True:
            await self._sleep.at_most(max(QUIET_S, self._quick_s / QUICK_SHARE))
            await asyncio.sleep(self._began_at + max(SOONEST_S, self._quick_s / URGENT_SHARE) - time.monotonic())
            await asyncio.wait([self.start()])

    async def _scan_until_fresh(self) -> None:
        while self._again:
            self._again, self._began_at = False, time.monotonic()
            self._used = {gpu.card.id: gpu.used or 0 for gpu in self._gpus}
            waited = time.monotonic() - self._thorough_at
            thorough = waited >= max(QUIET_S, self._thorough_s / THOROUGH_SHARE)
            scan = await self._scan(thorough)
            if not thorough and self._is_unexplained(scan) and waited >= self._thorough_s / URGENT_SHARE:
                scan = await self._scan(thorough=True)
            self.last = scan
            self._fault.report(scan.problem)
            self._tell(events.ProcessesScanned(self._began_at, scan.processes, at=time.monotonic()))

    async def _scan(self, thorough: bool) -> Scan:
        stuck = asyncio.get_running_loop().call_later(STUCK_S + 2 * self._thorough_s, self._drop_stale_holders)
        try:
            scan, cost_s = await off_loop(self._timed_scan)([gpu.card for gpu in self._gpus], thorough)
        finally:
            stuck.cancel()
        if thorough:
            self._thorough_s, self._thorough_at, self._unowned = cost_s, time.monotonic(), self._unowned_in(scan)
        else:
            self._quick_s = cost_s
        return scan

    def _timed_scan(self, cards: Sequence[Card], thorough: bool) -> tuple[Scan, float]:
        started = time.thread_time()
        return self._scanner.scan(cards, thorough=thorough), time.thread_time() - started

    def _is_unexplained(self, scan: Scan) -> bool:
        """Memory was taken that no known holder accounts for, so an older process may have opened the GPU."""
        unowned = self._unowned_in(scan)
        self._unowned = {gpu: min(size, self._unowned.get(gpu, 0)) for gpu, size in unowned.items()}
        return any(size - self._unowned[gpu] >= UNEXPLAINED_BYTES for gpu, size in unowned.items())

    def _unowned_in(self, scan: Scan) -> dict[str, int]:
        gpus = {gpu.card.id: gpu for gpu in self._gpus if gpu.used is not None and gpu.card.has_drm_clients}
        unowned = {name: gpu.used or 0 for name, gpu in gpus.items()}
        for process in scan.processes:
            for name in process.held.keys() & gpus.keys():
                unowned[name] -= held_bytes(process, gpus[name].card) or 0
        return unowned

    def _drop_stale_holders(self) -> None:
        self._fault.report("reading a process's files, or asking its driver, does not return")
        self._tell(events.ProcessesScanned(self._began_at, (), at=time.monotonic()))
