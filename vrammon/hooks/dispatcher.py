"""Gives each callback its own queue, so that a slow one delays only itself."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from vrammon.hooks import actions
from vrammon.hooks.actions import Action, HookError
from vrammon.plumbing.log import Trouble
from vrammon.plumbing.tasks import Alarm, Tasks
from vrammon.settings.entries import HookSettings
from vrammon.values.reports import Event

MAX_WAITING_EVENTS = 100

Refresh = Callable[[Event], Event | None]  # the same level's event with present figures, or None if it has ended


class Subscriber:
    def __init__(self, label: str, action: Action, events: Collection[str] | None, repeat_s: float | None) -> None:
        self._action, self._events, self._repeat_s = action, events, repeat_s
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING_EVENTS)
        self._repeats: dict[str, tuple[float, Event]] = {}
        self._alarm, self._trouble = Alarm(), Trouble("hook failed", "hook works again", hook=label)
        self.idle = asyncio.Event()
        self.idle.set()

    def offer(self, event: Event) -> bool:
        """Returns False if its oldest waiting event had to be dropped."""
        if event.server is None:
            self._repeats.pop(event.gpu, None)
        if self._events is not None and event.event not in self._events:
            return True
        has_room = len(self._waiting) < MAX_WAITING_EVENTS
        self._waiting.append(event)
        self.idle.clear()
        self._alarm.ring()
        return has_room

    async def run(self, refresh: Refresh, on_failure: Callable[[], None]) -> None:
        while True:
            event = self._waiting.popleft() if self._waiting else self._due_repeat(refresh)
            if event is None:
                self.idle.set()
                soonest = min((due for due, _ in self._repeats.values()), default=time.monotonic() + 3600)
                await self._alarm.sleep(soonest - time.monotonic())
                continue
            if self._repeat_s and event.server is None:
                self._repeats[event.gpu] = time.monotonic() + self._repeat_s, event
            try:
                await self._action(event)
                self._trouble.report(None)
            except HookError as error:
                on_failure()
                self._trouble.report(str(error), kind=str(error).partition(":")[0])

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
        self._configured: dict[HookSettings, Callable[[], None]] = {}

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        def unsubscribe() -> None:
            if task := self._subscribers.pop(subscriber, None):
                task.get_loop().call_soon_threadsafe(task.cancel)  # a plain callback may unsubscribe from its thread

        self._subscribers[subscriber] = self._start(subscriber) if self._started else None
        return unsubscribe

    def configure(self, hooks: Sequence[HookSettings]) -> None:
        """A hook that has not changed keeps its queue and its repeats."""
        for gone in self._configured.keys() - set(hooks):
            self._configured.pop(gone)()
        for place, hook in enumerate(hooks):
            if hook not in self._configured:
                if hook.webhook:
                    label, action = f"hooks[{place}], a webhook", actions.webhook(hook.webhook, hook.timeout_s)
                else:
                    label, action = f"hooks[{place}], {hook.command[0]}", actions.command(hook.command, hook.timeout_s)
                self._configured[hook] = self.subscribe(Subscriber(label, action, hook.events, hook.repeat_s))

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
