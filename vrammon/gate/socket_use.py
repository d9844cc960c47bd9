"""Tells the policy when a WebSocket uses a model: while messages pass, and not for as long as it is open."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack

from vrammon.servers.http_adapter import HttpAdapter
from vrammon.values.models import Use

QUIET_S = 5.0  # This outlasts a pause in speech, or between a load's reports of progress.
MAX_TURNS = 8  # One socket holds at most this many. Beyond that, its oldest ends.

# Waits for a use's turn, which lasts until the stack is closed. Returns the reason for a refusal, if there is one.
WaitForTurn = Callable[[Use, ExitStack], Awaitable[str | None]]


class SocketUse:
    def __init__(
        self,
        adapter: HttpAdapter,
        path: str,
        use: Use | None,
        wait_for_turn: WaitForTurn,
        activity: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`use` is what the socket's route loads, if anything. `activity` keeps its models busy."""
        self._adapter = adapter
        self._is_status_socket = adapter.is_status_socket(path)
        self._use = use
        self._wait_for_turn = wait_for_turn
        self._activity = activity
        self._turns: dict[Use, ExitStack] = {}
        self._busy: ExitStack | None = None
        self._quiet_timer: asyncio.TimerHandle | None = None
        self._is_waiting = False

    @property
    def is_in_use(self) -> bool:
        """Whether messages are passing, or one waits for its turn."""
        has_recent_message = self._quiet_timer is not None and not self._quiet_timer.cancelled()
        return has_recent_message or self._is_waiting or bool(self._turns)

    def use_awaiting_turn(self, message: bytes) -> Use | None:
        """Returns what must have its turn before the client's message may pass, if anything."""
        if self._is_status_socket:
            return None
        # After a silence the route's own model may have been evicted, and a sleeping vLLM would never answer.
        use = self._use or self._adapter.use_of_message(message)
        return None if use in self._turns else use

    async def take_turn(self, use: Use) -> str | None:
        """Waits for the turn, and holds it until the socket falls quiet. Returns the reason for a refusal, if any."""
        with ExitStack() as turn:
            self._is_waiting = True
            try:
                refusal = await self._wait_for_turn(use, turn)
            finally:
                self._is_waiting = False
            if refusal:
                return refusal
            if len(self._turns) >= MAX_TURNS:
                self._turns.pop(next(iter(self._turns))).close()
            self._turns[use] = turn.pop_all()
        return None

    def note(self, message: bytes) -> None:
        """Counts a message, in either direction, as use."""
        if self._is_status_socket or self._adapter.is_status_message(message):
            return
        if self._busy is None:
            self._busy = ExitStack()
            self._busy.enter_context(self._activity())
        self.restart_quiet_timer()

    def restart_quiet_timer(self) -> None:
        if self._quiet_timer:
            self._quiet_timer.cancel()
        self._quiet_timer = asyncio.get_running_loop().call_later(QUIET_S, self.close)

    def close(self) -> None:
        """Lets the socket's models be idle. Its next message makes them busy again."""
        if self._quiet_timer:
            self._quiet_timer.cancel()
        while self._turns:
            _, turn = self._turns.popitem()
            turn.close()
        if self._busy:
            self._busy.close()
            self._busy = None
