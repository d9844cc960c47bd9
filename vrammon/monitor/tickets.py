"""Carries the policy's replies to whoever made a demand."""

import asyncio
from collections import deque
from collections.abc import Callable

from vrammon.policy.actions import Conclude, Progress, Reply
from vrammon.values.launches import Answer


class Released(Conclude, frozen=True):
    """The policy will not answer."""


class Ticket:
    def __init__(self, number: int) -> None:
        self.number = number
        self._replies: deque[Reply] = deque()
        self._arrived = asyncio.Event()

    def deliver(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._arrived.set()

    def release(self, why: str) -> None:
        if not (self._replies and isinstance(self._replies[-1], Released)):
            self.deliver(Released(self.number, Answer(refusal=(why,))))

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
