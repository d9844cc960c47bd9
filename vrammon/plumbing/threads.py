"""Blocking calls, off the loop. The threads are daemons, so a read that never returns cannot block exit."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

import aiofiles.os

P = ParamSpec("P")
T = TypeVar("T")

IDLE_EXIT_S = 30.0


def _retire() -> threading.Thread:
    return threading.current_thread()


class DaemonThreads(Executor):
    """Gives each call an idle thread or a new one. Callers bound the calls that they have in flight."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="vrammon-io", daemon=True).start()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def retire_idle(self) -> None:
        """For a process that is about to block signals, which an idle thread would otherwise receive."""
        while self._idle.acquire(blocking=False):
            leaving: Future[threading.Thread] = Future()
            self._jobs.put((leaving, _retire))
            leaving.result().join()

    def _work(self) -> None:
        while True:
            try:
                future, call = self._jobs.get(timeout=IDLE_EXIT_S)
            except Empty:
                if self._idle.acquire(blocking=False):
                    return None
                continue
            if call is _retire:
                return future.set_result(call())
            self._run(future, call)
            del future, call  # an idle thread must not keep its last result alive

    def _run(self, future: Future[Any], call: Callable[[], Any]) -> None:
        if not future.set_running_or_notify_cancel():
            self._idle.release()
            return
        try:
            finish = partial(future.set_result, call())
        except BaseException as error:
            finish = partial(future.set_exception, error)
        self._idle.release()  # before the caller wakes, so that its next call finds this thread
        finish()


THREADS = DaemonThreads()


def off_loop(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    wrapped: Callable[P, Awaitable[T]] = partial(aiofiles.os.wrap(function), executor=THREADS)
    return wrapped
