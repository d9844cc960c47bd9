"""A TCP port that is bound as soon as it is free."""

import asyncio
import os
from collections.abc import Callable

from vrammon.plumbing.log import Fault
from vrammon.values.addresses import Address, address_text, is_loopback

RETRY_S = 2.0
BACKLOG = 4096  # Connections not yet accepted. This is the kernel's default limit, and it drops those beyond.


class Port:
    def __init__(self, protocol: Callable[[], asyncio.Protocol], fault: Fault, on_change: Callable[[], None]) -> None:
        self._protocol, self.fault, self._on_change = protocol, fault, on_change
        self._server: asyncio.Server | None = None
        self._retrying: asyncio.Task[None] | None = None
        self.url: str | None = None
        self.on_loopback = False

    async def open(self, address: Address) -> None:
        self.close()
        if not await self._bind(address):
            self._retrying = asyncio.create_task(self._retry(address))

    def close(self) -> None:
        """Open connections stay."""
        if self._retrying:
            self._retrying.cancel()
        if self._server:
            self._server.close()
        self._server = self._retrying = self.url = None

    async def _retry(self, address: Address) -> None:
        while not await self._bind(address):
            await asyncio.sleep(RETRY_S)

    async def _bind(self, address: Address) -> bool:
        try:
            self._server = await asyncio.get_running_loop().create_server(self._protocol, *address, backlog=BACKLOG)
            bound = [socket.getsockname()[:2] for socket in self._server.sockets]
            self.url, self.on_loopback = f"http://{address_text(bound[0])}", all(is_loopback(host) for host, _ in bound)
            self.fault.report(None)
        except (OSError, ValueError, IndexError) as error:  # the last: no address of that family here
            number = getattr(error, "errno", None)
            self.fault.report(f"{address_text(address)}: {os.strerror(number) if number and number > 0 else error}")
        self._on_change()
        return self.url is not None
