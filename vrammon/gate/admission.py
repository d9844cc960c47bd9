"""Asks the policy when a request may go on. No other file of the gate talks to the policy."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from aiohttp import web

from vrammon.machine.callers import caller_among
from vrammon.machine.files import THIS_MACHINE
from vrammon.monitor.tickets import Released, Ticket
from vrammon.monitor.watcher import WAIT_BUCKETS_S, GateTally, Watcher
from vrammon.plumbing.threads import off_loop
from vrammon.policy import actions, events
from vrammon.values.demands import GateRequest
from vrammon.values.models import Load, Use
from vrammon.values.saved import Command

MAX_WAITING = 256  # Requests at all the gates together. The policy plans for each of them at every step.
STOPPING = "the gate is closing, because the daemon is stopping"
NO_MORE_ROOM = "the load has failed, and no more room can be made"


class Examination(NamedTuple):
    """What a request would load. With neither a load nor an error, its server would refuse it."""

    load: Load | None = None
    error: str | None = None


# Examines a request, given the bytes of GPU memory that its server can see.
Examine = Callable[[int], Awaitable[Examination]]


class WaitingRoom:
    """Holds the requests of all the gates that the policy has not yet let through."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.undecided: set[Ticket] = set()
        self.waiting = 0  # Those that were told to wait. The others are decided within moments.
        self.is_closed = False

    def close(self) -> None:
        """Refuses every request that waits now or comes later."""
        self.is_closed = True
        for ticket in self.undecided:
            ticket.release(STOPPING)


class Admission:
    """Follows one request from its demand to its outcome in the metrics."""

    def __init__(self, room: WaitingRoom, tally: GateTally) -> None:
        self._room = room
        self._tally = tally
        self._outcome: str | None = None  # A request that the gate answers by itself has none.
        self._waited_s: float | None = None
        self._is_counted = False

    async def demand(self, server_address: str, use: Use, request: web.BaseRequest) -> AbstractContextManager[Ticket]:
        """Returns the block within which the policy counts the request as waiting or running."""
        caller = await self._holding_caller(request)
        return self._room.watcher.demand(GateRequest(server_address, use, request.remote), caller)

    async def wait_for_turn(self, ticket: Ticket, examine: Examine) -> str | None:
        """Returns None when the request may go on, or else the reason why it may not."""
        self._room.undecided.add(ticket)
        self._outcome = "abandoned"  # This stands if the client hangs up, which cancels the wait.
        try:
            self._outcome, refusal = await self._follow_replies(ticket, examine)
        finally:
            self._room.undecided.discard(ticket)
        return refusal

    def report_failed_load(self, ticket: Ticket, *, may_retry: bool) -> None:
        """Tells the policy that the server could not load the model. With `may_retry`, wait for a turn again."""
        self._room.watcher.report_failed_load(ticket, may_retry=may_retry)

    def count_as_passed(self) -> None:
        """Counts a request that is being forwarded. One that has waited keeps that outcome."""
        self._outcome = self._outcome or "passed"
        self.count()

    def count(self) -> None:
        """Adds the request to its gate's metrics. Only the first call counts."""
        if self._is_counted or self._outcome is None:
            return
        self._is_counted = True
        self._tally.outcomes[self._outcome] += 1
        if self._waited_s is not None:
            bucket = next(bound for bound in WAIT_BUCKETS_S if self._waited_s <= bound)
            self._tally.waits[bucket] += 1
            self._tally.waited_s += self._waited_s

    async def _holding_caller(self, request: web.BaseRequest) -> Command | None:
        """Returns the launched command that sent the request, since it may borrow from its own reservation."""
        reservations = self._room.watcher.store.state.reservations
        commands = [command for each in reservations if any(each.bytes.values()) for command in each.commands]
        if not commands or request.transport is None:
            return None
        client = request.transport.get_extra_info("peername")[:2]
        gate = request.transport.get_extra_info("sockname")[:2]
        return await off_loop(caller_among)(THIS_MACHINE, client, gate, commands)

    async def _follow_replies(self, ticket: Ticket, examine: Examine) -> tuple[str, str | None]:
        """Acts on the policy's replies until one decides. Returns the outcome, and the reason for a refusal."""
        since = time.monotonic()
        is_waiting = False
        with ExitStack() as on_decision:
            while not self._room.is_closed:
                reply = await ticket.next()
                if self._room.is_closed:
                    break
                match reply:
                    case actions.Examine(gpu_bytes=gpu_bytes):
                        load, error = await examine(gpu_bytes)
                        self._room.watcher.tell(events.Examined(ticket.number, load, error, at=time.monotonic()))
                    case actions.Progress() if not is_waiting:
                        if self._room.waiting >= MAX_WAITING:
                            return "expired", f"{MAX_WAITING} requests are waiting for a GPU already"
                        is_waiting = True
                        on_decision.enter_context(self._counted_as_waiting(since))
                    case actions.Forward() | Released():  # Without a policy, the gate fails open.
                        return self._served_outcome(), None
                    case actions.Conclude(answer=answer) if answer.refusal:
                        return "expired", " ".join(answer.refusal)
                    case actions.Conclude():  # The client then gets its server's own error.
                        return self._served_outcome(), NO_MORE_ROOM
        return "expired", STOPPING

    @contextmanager
    def _counted_as_waiting(self, since: float) -> Iterator[None]:
        self._waited_s = self._waited_s or 0.0
        self._room.waiting += 1
        self._tally.waiting += 1
        try:
            yield
        finally:
            self._room.waiting -= 1
            self._tally.waiting -= 1
            self._waited_s += time.monotonic() - since

    def _served_outcome(self) -> str:
        return "passed" if self._waited_s is None else "waited"
