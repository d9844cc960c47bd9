"""What a service needs from whatever runs it: systemd, a container runtime, or the user's own commands."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from vrammon.plumbing import children
from vrammon.plumbing.errors import CallError

ASK_TIMEOUT_S = 10.0  # A container runtime's first answer can take seconds on a loaded machine.
STOP_TIMEOUT_S = 120.0  # systemd waits 90 s by default before it kills a unit.
CONNECT_TIMEOUT_S = 1.0  # A closed port on this machine refuses at once.


class NotPermitted(CallError):
    """This user may not start or stop the service, so nothing has changed."""


class RunState(NamedTuple):
    """What a manager says of a service."""

    is_running: bool
    run: str = ""  # This differs after every start.
    pid: int | None = None  # The main process, from which the service's other processes descend.
    failure: str | None = None  # How the last run ended and where its log is, if the service is known to have ended.
    obstacle: str | None = None  # Why it could not be started again after a stop.


class Manager(ABC):
    """Starts and stops one service. Every call may raise CallError, whose text has the remedy."""

    start_is_repeatable = True  # A start does no harm while the service runs.
    start_timed_out = "the command that starts it did not return"

    def __init__(self, url: str) -> None:
        self._url = url

    @abstractmethod
    async def ask(self) -> RunState:
        """Finds out whether the service runs, which takes a command."""

    @abstractmethod
    async def still_holds(self, state: RunState) -> bool:
        """Whether the last answer is still true, as far as that shows without a command."""

    @abstractmethod
    async def start(self, timeout_s: float) -> None:
        """Starts the service. It need not be ready when this returns."""

    @abstractmethod
    async def stop(self) -> None:
        """Stops the service, and returns when it has ended."""

    async def is_busy(self) -> bool | None:
        """Whether the service is working, or None if only a gate can tell."""
        return None

    async def port_is_closed(self) -> bool:
        address = urlsplit(self._url)
        port = address.port or {"https": 443}.get(address.scheme, 80)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, address.hostname or "", port
                )
        except OSError:
            return True
        transport.close()
        return False


async def query(argv: Sequence[str], variables: Mapping[str, str] | None = None) -> children.Finished:
    """Runs a command that changes nothing. The output is its answer or, if it fails, its complaint."""
    finished = await children.run(argv, ASK_TIMEOUT_S, capture="stdout", variables=variables, spare_offspring=True)
    if finished.status == 0:
        return finished
    return await children.run(argv, ASK_TIMEOUT_S, capture="stderr", variables=variables, spare_offspring=True)
