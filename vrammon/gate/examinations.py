"""Asks a server what a request would load. Requests that must get the same answer share one examination."""

import asyncio
import re
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from multidict import MultiMapping

from vrammon.gate import forwarding
from vrammon.gate.admission import Examination, Examine
from vrammon.gate.pacing import Pacer
from vrammon.plumbing.errors import CallError
from vrammon.servers.calls import Headers
from vrammon.servers.http_adapter import HttpAdapter, Refused
from vrammon.values.models import Use

MAX_PROBES = 8  # At once, for one server. More could take the connections that listing its models needs.
PATIENCE_S = 30.0  # For an examination, with its wait behind others. Then the request goes on without one.
FRESH_S = 2.0  # How long a result serves newcomers. The lists of models that it rests on are about as old.

UNREADABLE = Use("")  # Stands for a request whose body could not be read.

# These describe the client's own body and the reply that it wants, and a probe has others.
NOT_FOR_PROBES = ("content-", "accept", "if-", "range", "sec-websocket-")
# A server may accept one client and refuse another because of these. Others, such as trace ids, differ every time.
ACCESS_HEADER = re.compile(r"host|origin|cookie|auth|(?<!idempotency-)key|token|secret|sec-fetch-")


@dataclass
class _Probe:
    """One examination, which is running or has ended."""

    task: asyncio.Task[tuple[Examination, float]]  # It returns the result, and the monotonic time of it.
    requests: int = 0  # Those that have used it and are still at the gate.

    @property
    def is_fresh(self) -> bool:
        if not self.task.done():
            return True
        _, ended_at = self.task.result()
        return time.monotonic() - ended_at < FRESH_S


class Examiner:
    """Examines the requests for one server."""

    def __init__(self, adapter: HttpAdapter, pacer: Pacer) -> None:
        self._pacer = pacer
        self._adapter = adapter
        self._slots = asyncio.Semaphore(MAX_PROBES)
        self._probes: dict[Hashable, _Probe] = {}

    @contextmanager
    def for_request(self, use: Use, headers: MultiMapping[str]) -> Iterator[Examine]:
        """Yields a function that examines one request. Others can share its results until the block is left."""
        joined: list[tuple[Hashable, _Probe]] = []

        async def examine(gpu_bytes: int) -> Examination:
            if use is UNREADABLE:
                return Examination(error="no model's name could be read in its body")
            probe_headers = forwarding.end_to_end(headers, *NOT_FOR_PROBES)
            key = use, gpu_bytes, _access_headers(probe_headers)
            probe = self._probes.get(key)
            # The policy asks about a request again only when it doubts the answer that it has had.
            if probe is None or not probe.is_fresh or (key, probe) in joined:
                probe = _Probe(asyncio.create_task(self._probe(use, probe_headers, gpu_bytes)))
                self._probes[key] = probe
            probe.requests += 1
            joined.append((key, probe))
            examination, _ = await asyncio.shield(probe.task)  # A client that hangs up must not end it for others.
            await self._pacer.pace()
            return examination

        try:
            yield examine
        finally:
            for key, probe in joined:
                self._leave(key, probe)

    def _leave(self, key: Hashable, probe: _Probe) -> None:
        """Forgets a probe, and the credentials in its key, when its last request has left."""
        probe.requests -= 1
        if probe.requests == 0:
            probe.task.cancel()
            if self._probes.get(key) is probe:
                del self._probes[key]

    async def _probe(self, use: Use, headers: Headers, gpu_bytes: int) -> tuple[Examination, float]:
        examination = await self._ask_server(use, headers, gpu_bytes)
        return examination, time.monotonic()

    async def _ask_server(self, use: Use, headers: Headers, gpu_bytes: int) -> Examination:
        try:
            async with asyncio.timeout(PATIENCE_S), self._slots:
                load = await self._adapter.load_for(use, headers, gpu_bytes)
        except Refused:  # The server can tell the client itself.
            return Examination()
        except CallError as error:
            return Examination(error=str(error))
        except TimeoutError:
            return Examination(error=f"no answer in {PATIENCE_S:g} s")
        except Exception as error:  # Its text may quote the request or the reply.
            return Examination(error=type(error).__name__)
        if load and self._adapter.is_remote:
            load = msgspec.structs.replace(load, device="remote")
        return Examination(load)


def _access_headers(headers: Headers) -> frozenset[tuple[str, tuple[str, ...]]]:
    """Returns the headers that decide whether a server accepts a client, in a form that can be compared."""
    values: dict[str, tuple[str, ...]] = {}
    for name, value in headers.items():
        name = name.lower()
        if ACCESS_HEADER.search(name):
            values[name] = (*values.get(name, ()), value)
    return frozenset(values.items())
