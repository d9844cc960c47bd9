"""Opens the gates' ports, follows reloads of the configuration, and closes the gates at a stop."""

import asyncio
import logging
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web

from vrammon.gate import forwarding, hosts
from vrammon.gate.admission import WaitingRoom
from vrammon.gate.bodies import CHUNK_BYTES, BodyStore
from vrammon.gate.connections import Connection, OpenConnections
from vrammon.gate.examinations import Examiner
from vrammon.gate.handler import RequestHandler, Shared, Upstream
from vrammon.gate.pacing import Pacer
from vrammon.gate.services import ServiceFronts
from vrammon.monitor.watcher import GateTally, Watcher
from vrammon.plumbing.log import Fault, log
from vrammon.plumbing.ports import Port
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.values.addresses import Address

GRACE_S = 10.0  # At a stop, running answers have this long to end.
CLEANUP_S = 1.0  # Then their handlers have this long to notice that the connections have closed.
MAX_REQUESTS = 1024  # In progress at one gate. Each takes memory, and a connection to the server.
DESCRIPTORS = 65536  # Each request may need three. At the usual limit the daemon could not read a GPU's files.
LINGER_S = 2.0  # A refused upload is read for this long, so that its sender gets to see the refusal.

QUIET = logging.Logger("vrammon.gate", logging.CRITICAL)  # aiohttp's errors quote the request.


class Gate(web.Server):
    """The HTTP server at one address, in front of one inference server."""

    def __init__(self, shared: Shared, upstream: Upstream, on_change: Callable[[], None]) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self._shared = shared
        self._on_change = on_change
        self._announced_url: str | None = None
        self._has_warned_of_host = False
        self.upstream = upstream
        self.running: dict[asyncio.Task[Any], bool] = {}  # Each request's task, and whether a stop waits for it.
        self.open_connections = OpenConnections()
        fault = Fault(
            "cannot open a gate; still watching, and trying again", "the gate's port is free now", server=self.name
        )
        self.port = Port(self, fault, self._announce)

    def __call__(self) -> Connection:
        """Makes the protocol for a new connection."""
        return Connection(
            self,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            logger=QUIET,
            lingering_time=LINGER_S,
            max_line_size=forwarding.MAX_HEADER_BYTES,
            max_field_size=forwarding.MAX_HEADER_BYTES,
            read_bufsize=CHUNK_BYTES // 4,
        )

    @property
    def name(self) -> str:
        return self.upstream.adapter.traits.name

    def _announce(self) -> None:
        if self.port.url != self._announced_url:
            self._announced_url = self.port.url
            log.info("gate is open", server=self.name, gate=self.port.url)
        self._on_change()

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        transport.max_size = CHUNK_BYTES  # type: ignore[attr-defined]
        self.open_connections.add(handler, transport)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        self.open_connections.remove(handler)
        super().connection_lost(handler, exc)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task
        handler = RequestHandler(self._shared, self.upstream, request)
        # A status socket, such as ComfyUI's, never ends by itself.
        self.running[task] = handler.may_load or not forwarding.is_websocket(request)
        self.open_connections.mark_busy(request.protocol)
        try:
            if len(self.running) > MAX_REQUESTS:
                return handler.turn_away(f"{MAX_REQUESTS} requests are in progress at this gate already")
            response = await handler.handle(on_loopback=self.port.on_loopback)
            self._warn_of_refused_host(request, response)
            return response
        except Exception as error:  # Its text may quote the request.
            log.error("internal error at a gate", server=self.name, error=type(error).__name__)
            raise
        finally:
            del self.running[task]
            self.open_connections.mark_idle(request.protocol)

    def _warn_of_refused_host(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        """Explains the first empty 403. The name comes from a request, so it is not logged."""
        settings = self.upstream.adapter.settings
        if not self._has_warned_of_host and hosts.is_refused_for_its_host(settings, request, response):
            self._has_warned_of_host = True
            log.warning(
                "the server refused a client that calls it by a host name; add that name to its `hosts`",
                server=self.name,
                client=request.remote,
            )


class GateKey(NamedTuple):
    """What identifies a gate across reloads."""

    address: Address
    server_address: str | None  # Given only with port 0, which several gates may have.


class Gates:
    """Keeps a gate open at each address that is configured for one."""

    def __init__(self, watcher: Watcher, state_dir: Path) -> None:
        self._watcher = watcher
        room = WaitingRoom(watcher)
        self._shared = Shared(room, Pacer(room.undecided), BodyStore(state_dir), forwarding.new_session())
        self._services = ServiceFronts(self._shared.session)
        self._gates: dict[GateKey, Gate] = {}
        self._retired: list[Gate] = []  # These no longer listen, but still serve their open connections.
        _raise_descriptor_limit()

    async def configure(self) -> None:
        """Opens and closes gates to match the watcher's servers. Call it after the watcher is configured."""
        wanted = self._wanted_gates()
        for key in self._gates.keys() - wanted.keys():
            gate = self._gates.pop(key)
            gate.port.close()
            self._retired.append(gate)
        self._retired = [gate for gate in self._retired if gate.open_connections]
        self._watcher.gates = {upstream.adapter.traits.name: upstream.tally for upstream in wanted.values()}
        for key, upstream in wanted.items():
            if key in self._gates:
                self._gates[key].upstream = upstream
            else:
                self._gates[key] = Gate(self._shared, upstream, self._publish)
                await self._gates[key].port.open(key.address)
        self._gates = {key: self._gates[key] for key in wanted}  # The file's order decides which address is shown.
        self._publish()
        self._watcher.announce_servers()

    async def stop(self) -> None:
        """Refuses the waiting requests, gives the running ones time to end, and closes every connection."""
        gates = [*self._gates.values(), *self._retired]
        for gate in gates:
            gate.port.close()
        self._shared.waiting_room.close()
        answering = [task for gate in gates for task, is_awaited in gate.running.items() if is_awaited]
        if answering:
            await asyncio.wait(answering, timeout=GRACE_S)
        for gate in gates:
            gate.open_connections.close_all()
        remaining = [task for gate in gates for task in gate.running]
        if remaining:
            await asyncio.wait(remaining, timeout=CLEANUP_S)
        await self._services.stop()
        await self._shared.session.close()

    def _publish(self) -> None:
        """Copies to each server's status the first of its addresses that is open, and why any other is not."""
        has_changed = False
        for name, tally in self._watcher.gates.items():
            ports = [gate.port for gate in self._gates.values() if gate.name == name]
            url = next((port.url for port in ports if port.url), None)
            has_changed |= url != tally.url
            tally.url = url
            tally.cause = "; ".join(port.fault.cause for port in ports if port.fault.cause) or None
        if has_changed:
            self._watcher.announce_servers()

    def _wanted_gates(self) -> dict[GateKey, Upstream]:
        """Returns the gates of the current configuration. A server keeps its counts for as long as its name."""
        wanted = {}
        for server_address, connection in self._watcher.connections.by_address.items():
            adapter = connection.adapter
            if not adapter.settings.gates or not isinstance(adapter, HttpAdapter):
                continue
            tally = self._watcher.gates.get(connection.traits.name) or GateTally()
            service = self._services.front_for(server_address, adapter)
            upstream = Upstream(server_address, adapter, Examiner(adapter, self._shared.pacer), tally, service)
            for host, port in adapter.settings.gates:
                wanted[GateKey((host, port), server_address if port == 0 else None)] = upstream
        return wanted


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
