"""Owns the policy, and replaces it after a fault so that no half-made decision is left behind."""

import time
import traceback
from collections.abc import Callable, Iterable, Sequence

from vrammon.monitor.tickets import INTERNAL_ERROR, Ticket
from vrammon.plumbing.log import log
from vrammon.policy import events
from vrammon.policy.actions import Action
from vrammon.policy.core import Policy

FAULT_AGAIN_S = 10.0  # A fault this soon after another is no bad luck, so waiting demands are not tried again.


class PolicyFault(Exception):
    """A step of the policy, or one of its actions, raised. It has been logged, and the policy has been replaced."""


class Supervisor:
    def __init__(self, opening: Callable[[], Sequence[events.PolicyEvent]], tickets: Iterable[Ticket]) -> None:
        """`opening` returns the events with which a new policy starts, and `tickets` is a live view of the demands."""
        self.policy = Policy(time.monotonic())
        self.faults = 0
        self._opening = opening
        self._tickets = tickets
        self._faulted_at = float("-inf")
        self._last_reading: list[events.PolicyEvent] = []  # Without it, a new policy would report no GPU.
        self._logged: set[tuple[type, str, int | None]] = set()

    def step(self, event: events.PolicyEvent, act: Callable[[Action], None]) -> None:
        """Has the policy take in the event, and carries out its actions. Raises PolicyFault after recovering."""
        try:
            actions = self.policy.step(event)
            if isinstance(event, events.GpusRead):
                self._last_reading = [event]
            # A fault here loses the later actions, and the policy would wait for their results for ever.
            for action in actions:
                act(action)
        except Exception as error:
            self._recover(error, act)
            raise PolicyFault from None

    def log_fault(self, error: Exception) -> None:
        """Logs each place that faults once."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = type(error), frame.filename, frame.lineno
        if fault not in self._logged:
            self._logged.add(fault)
            log.error("internal error in the loop", exc_info=error)

    def release_waiting(self, why: str = INTERNAL_ERROR) -> None:
        """Ends every wait. A gate then forwards its request, and a command reports `why`."""
        for ticket in self._tickets:
            if not ticket.is_forwarded:
                ticket.release(why)

    def _recover(self, error: Exception, act: Callable[[Action], None]) -> None:
        """Starts a new policy from the saved state, as after a restart, and tells it of the requests again."""
        self.faults += 1
        self.log_fault(error)
        now = time.monotonic()
        if now - self._faulted_at < FAULT_AGAIN_S:
            self.release_waiting()
        self._faulted_at = now
        self.policy = Policy(now)
        replayed = self._last_reading + [event for ticket in self._tickets if (event := ticket.replay())]
        try:
            actions = [action for event in (*self._opening(), *replayed) for action in self.policy.step(event)]
        except Exception as again:
            self.log_fault(again)
            self.release_waiting()
            self.policy = Policy(now)
            actions = [action for event in self._opening() for action in self.policy.step(event)]
        for action in actions:
            act(action)
