"""When to scan processes: seldom while nothing moves, and never at more than a set share of a core."""

import asyncio
import time
from collections.abc import Sequence

from vrammon.machine.files import Files
from vrammon.machine.nvidia import App
from vrammon.machine.processes import Scan, Scanner
from vrammon.machine.sampler import Sampler
from vrammon.plumbing.log import Trouble
from vrammon.plumbing.tasks import Alarm, Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.policy.planner import Planner
from vrammon.values.hardware import Card
from vrammon.values.text import MIB

QUIET_S, SOONEST_S = 5.0, 1.0
QUICK_SHARE, THOROUGH_SHARE, URGENT_SHARE = 0.0005, 0.0002, 0.02  # of a core
MOVED_BYTES, UNEXPLAINED_BYTES = 64 * MIB, 128 * MIB
APPS_QUIET_S, APPS_LAST_RETRY_S = 30.0, 60.0
STUCK_S = 10.0  # on some kernels amdgpu's fdinfo waits for a buffer lock


class Holders:
    def __init__(self, files: Files, sampler: Sampler, planner: Planner, tasks: Tasks) -> None:
        self._sampler, self._planner, self._scanner = sampler, planner, Scanner(files)
        self._alarm, self._tasks = Alarm(), tasks
        self._scan: asyncio.Task[None] | None = None
        self._used: dict[str, int | None] = {}
        self._unowned: dict[str, int] = {}
        self._quick_s = self._thorough_s = 0.0  # what the last scan of each kind cost
        self._thorough_at = float("-inf")
        self._apps: list[App] = []
        self._apps_at, self._apps_retry_s = float("-inf"), 0.0
        self._scan_trouble = Trouble("cannot scan processes", "processes can be scanned again")
        self._apps_trouble = Trouble("cannot list NVIDIA processes", "NVIDIA processes can be listed again")
        self.denied = 0

    def hurry(self) -> None:
        self._alarm.ring()

    def notice_movement(self) -> None:
        if self._moved():
            self.hurry()

    async def run(self) -> None:
        while True:
            await asyncio.wait([self.scan()])
            finished = time.monotonic()
            await self._alarm.sleep(max(QUIET_S, self._quick_s / QUICK_SHARE))
            await asyncio.sleep(finished + max(SOONEST_S, self._quick_s / URGENT_SHARE) - time.monotonic())

    def scan(self) -> asyncio.Task[None]:
        """Starts a scan, unless one is under way."""
        if self._scan is None or self._scan.done():
            self._scan = self._tasks.start(self._scan_now())
        return self._scan

    async def _scan_now(self) -> None:
        cards = [watch.gpu.card for watch in self._planner.watches.values()]
        if not cards:
            return
        moved = self._moved()
        self._used = {gpu: watch.gpu.used for gpu, watch in self._planner.watches.items()}
        await self._ask_nvidia([card.id for card in cards if card.vendor == "nvidia"], moved)
        waited = time.monotonic() - self._thorough_at
        thorough = waited >= max(QUIET_S, self._thorough_s / THOROUGH_SHARE)
        await self._look(cards, thorough)
        if not thorough and self._unexplained() and waited >= self._thorough_s / URGENT_SHARE:
            await self._look(cards, thorough=True)

    def _moved(self) -> set[str]:
        return {
            gpu
            for gpu, watch in self._planner.watches.items()
            if abs((watch.gpu.used or -MOVED_BYTES) - (self._used.get(gpu) or -MOVED_BYTES)) >= MOVED_BYTES
        }

    def _unexplained(self) -> bool:
        """Memory was taken that no known holder accounts for, so an older process may have opened the GPU."""
        unowned = self._unowned_now()
        self._unowned = {gpu: min(size, self._unowned.get(gpu, 0)) for gpu, size in unowned.items()}
        return any(size - self._unowned[gpu] >= UNEXPLAINED_BYTES for gpu, size in unowned.items())

    def _unowned_now(self) -> dict[str, int]:
        measured = self._planner.ownership.holders
        return {
            gpu: watch.gpu.used - sum(holder.bytes or 0 for holder in measured.get(gpu, []))
            for gpu, watch in self._planner.watches.items()
            if watch.gpu.used is not None and watch.gpu.card.vendor == "amd"
        }

    async def _ask_nvidia(self, gpus: list[str], moved: set[str]) -> None:
        waited = time.monotonic() - self._apps_at
        if not gpus or waited < (self._apps_retry_s or (0 if moved.intersection(gpus) else APPS_QUIET_S)):
            return
        apps = await self._sampler.nvidia_apps()
        self._apps, self._apps_at = apps or [], time.monotonic()
        self._apps_retry_s = min(max(2.0, self._apps_retry_s * 2), APPS_LAST_RETRY_S) if apps is None else 0.0
        self._apps_trouble.report("nvidia-smi failed or gave no answer" if apps is None else None)

    async def _look(self, cards: Sequence[Card], thorough: bool) -> None:
        stuck = asyncio.get_running_loop().call_later(STUCK_S + 2 * self._thorough_s, self._drop_stale_holders)
        try:
            scan, cost_s = await off_loop(self._timed_scan)(cards, thorough)
        finally:
            stuck.cancel()
        self._scan_trouble.report(None)
        self.denied = scan.denied
        self._planner.see_processes(scan.processes, time.monotonic())
        if thorough:
            self._thorough_s, self._thorough_at, self._unowned = cost_s, time.monotonic(), self._unowned_now()
        else:
            self._quick_s = cost_s

    def _timed_scan(self, cards: Sequence[Card], thorough: bool) -> tuple[Scan, float]:
        started = time.thread_time()
        return self._scanner.scan(cards, self._apps, thorough=thorough), time.thread_time() - started

    def _drop_stale_holders(self) -> None:
        self._scan_trouble.report("reading a process's files does not return")
        self._planner.see_processes((), time.monotonic())
