"""Calls the servers, and tells what they answer. A call under way outlives an edit of its server's entry."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from msgspec import structs

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.plumbing.tasks import Tasks
from vrammon.policy import actions, events
from vrammon.servers import KINDS
from vrammon.servers.adapter import Adapter
from vrammon.values.models import Listing, ServerSettings, Traits

PROMPT_S = 0.5  # A slower server is not waited for, unless one of its own models is to be evicted.
MAX_MODELS = 1000


class Connection:
    def __init__(self, adapter: Adapter, address: str) -> None:
        self.adapter = adapter
        self.traits = structs.replace(adapter.traits, address=address)
        self.calls = Tasks()
        self.turn = asyncio.Lock()  # Its lists are asked for one at a time, so that they arrive in order.
        self.names: set[str] | None = set()  # None while it is down.
        self.asked_at = 0.0
        self.took_s = 0.0

    @property
    def is_prompt(self) -> bool:
        overdue = self.turn.locked() and time.monotonic() - self.asked_at > PROMPT_S
        return self.names is not None and self.took_s <= PROMPT_S and not overdue

    async def close(self, *, patiently: bool = False) -> None:
        try:
            if patiently:
                await self.calls.finish()
        finally:
            await self.calls.stop()
            await self.adapter.close()


class Connections:
    def __init__(self, tell: Callable[[events.PolicyEvent], None]) -> None:
        self.by_address: dict[str, Connection] = {}
        self._tell = tell
        self._tasks = Tasks()

    def add(self, adapter: Adapter) -> None:
        if any(each.traits.name == adapter.traits.name for each in self.by_address.values()):
            raise ValueError(f"there is already a server called {adapter.traits.name!r}")
        self.by_address[adapter.traits.address] = Connection(adapter, adapter.traits.address)

    def configure(self, servers: Sequence[ServerSettings]) -> None:
        before = {address: each for address, each in self.by_address.items() if each.traits.kind in KINDS}
        added = {address: each for address, each in self.by_address.items() if address not in before}
        self.by_address = {}
        for server in servers:
            address = self._address_of(server, [each.traits for each in before.values()], servers)
            connection = earlier = before.get(address)
            if connection is None or connection.adapter.settings != server:
                connection = Connection(KINDS[server.kind](server), address)
                if earlier:
                    connection.adapter.succeed(earlier.adapter)
                    connection.turn = earlier.turn
            self.by_address[address] = connection
        for retired in set(before.values()) - set(self.by_address.values()):
            self._tasks.start(retired.close(patiently=True))
        self.by_address |= added

    async def close(self) -> None:
        await asyncio.sleep(0)  # A retirement that has not begun could not clean up.
        await self._tasks.stop()
        for connection in self.by_address.values():
            await connection.close()

    async def list_models(self, action: actions.ListModels) -> bool:
        """Returns whether its models have changed."""
        connection = self.by_address.get(action.server)
        if connection is None:
            return False
        before = connection.names
        await asyncio.wait([connection.calls.start(self._list(connection, action))])
        return connection.names is not None and connection.names != before

    async def list_now(
        self, look: actions.Observe, ask: Callable[[actions.ListModels], Coroutine[Any, Any, None]]
    ) -> None:
        asked = {
            each.server: self._tasks.start(ask(each))
            for each in look.lists
            if each.server in look.awaited
            or (each.server in self.by_address and self.by_address[each.server].is_prompt)
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=PROMPT_S)
        for server in look.awaited & asked.keys():
            await asyncio.wait([asked[server]])

    async def list_catalogues(self, addresses: Sequence[str] | None = None) -> dict[Connection, list[str]]:
        """Asks these servers, or all, which models they have. Those that do not answer are left out."""
        connections = [each for address, each in self.by_address.items() if addresses is None or address in addresses]
        answers = await asyncio.gather(*(_attempt(each.adapter.catalogue()) for each in connections))
        catalogues = {}
        for connection, (names, error) in zip(connections, answers, strict=True):
            if error is None:
                catalogues[connection] = names
                self._tell(events.CatalogueListed(connection.traits.address, tuple(names), at=time.monotonic()))
        return catalogues

    def ask_busy(self, action: actions.AskBusy) -> None:
        async def call(adapter: Adapter) -> None:
            busy, error = await _attempt(adapter.is_busy(action.name))
            self._tell(events.BusyAnswered(action.key, busy, _text(error), at=time.monotonic()))

        self._call(action.key[0], call)

    def unload(self, action: actions.Unload, saved: Callable[[], Awaitable[None]]) -> None:
        async def call(adapter: Adapter) -> None:
            if adapter.traits.needs_restore:
                await saved()
            _, error = await _attempt(adapter.unload(action.name))
            timed_out = isinstance(error, CallTimeout)
            self._tell(events.UnloadAnswered(action.key, _text(error), timed_out, at=time.monotonic()))

        self._call(action.key[0], call)

    def restore(self, action: actions.Restore) -> None:
        async def call(adapter: Adapter) -> None:
            _, error = await _attempt(adapter.restore(action.name))
            self._tell(events.RestoreAnswered(action.key, _text(error), at=time.monotonic()))

        self._call(action.key[0], call)

    def _call(self, address: str, call: Callable[[Adapter], Coroutine[Any, Any, None]]) -> None:
        self.by_address[address].calls.start(call(self.by_address[address].adapter))

    def _address_of(self, server: ServerSettings, known: Sequence[Traits], every: Sequence[ServerSettings]) -> str:
        """A server that has no URL stays the same server while it keeps either its commands or its name."""
        address = KINDS[server.kind].address_of(server)
        claimed = {KINDS[each.kind].address_of(each) for each in every}
        if not server.url and all(each.address != address for each in known):
            for traits in known:
                if (traits.kind, traits.name) == (server.kind, server.name) and traits.address not in claimed:
                    return traits.address
        return f"{address} {server.name}" if address in self.by_address else address

    async def _list(self, connection: Connection, action: actions.ListModels) -> None:
        async with connection.turn:
            asked_at = time.monotonic()
            connection.asked_at = asked_at
            listed, error = await _attempt(connection.adapter.models(action.wanted))
            connection.took_s = time.monotonic() - asked_at
            models = {model.name: model for model in listed or ()}
            if len(models) > MAX_MODELS:
                error = CallError(f"it lists more than {MAX_MODELS} models")
            listing = None if error else Listing(tuple(models.values()), connection.adapter.failed_loads)
            connection.names = None if error else set(models)
            self._tell(events.ModelsListed(action.server, asked_at, listing, _text(error), at=time.monotonic()))


def _text(error: CallError | None) -> str | None:
    return None if error is None else str(error)


async def _attempt(call: Awaitable[Any]) -> tuple[Any, CallError | None]:
    try:
        return await call, None
    except CallError as error:
        return None, error
    except Exception as error:  # Its text may quote the reply.
        return None, CallError(f"its reply could not be used ({type(error).__name__})")
