"""Gives each callback its own queue, so that a slow one delays only itself."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from vrammon.hooks import actions
from vrammon.hooks.actions import Action
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.log import Fault
from vrammon.plumbing.tasks import Sleep, Tasks
from vrammon.settings.entries import HookSettings
from vrammon.values.reports import LEVEL_EVENTS, Event

MAX_WAITING_EVENTS = 100

Refresh = Callable[[Event], Event | None]  # the same level's event with present figures, or None if it has ended


class Subscriber:
    def __init__(self, label: str, action: Action, events: Collection[str] | None, repeat_s: float | None) -> None:
        self._action, self._events, self._repeat_s = action, events, repeat_s
        self._waiting: deque[Event] = deque()
        self._repeats: dict[str, tuple[float, Event]] = {}
        self._sleep, self._fault = Sleep(), Fault("hook failed", "hook works again", hook=label)
        self.idle = asyncio.Event()
        self.idle.set()
        self._is_retired = False

    def retire(self) -> None:
        """It finishes what it has been given, and then ends."""
        self._is_retired = True
        self._sleep.wake()

    def offer(self, event: Event) -> bool:
        """Returns False if an event had to be dropped: the oldest load or, with none, the oldest event."""
        if event.event in LEVEL_EVENTS:
            self._repeats.pop(event.gpu, None)
        if self._events is not None and event.event not in self._events:
            return True
        has_room = len(self._waiting) < MAX_WAITING_EVENTS
        self._waiting.append(event)
        if not has_room:
            self._waiting.remove(next((each for each in self._waiting if each.event == "loaded"), self._waiting[0]))
        self.idle.clear()
        self._sleep.wake()
        return has_room

    async def run(self, refresh: Refresh, on_failure: Callable[[], None]) -> None:
        while self._waiting or not self._is_retired:
            event = self._waiting.popleft() if self._waiting else self._due_repeat(refresh)
            if event is None:
                self.idle.set()
                soonest = min((due for due, _ in self._repeats.values()), default=time.monotonic() + 3600)
                await self._sleep.at_most(soonest - time.monotonic())
                continue
            if self._repeat_s and event.event in LEVEL_EVENTS:
                self._repeats[event.gpu] = time.monotonic() + self._repeat_s, event
            try:
                await self._action(event)
                self._fault.report(None)
            except CallError as error:
                on_failure()
                self._fault.report(str(error), kind=str(error).partition(":")[0])

    def _due_repeat(self, refresh: Refresh) -> Event | None:
        for gpu, (due, event) in sorted(self._repeats.items(), key=lambda item: item[1][0]):
            if due <= time.monotonic():
                del self._repeats[gpu]
                if fresh := refresh(event):
                    return fresh
        return None


class Dispatcher:
    def __init__(self, refresh: Refresh) -> None:
        self.failures = 0
        self._refresh, self._tasks, self._started = refresh, Tasks(), False
        self._subscribers: dict[Subscriber, asyncio.Task[None] | None] = {}
        self._configured: dict[HookSettings, Subscriber] = {}

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        def unsubscribe() -> None:
            if task := self._subscribers.pop(subscriber, None):
                task.get_loop().call_soon_threadsafe(task.cancel)  # a plain callback may unsubscribe from its thread

        self._subscribers[subscriber] = self._start(subscriber) if self._started else None
        return unsubscribe

    def configure(self, hooks: Sequence[HookSettings]) -> None:
        """A hook that has not changed keeps its queue and its repeats. One that has, finishes its work."""
        for gone in self._configured.keys() - set(hooks):
            del self._subscribers[self._configured[gone]]
            self._configured.pop(gone).retire()
        for place, hook in enumerate(hooks):
            if hook not in self._configured:
                label, action = actions.action_of(hook)
                self._configured[hook] = Subscriber(f"hooks[{place}], {label}", action, hook.events, hook.repeat_s)
                self.subscribe(self._configured[hook])

    def start(self) -> None:
        self._started = True
        self._subscribers = {subscriber: self._start(subscriber) for subscriber in self._subscribers}

    def emit(self, event: Event) -> None:
        for subscriber in list(self._subscribers):
            if not subscriber.offer(event):
                self._count_failure()

    async def stop(self, grace_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                for subscriber in list(self._subscribers) if self._started else ():
                    await subscriber.idle.wait()
        self._started = False
        await self._tasks.stop()

    def _start(self, subscriber: Subscriber) -> asyncio.Task[None]:
        return self._tasks.start(subscriber.run(self._refresh, self._count_failure))

    def _count_failure(self) -> None:
        self.failures += 1
