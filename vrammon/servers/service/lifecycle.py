"""Follows one service from stopped through starting to ready, and takes it from one to the other."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.servers.service.commands import Commands
from vrammon.servers.service.containers import Container
from vrammon.servers.service.manager import Manager, NotPermitted, RunState
from vrammon.servers.service.units import Unit
from vrammon.values.models import ServerSettings

PROBE_S = 0.05  # A request waits at most this long after the service has become ready.
CHECK_ALIVE_S = 0.5  # During a start, a service that has ended is noticed within this long.
# A problem may pass in moments, as when polkit reads a new rule. One that lasts costs a command only once a minute.
FIRST_RETRY_S = 2.0
LAST_RETRY_S = 60.0

Phase = Literal["stopped", "starting", "ready"]
# Returns None if the service is ready, or else what it answered.
Probe = Callable[[], Awaitable[str | None]]


def manager_for(settings: ServerSettings) -> Manager:
    if settings.test:
        return Commands(settings)
    if settings.container:
        return Container(settings.container, settings.url)
    return Unit(settings.unit or "", settings.url)


class Lifecycle:
    def __init__(self, settings: ServerSettings, probe: Probe) -> None:
        self.manager = manager_for(settings)
        self.phase: Phase = "stopped"
        self.state: RunState | None = None  # This is None when the manager has to be asked.
        self.problem: str | None = None  # Why the manager could not answer.
        self.on_ready: Callable[[], object] = lambda: None
        self._timeout_s = settings.timeout_s
        self._probe = probe
        self._asked_at = 0.0
        self._retry_s = FIRST_RETRY_S
        self._running_since = 0.0
        self._changing = asyncio.Lock()  # This is held during a start or a stop.
        self._asking = asyncio.Lock()  # This keeps an old answer from replacing a newer one.

    @property
    def is_changing(self) -> bool:
        """Whether vrammon is starting or stopping the service."""
        return self._changing.locked()

    async def observe(self) -> None:
        """Brings `phase` up to date with what others did. While nothing changes, this runs no command."""
        if self.is_changing:
            return
        if self.problem and time.monotonic() - self._asked_at < self._retry_s:
            raise CallError(self.problem)
        before = self.state
        state = await self._current_state()
        if self.is_changing:
            return
        if not state.is_running:
            self.phase = "stopped"
            return
        if self.phase == "stopped" or (before and before.run != state.run):
            self.phase = "starting"
            self._running_since = time.monotonic()
        if self.phase == "starting":
            # One that someone else started, and that never gets ready, must not keep its memory for ever.
            is_overdue = time.monotonic() - self._running_since >= self._timeout_s
            is_ready = is_overdue or await self._probe() is None
            if is_ready and not self.is_changing:
                self._become_ready()

    async def check(self) -> None:
        """Looks again at a unit or container that was unusable, and raises CallError if it still is."""
        if self.problem:
            await self._ask()

    async def start(self) -> None:
        """Starts the service, and returns when it is ready. A start that fails leaves it stopped."""
        async with self._changing:
            # A copy that someone else has just started shows no sign of that until it opens its port.
            before = await (self._current_state() if self.manager.start_is_repeatable else self._ask())
            self.phase = "starting"
            self._running_since = time.monotonic()
            try:
                await self._start_in_time(before.is_running)
            except NotPermitted:
                self.phase = "stopped"
                raise
            except CallError as failure:
                if before.obstacle:
                    raise
                raise CallError(f"{failure}{await self._clean_up()}") from None
            self._become_ready()

    async def stop(self) -> None:
        async with self._changing:
            # The container may have been made anew since it was last asked about.
            if obstacle := (await self._ask()).obstacle:
                raise CallError(obstacle)
            await self._stop()

    def _become_ready(self) -> None:
        self.phase = "ready"
        self.on_ready()

    async def _start_in_time(self, was_running: bool) -> None:
        deadline = time.monotonic() + self._timeout_s
        try:
            if self.manager.start_is_repeatable or not was_running:
                await self.manager.start(self._timeout_s)
        except CallTimeout:
            raise self._too_slow(self.manager.start_timed_out) from None
        await self._forget_state()
        answer: str | None = "it did not answer"
        # The watch runs commands, so it is a task of its own that never delays a probe.
        watch = asyncio.create_task(self._wait_for_failure())
        try:
            async with asyncio.timeout_at(deadline):
                while answer := await self._probe():
                    await asyncio.wait([watch], timeout=PROBE_S)
                    if watch.done():
                        raise CallError(watch.result())
        except TimeoutError:
            raise self._too_slow(answer) from None
        finally:
            watch.cancel()

    async def _wait_for_failure(self) -> str:
        """Returns why the service ended, if it ever does."""
        has_run = False
        while True:
            with suppress(CallError):  # The probe still decides if the manager cannot answer.
                state = await (self._current_state() if has_run else self._ask())
                if not state.is_running and (state.failure or has_run):
                    return state.failure or "it ended before it was ready; see its log"
                has_run = has_run or state.is_running
            await asyncio.sleep(CHECK_ALIVE_S)

    def _too_slow(self, answer: str | None) -> CallError:
        remedy = "check its log, `url` and `health`, or raise `timeout`"
        return CallError(f"it was not ready after {self._timeout_s:g} s ({answer}); {remedy}")

    async def _clean_up(self) -> str:
        """Stops a failed start, which may hold memory or be restarted. Returns any words to add to the failure."""
        try:
            await self._stop()
        except CallError as error:
            return f". It could not be stopped either: {error}"
        return ""

    async def _stop(self) -> None:
        await self.manager.stop()
        self.phase = "stopped"
        await self._forget_state()

    async def _forget_state(self) -> None:
        async with self._asking:  # An answer that is on its way is out of date too.
            self.state = None

    async def _current_state(self) -> RunState:
        state = self.state
        if state and await self.manager.still_holds(state) and state is self.state:
            return state
        return await self._ask()

    async def _ask(self) -> RunState:
        async with self._asking:
            self._asked_at = time.monotonic()
            try:
                self.state = await self.manager.ask()
            except CallTimeout:  # A loaded machine is no lasting problem.
                self.state = None
                raise
            except CallError as error:
                self.state = None
                self._retry_s = min(2 * self._retry_s, LAST_RETRY_S) if self.problem else FIRST_RETRY_S
                self.problem = str(error)
                raise
            self.problem = None
            return self.state
