"""Spreads a burst of requests over many turns of the event loop."""

import asyncio
from collections.abc import Sized

CROWD = 32  # Undecided requests. With fewer, the policy's steps for all of them take a few milliseconds.


class Pacer:
    """Lets one request of a crowd proceed in each turn of the loop.

    Whenever a request comes, is examined or leaves, the policy plans for all that are undecided. A thousand
    requests that did so in one turn would stall the loop for seconds, and the servers would seem to be down.
    """

    def __init__(self, undecided: Sized) -> None:
        self._undecided = undecided
        self._lock = asyncio.Lock()

    async def pace(self) -> None:
        """Returns at once, unless there is a crowd."""
        if len(self._undecided) >= CROWD or self._lock.locked():
            async with self._lock:
                await asyncio.sleep(0)
