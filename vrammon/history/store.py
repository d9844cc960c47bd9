"""Keeps receipts and state in memory, and copies them to disk when the disk allows."""

import asyncio
from collections import deque
from contextlib import suppress
from pathlib import Path

from vrammon.history import formats
from vrammon.plumbing.log import Trouble
from vrammon.plumbing.tasks import Alarm, Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.values.reports import Event
from vrammon.values.saved import Saved

RETRY_S = 5.0
PATIENCE_S = 2.0


class Store:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.receipts: deque[Event] = deque(maxlen=formats.KEPT_RECEIPTS)
        self._unwritten: deque[Event] = deque(maxlen=formats.KEPT_RECEIPTS)
        self._state: Saved | None = None
        self._state_on_disk: Saved | None = None
        self._alarm, self._tasks, self._flushed = Alarm(), Tasks(), asyncio.Event()
        self._flushed.set()
        self._trouble = Trouble("cannot use the state directory", "the state directory works again", path=str(folder))

    async def open(self) -> Saved | None:
        if self._folder is None:
            return None
        self._tasks.start(self._keep_writing(self._folder))
        try:
            async with asyncio.timeout(PATIENCE_S):
                self.receipts.extend(await off_loop(formats.read_receipts)(self._folder))
                self._state = self._state_on_disk = await off_loop(formats.read_state)(self._folder)
        except OSError as error:
            self._trouble.report(error.strerror or "reading it does not return")
        return self._state

    def record(self, receipt: Event) -> None:
        self.receipts.append(receipt)
        self._unwritten.append(receipt)
        self._wake()

    def remember(self, state: Saved) -> None:
        if state != self._state:
            self._state = state
            self._wake()

    async def flush(self, patience_s: float = PATIENCE_S) -> None:
        """Waits for one try, and no longer than that: a bad disk must not stop an eviction."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._flushed.wait(), patience_s)

    async def close(self) -> None:
        await self.flush()
        await self._tasks.stop()

    def _wake(self) -> None:
        if self._folder:
            self._flushed.clear()
            self._alarm.ring()

    async def _keep_writing(self, folder: Path) -> None:
        while True:
            await self._alarm.sleep(RETRY_S if self._trouble.cause else 3600)
            try:
                while self._unwritten or self._state != self._state_on_disk:
                    await self._write(folder)
                    self._trouble.report(None)
            except OSError as error:
                self._trouble.report(error.strerror)
            self._flushed.set()

    async def _write(self, folder: Path) -> None:
        if (state := self._state) and state != self._state_on_disk:
            await off_loop(formats.write_state)(folder, state)
            self._state_on_disk = state
        if self._unwritten:
            receipt = self._unwritten[0]  # one at a time, so that a write that fails halfway repeats none
            await off_loop(formats.append_receipt)(folder, receipt)
            if self._unwritten[0] is receipt:
                self._unwritten.popleft()
