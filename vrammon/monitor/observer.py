"""Feeds the planner with readings, model lists and processes, and announces what changes."""

import asyncio
import time

from msgspec import structs

from vrammon.hooks.dispatcher import Dispatcher
from vrammon.machine.files import Files
from vrammon.machine.nvidia import uptime
from vrammon.machine.sampler import Sampler
from vrammon.monitor.fleet import Fleet
from vrammon.monitor.holders import Holders
from vrammon.monitor.trend import Trend
from vrammon.plumbing.log import Trouble, log
from vrammon.plumbing.tasks import Alarm, Tasks
from vrammon.policy.levels import RANKS, ignored_limits
from vrammon.policy.planner import Change, Planner
from vrammon.policy.pressure import measure
from vrammon.policy.watch import Watch
from vrammon.settings.thresholds import Threshold
from vrammon.values.hardware import Host, Level
from vrammon.values.reports import Event, timestamp
from vrammon.values.text import size_text

STALL_S = 10.0  # beyond the interval
SCAN_PATIENCE_S = 0.03  # an unload waits no longer than this for fresh holders


class Observer:
    def __init__(self, files: Files, planner: Planner, *, watching: bool) -> None:
        self.planner, self.watching = planner, watching
        self.alarm, self.tasks, self.trend = Alarm(), Tasks(), Trend()
        self.hooks = Dispatcher(self._repeat_of)
        self.sampler = Sampler(files, planner.settings, self.alarm.ring if watching else None)
        self.holders = Holders(files, self.sampler, planner, self.tasks)
        self.fleet = Fleet(planner, self._models_changed)
        self.host: Host | None = None
        self.sampled_at: float | None = None  # Unix time
        self._sampled_uptime = uptime()
        self._turn = asyncio.Lock()
        self._troubles: dict[str, Trouble] | None = None
        self._warned: set[tuple[str, Threshold]] = set()

    @property
    def is_stalled(self) -> bool:
        return uptime() - self._sampled_uptime > self.planner.settings.interval_s + STALL_S

    async def sample(self) -> None:
        async with self._turn:
            sample = await self.sampler.read()
            if self.watching and self.sampled_at and self.is_stalled:
                log.warning("sampling was interrupted", seconds=round(uptime() - self._sampled_uptime))
                self.planner.interrupt()
            self.host, self.sampled_at, self._sampled_uptime = sample.host, time.time(), uptime()
            gpus = [measure(reading, sample.host, self.planner.settings) for reading in sample.readings]
            changes = self.planner.see_gpus(sample.cards, gpus, time.monotonic())
            if self.watching:
                self._announce_gpus()
                for change in changes:
                    self._announce_level(change)
                self.trend.add(gpus, self._sampled_uptime)
                self.holders.notice_movement()

    async def refresh(self, *, insist_on: str | None = None, scan_patience_s: float = SCAN_PATIENCE_S) -> None:
        """Everything anew, with the counters last."""
        scan = self.holders.scan()
        await self.fleet.list_again(insist_on=insist_on)
        await asyncio.wait([scan], timeout=scan_patience_s)
        await self.sample()

    def event(self, name: str, watch: Watch, previous: Level | None = None) -> Event:
        return Event(
            event=name,
            time=timestamp(),
            gpu=watch.gpu.card.id,
            level=watch.level,
            previous_level=previous or watch.level,
            pressure=watch.gpu.pressure,
            available=watch.gpu.available,
            contended=self.planner.is_contended(watch),
        )

    def _repeat_of(self, event: Event) -> Event | None:
        watch = self.planner.watches.get(event.gpu)
        if watch is None or watch.level != event.level:
            return None
        return structs.replace(self.event(event.event, watch), previous_level=event.previous_level)

    def _models_changed(self) -> None:
        self.sampler.expect_use()
        self.holders.hurry()
        self.alarm.ring()

    def _announce_level(self, change: Change) -> None:
        watch = self.planner.watches[change.gpu]
        (log.warning if RANKS[watch.level] > RANKS[change.previous] else log.info)(
            "level changed",
            gpu=change.gpu,
            level=watch.level,
            previous_level=change.previous,
            pressure=watch.gpu.pressure and round(watch.gpu.pressure, 3),
            available=watch.gpu.available,
            limit=watch.gpu.limit,
        )
        self.hooks.emit(self.event(watch.level, watch, change.previous))

    def _announce_gpus(self) -> None:
        watches, first_look = self.planner.watches, self._troubles is None
        troubles = self._troubles = self._troubles or {}
        if not watches and (first_look or troubles):
            log.warning(
                "no GPU found", hint="still watching for one; `vrammon demo` or `make demo` shows a simulated one"
            )
        for gpu in troubles.keys() - watches.keys():
            log.warning("GPU is gone", gpu=gpu)
            del troubles[gpu]
        for gpu, watch in watches.items():
            card = watch.gpu.card
            if gpu not in troubles:
                if watch.gpu.state == "unreadable" and self.sampler.awaits_nvidia(gpu):
                    continue
                troubles[gpu] = Trouble("GPU cannot be measured", "GPU can be measured again", gpu=gpu)
                log.info("watching GPU", gpu=gpu, name=card.name, unified=card.unified, evidence=card.evidence)
            if watch.gpu.pressure is not None:
                troubles[gpu].report(None)
                self._warn_of_ignored_limits(watch)
            elif watch.gpu.state == "unreadable" and not self.sampler.awaits_nvidia(gpu):
                troubles[gpu].report(watch.gpu.cause, kind=card.vendor == "nvidia")
            elif card.vendor == "amd":
                troubles[gpu].report(watch.gpu.cause)

    def _warn_of_ignored_limits(self, watch: Watch) -> None:
        for threshold in ignored_limits(watch.thresholds, watch.gpu):
            if (warning := (watch.gpu.card.id, threshold)) not in self._warned:
                self._warned.add(warning)
                log.warning(
                    "available_below is larger than this GPU's pool, and is ignored for it",
                    gpu=watch.gpu.card.id,
                    threshold=threshold.level,
                    available_below=size_text(threshold.available_below),
                    pool=size_text(watch.gpu.pool),
                )
