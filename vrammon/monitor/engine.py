"""Puts the parts together, and runs the loop."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from vrammon.history.store import Store
from vrammon.machine.discovery import boot_id
from vrammon.machine.files import Files
from vrammon.machine.nvidia_stream import DEADLINE_S
from vrammon.monitor import report
from vrammon.monitor.collector import Figures
from vrammon.monitor.evictor import Evictor
from vrammon.monitor.observer import Observer
from vrammon.monitor.rooms import Rooms
from vrammon.plumbing.log import Trouble
from vrammon.policy.planner import Planner
from vrammon.settings import Settings
from vrammon.values.reports import Status

HOOK_GRACE_S = 2.0
FIRST_LOOK_S = 1.0  # how long a start waits for nvidia-smi before it goes on without it


class Engine:
    """With `watching`, it polls and evicts by itself. Without, it looks once and acts only on request."""

    def __init__(self, files: Files, settings: Settings, state_dir: Path | None, *, watching: bool = True) -> None:
        self.files, self.reload_ok = files, True
        self.store, self.planner = Store(state_dir), Planner(settings, time.monotonic(), watching=watching)
        self.observer = Observer(files, self.planner, watching=watching)
        self.evictor = Evictor(self.observer, self.store, self._save)
        self.rooms = Rooms(self.observer, self.evictor)
        self.after_sample: Callable[[], None] = lambda: None
        self._boot_id: str | None = None
        self._trouble = Trouble("internal error in the loop", "the loop works again")
        self.observer.fleet.configure(settings.servers if files.is_live else ())
        self.observer.hooks.configure(settings.hooks)

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        observer = self.observer
        await observer.tasks.stop()
        await self.evictor.tasks.stop()
        await asyncio.gather(
            observer.tasks.stop(),
            observer.fleet.close(),
            observer.sampler.close(),
            observer.hooks.stop(HOOK_GRACE_S),
            self.store.close(),
        )

    async def reconfigure(self, settings: Settings) -> None:
        self.planner.reconfigure(settings)
        self.observer.sampler.reconfigure(settings)
        self.observer.hooks.configure(settings.hooks)
        self.observer.fleet.configure(settings.servers)
        self.observer.alarm.ring()
        await self.observer.fleet.close_retired()

    def status(self) -> Status:
        return report.status(self.observer)

    def figures(self) -> Figures:
        evictions, evicted_bytes = dict(self.evictor.evictions), dict(self.evictor.evicted_bytes)
        observer = self.observer
        return Figures(
            self.status(), evictions, evicted_bytes, observer.sampled_at, self.reload_ok, observer.hooks.failures
        )

    async def _start(self) -> None:
        observer, saved = self.observer, await self.store.open()
        observer.hooks.start()
        self._boot_id = boot_id(self.files)
        if observer.watching and saved and saved.boot_id == self._boot_id:
            self.planner.resume(saved, time.monotonic())
        await observer.sample()
        if not observer.watching:
            scan = observer.holders.scan()
            await observer.fleet.list_again(patiently=True)
            await asyncio.wait([scan], timeout=DEADLINE_S)
            if any(self.planner.ownership.shared.values()):  # its servers may be able to say more
                await observer.fleet.list_again()
            return
        observer.fleet.start_polling()
        observer.tasks.start(self._loop())
        observer.tasks.start(observer.holders.run())
        await observer.sampler.nvidia_answered(FIRST_LOOK_S)
        await observer.sample()

    async def _loop(self) -> None:
        while True:
            delay_s = self.planner.settings.interval_s
            try:
                await self.observer.sample()
                self.rooms.forget_ended_commands()
                self.evictor.consider()
                if not self.rooms.is_making_room:
                    self.evictor.consider_restoring()
                self._save()
                self.after_sample()
                for watch in self.planner.watches.values():
                    delay_s = min(delay_s, watch.levels.seconds_to_next(watch.thresholds, watch.gpu))
                self._trouble.report(None)
            except Exception as error:  # a bug must not end the watch
                self._trouble.report(repr(error), kind=type(error).__name__)
            await self.observer.alarm.sleep(delay_s)

    def _save(self) -> None:
        if self.observer.watching:
            self.store.remember(self.planner.to_save(self._boot_id))
