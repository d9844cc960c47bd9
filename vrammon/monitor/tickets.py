"""Carries the policy's replies to whoever made a demand, and remembers enough to make that demand again."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from vrammon.policy import events
from vrammon.policy.actions import Conclude, Forward, Progress, Reply
from vrammon.values.demands import DemandKind, GateRequest
from vrammon.values.launches import Answer
from vrammon.values.saved import Command

INTERNAL_ERROR = "vrammon has an internal error; see its log."


class Released(Conclude, frozen=True):
    """The policy will not answer."""


class Ticket:
    def __init__(self, number: int, kind: DemandKind | None = None, caller: Command | None = None) -> None:
        """An order has no `kind`, since it is answered in the step that takes it in."""
        self.number = number
        self.is_forwarded = False
        self._kind = kind
        self._caller = caller
        self._made_at = time.monotonic()
        self._model: str | None = None
        self._is_concluded = False
        self._replies: deque[Reply] = deque()
        self._arrived = asyncio.Event()

    def deliver(self, reply: Reply) -> None:
        if isinstance(reply, Forward):
            self.mark_forwarded(reply.model)
        elif isinstance(reply, Conclude):
            self._is_concluded = True
        self._replies.append(reply)
        self._arrived.set()

    def mark_forwarded(self, model: str | None) -> None:
        self.is_forwarded = True
        self._model = model

    def wait_again(self) -> None:
        """Notes that the request's load has failed, and that it waits for the policy once more."""
        self.is_forwarded = False
        self._is_concluded = False
        self._replies.clear()

    def release(self, why: str) -> None:
        if not self._is_concluded:
            self.deliver(Released(self.number, Answer(refusal=(why,))))

    def replay(self) -> events.PolicyEvent | None:
        """Returns the event that tells a new policy of this demand as it now stands."""
        now = time.monotonic()
        if isinstance(self._kind, GateRequest) and (self.is_forwarded or self._is_concluded):
            return events.RequestRunning(self.number, self._kind, self._model, at=now)
        if self._kind is None:
            self.release(INTERNAL_ERROR)  # The order may be what caused the fault.
            return None
        if self._is_concluded:
            return None
        return events.DemandMade(self.number, self._kind, self._caller, now - self._made_at, at=now)

    async def next(self) -> Reply:
        while not self._replies:
            self._arrived.clear()
            await self._arrived.wait()
        return self._replies.popleft()

    async def answer(self, progress: Callable[[str], None] | None = None) -> Answer:
        while not isinstance(reply := await self.next(), Conclude):
            if progress and isinstance(reply, Progress):
                progress(reply.text)
        return reply.answer
