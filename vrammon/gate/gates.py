"""Opens the gates' ports, follows reloads of the configuration, and leaves the sockets to the next daemon."""

import asyncio
import hashlib
import resource
from pathlib import Path
from typing import NamedTuple

from vrammon.gate import forwarding
from vrammon.gate.admission import WaitingRoom
from vrammon.gate.bodies import BodyStore
from vrammon.gate.examinations import Examiner
from vrammon.gate.gate import Gate
from vrammon.gate.handler import Shared, Upstream
from vrammon.gate.pacing import Pacer
from vrammon.gate.services import ServiceFronts
from vrammon.gate.stopping import Stop
from vrammon.monitor.watcher import GateTally, Watcher
from vrammon.plumbing.descriptor_store import DescriptorStore, shut_down
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.values.addresses import Address

DESCRIPTORS = 65536  # Each request may need three. At the usual limit the daemon could not read a GPU's files.
MAX_STORED_CONNECTIONS = 500  # The next daemon starts with a limit of 1,024 files, and the units' store holds 900.


class GateKey(NamedTuple):
    """What identifies a gate across reloads and restarts."""

    address: Address
    server_address: str | None  # Given only with port 0, which several gates may have.

    @property
    def listener_name(self) -> str:
        """The name of its listening sockets in systemd's store, where an address would be too long or have colons."""
        return "gate-" + hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:16]

    @property
    def connections_name(self) -> str:
        return f"{self.listener_name}-connections"


class Gates:
    """Keeps a gate open at each address that is configured for one."""

    def __init__(self, watcher: Watcher, state_dir: Path, store: DescriptorStore) -> None:
        self._watcher = watcher
        self._store = store
        room = WaitingRoom(watcher)
        self._shared = Shared(room, Pacer(room.undecided), BodyStore(state_dir), forwarding.new_session())
        self._services = ServiceFronts(self._shared.session)
        self._gates: dict[GateKey, Gate] = {}
        self._retired: list[Gate] = []  # These no longer listen, but still serve their open connections.
        self._is_stopping = False
        _raise_descriptor_limit()

    async def configure(self) -> None:
        """Opens and closes gates to match the watcher's servers. Call it after the watcher is configured."""
        wanted = self._wanted_gates()
        if self._is_stopping:
            wanted = {key: wanted.get(key, gate.upstream) for key, gate in self._gates.items()}
        # Old sockets are closed first, because a new address may overlap one of them.
        self._store.drop_inherited(keep=[name for key in wanted for name in (key.listener_name, key.connections_name)])
        for key in self._gates.keys() - wanted.keys():
            self._retire(key)
        self._retired = [gate for gate in self._retired if gate.open_connections]
        self._watcher.gates = {upstream.adapter.traits.name: upstream.tally for upstream in wanted.values()}
        new_keys = [key for key in wanted if key not in self._gates]
        self._gates = {key: self._gate_for(key, upstream) for key, upstream in wanted.items()}
        for key in new_keys:
            await self._open(key)
        self._publish()
        self._watcher.announce_servers()

    async def stop(self, timeout_s: float, hurry: asyncio.Event) -> None:
        """Serves until no answer is running, for at most that long, and closes the gates for good."""
        if self._is_stopping:
            return
        self._is_stopping = True
        stop = Stop([*self._gates.values(), *self._retired], self._shared.waiting_room, hurry)
        await stop.wait_for_quiet(timeout_s, keeps_sockets=self._store.is_in_use)
        for gate in self._gates.values():
            gate.port.close()
        await stop.refuse_waiting()
        self._store_idle_connections()
        await stop.cut_the_rest()
        await self._services.stop()
        await self._shared.session.close()

    def _gate_for(self, key: GateKey, upstream: Upstream) -> Gate:
        gate = self._gates.get(key) or Gate(self._shared, upstream, lambda: self._note_port_change(key))
        gate.upstream = upstream
        return gate

    async def _open(self, key: GateKey) -> None:
        """Takes over the last daemon's sockets for that gate, or else binds its address."""
        gate = self._gates[key]
        if listeners := self._store.take(key.listener_name):
            await gate.port.adopt(listeners)
        else:
            await gate.port.open(key.address)
        if connections := self._store.take(key.connections_name):
            # A client would not see its connection close while systemd had a copy.
            self._store.remove(key.connections_name)
            for connection in connections:
                await asyncio.get_running_loop().connect_accepted_socket(gate, connection)

    def _retire(self, key: GateKey) -> None:
        gate = self._gates.pop(key)
        for descriptor in gate.port.descriptors:
            shut_down(descriptor)
        gate.port.close()
        self._store.remove(key.listener_name)
        self._retired.append(gate)

    def _store_idle_connections(self) -> None:
        """Leaves kept-alive connections to the next daemon. To close one would lose a request that is on its way."""
        room = MAX_STORED_CONNECTIONS
        for key, gate in self._gates.items():
            descriptors = gate.open_connections.at_rest()[:room]
            self._store.put(key.connections_name, descriptors)
            room -= len(descriptors)

    def _note_port_change(self, key: GateKey) -> None:
        if gate := self._gates.get(key):
            self._store.put(key.listener_name, gate.port.descriptors)
            self._publish()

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
