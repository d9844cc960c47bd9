"""Opens the gates' ports, follows reloads of the configuration, and closes the gates at a stop."""

import asyncio
import logging
import resource
from pathlib import Path
from typing import Any

from aiohttp import web

from vrammon.gate import forwarding
from vrammon.gate.admission import WaitingRoom
from vrammon.gate.bodies import CHUNK_BYTES, Bodies
from vrammon.gate.connections import Connection, OpenConnections
from vrammon.gate.examinations import Examiner
from vrammon.gate.handler import RequestHandler, Shared, Upstream
from vrammon.gate.pacing import Pacer
from vrammon.monitor.watcher import GateTally, Watcher
from vrammon.plumbing.log import Fault, log
from vrammon.plumbing.ports import Port
from vrammon.servers.http_adapter import HttpAdapter

GRACE_S = 10.0
MAX_REQUESTS = 1024  # In progress at one gate. Each takes memory, and a connection to the server.
DESCRIPTORS = 65536  # each connection may need three, and the usual limit would blind the daemon
LINGER_S = 2.0  # a refused upload is read for this long, so that its sender gets to see the refusal

QUIET = logging.Logger("vrammon.gate", logging.CRITICAL)  # aiohttp's errors quote the request


class Gate(web.Server):
    def __init__(self, shared: Shared, upstream: Upstream) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self._shared, self.upstream = shared, upstream
        self.running: dict[asyncio.Task[Any], bool] = {}  # with whether it is worth waiting for
        self.open_connections = OpenConnections()
        failing = "cannot open a gate; still watching, and trying again"
        self.port = Port(self, Fault(failing, "the gate's port is free now", server=self.name), self.publish)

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

    def publish(self) -> None:
        tally, watcher = self.upstream.tally, self._shared.waiting_room.watcher
        has_changed, tally.cause = tally.url != self.port.url, self.port.fault.cause
        if has_changed:
            tally.url = self.port.url
            log.info("gate is open" if tally.url else "gate is closed", server=self.name, gate=tally.url)
            watcher.announce_servers()

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        transport.max_size = CHUNK_BYTES  # type: ignore[attr-defined]  # of one read; many uploads add up
        self.open_connections.add(handler, transport)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        self.open_connections.remove(handler)
        super().connection_lost(handler, exc)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        handler = RequestHandler(self._shared, self.upstream, request)
        assert task
        self.running[task] = handler.may_load or not forwarding.is_websocket(request)
        self.open_connections.mark_busy(request.protocol)
        try:
            if len(self.running) > MAX_REQUESTS:
                return handler.turn_away(f"{MAX_REQUESTS} requests are in progress at this gate already")
            return await handler.handle(on_loopback=self.port.on_loopback)
        except Exception as error:  # its text may quote the request
            log.error("internal error at a gate", server=self.name, error=type(error).__name__)
            raise
        finally:
            del self.running[task]
            self.open_connections.mark_idle(request.protocol)


class Gates:
    def __init__(self, watcher: Watcher, state_dir: Path) -> None:
        self._watcher = watcher
        room = WaitingRoom(watcher)
        self._shared = Shared(room, Pacer(room.undecided), Bodies(state_dir), forwarding.new_session())
        self._gates: dict[object, Gate] = {}
        self._retired: list[Gate] = []  # they serve their open connections
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, DESCRIPTORS)), hard))

    async def configure(self) -> None:
        """After the watcher has been."""
        watcher, wanted = self._watcher, {}
        for address, connection in watcher.connections.by_address.items():
            adapter, name = connection.adapter, connection.traits.name
            if isinstance(adapter, HttpAdapter) and (where := adapter.settings.gate):
                upstream = Upstream(
                    address, adapter, Examiner(adapter, self._shared.pacer), watcher.gates.get(name) or GateTally()
                )
                wanted[where, None if where[1] else address] = where, upstream
        for key in self._gates.keys() - wanted.keys():
            self._gates[key].port.close()
            self._retired.append(self._gates.pop(key))
        self._retired = [gate for gate in self._retired if gate.open_connections]
        watcher.gates = {upstream.adapter.traits.name: upstream.tally for _, upstream in wanted.values()}
        for key, (where, upstream) in wanted.items():
            if gate := self._gates.get(key):
                gate.upstream = upstream
                gate.publish()
            else:
                gate = self._gates[key] = Gate(self._shared, upstream)
                await gate.port.open(where)
        watcher.announce_servers()

    async def stop(self) -> None:
        """Waiting requests are refused, and running ones are given time to end."""
        gates = [*self._gates.values(), *self._retired]
        for gate in gates:
            gate.port.close()
        self._shared.waiting_room.close()
        if running := [task for gate in gates for task, is_work in gate.running.items() if is_work]:
            await asyncio.wait(running, timeout=GRACE_S)
        for gate in gates:
            gate.open_connections.close_all()
        if cut := [task for gate in gates for task in gate.running]:
            await asyncio.wait(cut, timeout=1)
        await self._shared.session.close()
