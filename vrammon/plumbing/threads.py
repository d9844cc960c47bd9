"""Blocking calls, off the loop. The threads are daemons, so a read that never returns cannot block exit."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

import aiofiles.os

P = ParamSpec("P")
T = TypeVar("T")

IDLE_EXIT_S = 30.0

Job = tuple[asyncio.Future[Any], Callable[[], Any]]


class DaemonThreads:
    """An executor that gives each call an idle thread or a new one. Callers bound their own calls in flight."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()  # None: leave
        self._leaving: SimpleQueue[threading.Thread] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], T]) -> asyncio.Future[T]:
        """run_in_executor takes the loop's own future as it is, which is cheaper than chaining another to it."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="vrammon-io", daemon=True).start()
        self._jobs.put((future, call))
        return future

    def retire_idle(self) -> None:
        """For a process that is about to block signals, which an idle thread would otherwise receive."""
        while self._idle.acquire(blocking=False):
            self._jobs.put(None)
            self._leaving.get().join()

    def _work(self) -> None:
        while True:
            try:
                if not self._run(self._jobs.get(timeout=IDLE_EXIT_S)):
                    return self._leaving.put(threading.current_thread())
            except Empty:
                if self._idle.acquire(blocking=False):
                    return None

    def _run(self, job: Job | None) -> bool:
        if job is None:
            return False
        future, call = job
        result = error = None
        try:
            result = None if future.cancelled() else call()
        except BaseException as raised:
            error = raised
        self._idle.release()  # before the caller wakes, so that its next call finds this thread
        with suppress(RuntimeError):  # its loop has closed
            future.get_loop().call_soon_threadsafe(_finish, future, result, error)
        return True


def _finish(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:  # a future refuses StopIteration, and would then never finish
        future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)


THREADS = DaemonThreads()


def off_loop(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    wrapped: Callable[P, Awaitable[T]] = partial(aiofiles.os.wrap(function), executor=THREADS)
    return wrapped
