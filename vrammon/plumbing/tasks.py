"""Background tasks that are never lost, and sleeps that can be cut short."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from vrammon.plumbing.log import log

T = TypeVar("T")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            log.error("internal error", exc_info=task.exception())

    async def finish(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def stop(self) -> None:
        while self._running:
            running = list(self._running)
            for task in running:
                task.cancel()
            await asyncio.wait(running)


class Sleep:
    """A sleep that can be cut short. A wake before it begins is kept."""

    def __init__(self) -> None:
        self._woken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        self._woken.set()

    def end_by(self, moment: float) -> None:
        """Shortens a sleep that has begun. The moment is on the monotonic clock."""
        if self._timer and moment < self._timer.when():
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(moment, self._woken.set)

    async def at_most(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            self._timer.cancel()
            self._timer = None
            self._woken.clear()
