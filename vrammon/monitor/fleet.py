"""Lists every server, each at its own pace, and tells the planner."""

import asyncio
import time
from collections.abc import Callable, Sequence

from vrammon.plumbing.log import Trouble, log
from vrammon.plumbing.tasks import Tasks
from vrammon.policy.planner import Planner
from vrammon.servers import ADAPTERS
from vrammon.servers.adapter import Adapter, ServerError
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed
from vrammon.values.reports import ServerState

LIST_EVERY_S = 1.95
PROMPT_S = 0.5  # a slower server is not waited for, unless the model to unload is its own
MAX_MODELS = 1000


class Member:
    def __init__(self, adapter: Adapter, settings: ServerSettings | None) -> None:
        self.adapter, self.settings = adapter, settings
        self.up: bool | None = None
        self.names: set[str] = set()
        self.trouble = Trouble("server is down", "server is up again", server=adapter.traits.name)
        self.turn, self.tasks = asyncio.Lock(), Tasks()
        self.asked_at = self.took_s = 0.0

    @property
    def is_prompt(self) -> bool:
        overdue = self.turn.locked() and time.monotonic() - self.asked_at > PROMPT_S
        return self.up is not False and self.took_s <= PROMPT_S and not overdue

    async def close(self) -> None:
        await self.tasks.stop()
        await self.adapter.close()


class Fleet:
    def __init__(self, planner: Planner, on_change: Callable[[], None]) -> None:
        self.members: dict[str, Member] = {}
        self._planner, self._on_change, self._polling = planner, on_change, False
        self._retired: list[Member] = []

    def add(self, adapter: Adapter, settings: ServerSettings | None = None) -> None:
        name = adapter.traits.name
        if name in self.members:
            raise ValueError(f"there is already a server called {name!r}")
        member = self.members[name] = Member(adapter, settings)
        if self._polling:
            member.tasks.start(self._poll(member))

    def configure(self, servers: Sequence[ServerSettings]) -> None:
        """A server with the same name and URL keeps what was seen of its models. Call `close_retired` afterwards."""
        for name, member in list(self.members.items()):
            if member.settings and member.settings not in servers:
                self._retired.append(self.members.pop(name))
                if any((server.name, server.url) == (name, member.settings.url) for server in servers):
                    self._planner.see_models(member.adapter.traits, None, time.monotonic())
                else:
                    self._planner.forget_server(name)
        for server in servers:
            if server.name not in self.members:
                self.add(ADAPTERS[server.kind](server), server)

    def start_polling(self) -> None:
        self._polling = True
        for member in self.members.values():
            member.tasks.start(self._poll(member))

    async def close_retired(self) -> None:
        while self._retired:
            await self._retired.pop().close()

    async def close(self) -> None:
        self._polling = False
        for member in self.members.values():
            await member.close()
        await self.close_retired()

    def states(self) -> tuple[ServerState, ...]:
        return tuple(
            ServerState(name=name, kind=member.adapter.traits.kind, up=member.up, cause=member.trouble.cause)
            for name, member in self.members.items()
        )

    async def list_again(self, *, insist_on: str | None = None, patiently: bool = False) -> None:
        """Lists begun after this call, from the servers that are worth waiting for."""
        asked = {
            name: member.tasks.start(self.list_one(member))
            for name, member in self.members.items()
            if patiently or name == insist_on or member.is_prompt
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=None if patiently else PROMPT_S)
        if insist_on in asked:
            await asyncio.wait([asked[insist_on]])

    async def list_one(self, member: Member) -> None:
        adapter, name = member.adapter, member.adapter.traits.name
        models: Sequence[Listed] | None
        async with member.turn:
            member.asked_at = time.monotonic()
            try:
                if self._planner.ownership.shared.get(name):
                    await adapter.identify()
                models = list({model.name: model for model in await adapter.models()}.values())
                if len(models) > MAX_MODELS:
                    raise ServerError(f"it lists more than {MAX_MODELS} models")
                member.trouble.report(None)
            except ServerError as error:
                models = None
                member.trouble.report(str(error), kind="down")
            except Exception as error:  # its text may quote the reply
                models = None
                member.trouble.report(f"its reply could not be used ({type(error).__name__})", kind="down")
            member.up, member.took_s = models is not None, time.monotonic() - member.asked_at
            if self.members.get(name) is member:
                self._planner.see_models(adapter.traits, models, time.monotonic())
                if models is not None:
                    self._announce(member, {model.name for model in models})

    def _announce(self, member: Member, names: set[str]) -> None:
        if names != member.names:
            arrived, left = sorted(names - member.names), sorted(member.names - names)
            log.info("models changed", server=member.adapter.traits.name, loaded=arrived, gone=left)
            member.names = names
            self._on_change()

    async def _poll(self, member: Member) -> None:
        while True:
            await self.list_one(member)
            await asyncio.sleep(max(0.1, LIST_EVERY_S - member.took_s))
