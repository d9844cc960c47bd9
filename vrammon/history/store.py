"""Keeps events and state in memory, and copies them to disk when the disk allows."""

import asyncio
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from vrammon.history import formats
from vrammon.plumbing.log import Fault, log
from vrammon.plumbing.tasks import Sleep, Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.values.reports import Event
from vrammon.values.saved import Saved, Sizes

T = TypeVar("T")

RETRY_S = 5.0
PATIENCE_S = 2.0


class Store:
    def __init__(self, folder: Path | None, boot_id: str | None, *, receipts_only: bool = False) -> None:
        """A command without a daemon adds receipts, and leaves the rest to the daemon whose folder it is."""
        self._folder, self._boot_id, self._receipts_only = folder, boot_id, receipts_only
        self.state = Saved()
        self.sizes = Sizes()
        self._logs: dict[str, deque[Event]] = {name: deque(maxlen=formats.KEPT_EVENTS) for name in formats.LOGS}
        self._unwritten: dict[str, deque[Event]] = {name: deque(maxlen=formats.KEPT_EVENTS) for name in formats.LOGS}
        self._unsaved: dict[type, Saved | Sizes] = {}
        self._sleep, self._tasks, self._flushed = Sleep(), Tasks(), asyncio.Event()
        self._flushed.set()
        self._writer: asyncio.Task[None] | None = None
        self._fault = Fault("cannot use the state directory", "the state directory works again", path=str(folder))

    @property
    def receipts(self) -> list[Event]:
        return list(self._logs[formats.RECEIPTS])

    @property
    def other_events(self) -> list[Event]:
        return sorted((*self._logs[formats.OTHER_EVENTS], *self._logs[formats.LEVELS]), key=lambda event: event.time)

    @property
    def loads(self) -> list[Event]:
        return list(self._logs[formats.LOADS])

    async def open(self) -> tuple[Saved, Sizes]:
        saved = sizes = None
        if self._folder:
            try:
                async with asyncio.timeout(PATIENCE_S):
                    for name, events in self._logs.items():
                        events.extend(await off_loop(formats.read_log)(self._folder, name))
                    saved, sizes = await self._read(self._folder, Saved), await self._read(self._folder, Sizes)
            except OSError as error:
                self._fault.report(error.strerror or "reading it does not return")
        if saved:
            self.state = saved if saved.boot_id == self._boot_id else saved.after_reboot()
        return self.state, sizes or Sizes()

    def record(self, event: Event) -> None:
        name = formats.log_of(event)
        self._logs[name].append(event)
        if name == formats.RECEIPTS or not self._receipts_only:
            self._unwritten[name].append(event)
            self._write_soon()

    def remember(self, record: Saved | Sizes) -> None:
        if isinstance(record, Saved):
            record = self.state = structs.replace(record, boot_id=self._boot_id)
        else:
            self.sizes = record
        if not self._receipts_only:
            self._unsaved[type(record)] = record
            self._write_soon()

    async def flush(self, patience_s: float = PATIENCE_S) -> None:
        """Waits for one try, and no longer than that: a bad disk must not stop an eviction."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self._flushed.wait()

    async def close(self) -> None:
        await self.flush()
        await self._tasks.stop()

    async def _read(self, folder: Path, shape: type[T]) -> T | None:
        try:
            return await off_loop(formats.read_record)(folder, shape)
        except formats.Damaged as kept:
            log.warning(
                f"{formats.RECORDS[shape]} is damaged, or from a later vrammon; starting without it", kept_as=str(kept)
            )
            return None

    def _write_soon(self) -> None:
        if self._folder:
            self._writer = self._writer or self._tasks.start(self._keep_writing(self._folder))
            self._flushed.clear()
            self._sleep.wake()

    async def _keep_writing(self, folder: Path) -> None:
        while True:
            await self._sleep.at_most(RETRY_S if self._fault.cause else 3600)
            try:
                while self._unsaved or any(self._unwritten.values()):
                    await self._write(folder)
                    self._fault.report(None)
            except OSError as error:
                self._fault.report(error.strerror)
            self._flushed.set()

    async def _write(self, folder: Path) -> None:
        for shape, record in list(self._unsaved.items()):
            await off_loop(formats.write_record)(folder, record)
            if self._unsaved[shape] is record:
                del self._unsaved[shape]
        for events in filter(None, self._unwritten.values()):
            event = events[0]  # one at a time, so that a write that fails halfway repeats none
            await off_loop(formats.append_event)(folder, event)
            if events[0] is event:
                events.popleft()
