"""Ends the gates' requests at a stop: it waits for a quiet moment, and cuts what is left.

Where systemd keeps the sockets, another daemon may follow. Requests that wait for room are then served too, and
at the end no new request is read: it stays in the kernel, for that daemon.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence

from vrammon.gate.admission import WaitingRoom
from vrammon.gate.gate import Gate
from vrammon.plumbing.log import log
from vrammon.plumbing.tasks import Sleep

CHECK_S = 0.05  # Only a request's end wakes the wait. A second signal or an emptied buffer is seen this much later.
CLEANUP_S = 1.0  # Handlers have this long to send a refusal, and as long to notice that their connections have closed.
ACCEPT_TURNS = 5  # asyncio and aiohttp set up an accepted connection in fewer turns of the loop than this.
SERVING_SHARE = 0.75  # After this share of `stop_timeout`, a new answer might be cut, so it is left to the next daemon.


class Stop:
    """One stop of all the gates."""

    def __init__(self, gates: Sequence[Gate], room: WaitingRoom, hurry: asyncio.Event) -> None:
        self._gates = gates
        self._room = room
        self._hurry = hurry
        self._sleep = Sleep()
        for gate in gates:
            gate.on_request_end = self._sleep.wake

    async def wait_for_quiet(self, timeout_s: float, *, keeps_sockets: bool) -> None:
        """Lets the gates serve until no answer is running, the time is up, or a second signal has come."""
        started = time.monotonic()
        if self._unanswered and timeout_s:
            log.info(
                "stopping when no answer is running; a second signal stops at once",
                requests=self._unanswered,
                stop_timeout_s=timeout_s,
            )
        if keeps_sockets:
            await self._serve_until(lambda: not self._unanswered, started + SERVING_SHARE * timeout_s)
            for gate in self._gates:
                gate.port.stop_accepting()
                gate.open_connections.hold()
            for _ in range(ACCEPT_TURNS):
                await asyncio.sleep(0)
        await self._serve_until(lambda: self._is_quiet(keeps_sockets), started + timeout_s)

    async def refuse_waiting(self) -> None:
        """Answers 503 to the requests that have not had their turn."""
        refused = len(self._room.undecided)
        remaining = self._unanswered - refused
        self._room.close()
        if refused:
            log.warning("refused the requests that were waiting for room", requests=refused)
            await self._wait_until(lambda: self._unanswered <= remaining, time.monotonic() + CLEANUP_S)

    async def cut_the_rest(self) -> None:
        """Closes every connection, and logs the answers that this cuts."""
        cut: Counter[str] = Counter()
        for gate in self._gates:
            cut[gate.name] += gate.unanswered + gate.open_connections.still_sending
            gate.open_connections.close_all()
        cause = "a second signal came" if self._hurry.is_set() else "stop_timeout has passed"
        for server, answers in (+cut).items():
            log.warning("cut running answers", server=server, answers=answers, cause=cause)
        await self._wait_until(lambda: not any(gate.running for gate in self._gates), time.monotonic() + CLEANUP_S)

    @property
    def _unanswered(self) -> int:
        return sum(gate.unanswered for gate in self._gates)

    def _is_quiet(self, keeps_sockets: bool) -> bool:
        may_be_refused = 0 if keeps_sockets else self._room.waiting
        return self._unanswered <= may_be_refused and all(gate.open_connections.are_settled for gate in self._gates)

    async def _serve_until(self, condition: Callable[[], bool], deadline: float) -> None:
        await self._wait_until(lambda: self._hurry.is_set() or condition(), deadline)

    async def _wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        while not condition() and time.monotonic() < deadline:
            await self._sleep.at_most(CHECK_S)
