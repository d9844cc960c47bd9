"""A TCP port that is bound as soon as it is free, and as soon as the machine has its address."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable, Sequence

from vrammon.plumbing.log import Fault
from vrammon.values.addresses import Address, address_text, is_loopback

RETRY_S = 2.0  # A bind that fails costs microseconds, and a client at boot should not wait long.
BACKLOG = 4096  # Connections not yet accepted. This is the kernel's default limit, and it drops those beyond.
NO_SUCH_ADDRESS = "this machine does not have that address"


class Port:
    """Listens at one address. A host name may stand for several sockets."""

    def __init__(self, protocol: Callable[[], asyncio.Protocol], fault: Fault, on_change: Callable[[], None]) -> None:
        self._protocol = protocol
        self._on_change = on_change
        self._servers: list[asyncio.Server] = []
        self._retrying: asyncio.Task[None] | None = None
        self.fault = fault
        self.url: str | None = None
        self.on_loopback = False

    @property
    def descriptors(self) -> list[int]:
        return [listening.fileno() for server in self._servers for listening in server.sockets]

    async def open(self, address: Address) -> None:
        """Binds the address, now or in the background when that becomes possible."""
        self.close()
        if not await self._bind(address):
            self._retrying = asyncio.create_task(self._retry(address))

    async def adopt(self, sockets: Sequence[socket.socket]) -> None:
        """Listens on sockets that are bound already, where clients may be waiting."""
        loop = asyncio.get_running_loop()
        await self._serve(
            [
                await loop.create_server(self._protocol, sock=each, backlog=BACKLOG, start_serving=False)
                for each in sockets
            ]
        )

    def stop_accepting(self) -> None:
        """Leaves new clients in the kernel's queue. Unlike `close`, it loses none that has just been accepted."""
        if self._retrying:
            self._retrying.cancel()
        for descriptor in self.descriptors:
            asyncio.get_running_loop().remove_reader(descriptor)

    def close(self) -> None:
        """Closes this process's listening sockets. Open connections stay."""
        self.stop_accepting()
        self._close_servers()
        self._retrying = None
        self.url = None

    def _close_servers(self) -> None:
        for server in self._servers:
            server.close()
        self._servers = []

    async def _retry(self, address: Address) -> None:
        while not await self._bind(address):
            await asyncio.sleep(RETRY_S)

    async def _bind(self, address: Address) -> bool:
        loop = asyncio.get_running_loop()
        try:
            server = await loop.create_server(self._protocol, *address, backlog=BACKLOG, start_serving=False)
            if not server.sockets:  # asyncio skips a family of addresses that the kernel lacks.
                raise OSError(errno.EADDRNOTAVAIL, NO_SUCH_ADDRESS)
            await self._serve([server])
        except (OSError, ValueError) as error:
            self._close_servers()
            self.fault.report(f"{address_text(address)}: {_cause_of(error)}")
            self._on_change()
            return False
        return True

    async def _serve(self, servers: list[asyncio.Server]) -> None:
        self._servers = servers
        bound = [listening.getsockname()[:2] for server in servers for listening in server.sockets]
        self.on_loopback = all(is_loopback(host) for host, _ in bound)
        for server in servers:
            await server.start_serving()
        self.url = f"http://{address_text(bound[0])}"
        self.fault.report(None)
        self._on_change()


def _cause_of(error: Exception) -> str:
    number = getattr(error, "errno", None)
    # From 3.12 on, asyncio reports a missing address in words of its own, with no number.
    if number == errno.EADDRNOTAVAIL or "could not bind on any address" in str(error):
        return NO_SUCH_ADDRESS
    return os.strerror(number) if number and number > 0 else str(error)
