"""Any server that speaks HTTP and gives its memory back only when it stops. It is one model, named after the server."""

import re
from collections.abc import Sequence
from typing import ClassVar

from msgspec import structs

from vrammon.plumbing.errors import CallError
from vrammon.servers.adapter import CHEAP
from vrammon.servers.calls import Call, Headers, WantedFields
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted


class Service(HttpAdapter):
    kind = "service"
    # A list shows no use at all, so nothing is lost by listing less often.
    abilities = Abilities(one_model=True, needs_restore=True, is_service=True, loadable=True, remembers_use=True)
    hides_busy = True
    loading_routes = "(?s).*"
    body_fields: ClassVar[WantedFields] = {}

    def __init__(self, settings: ServerSettings) -> None:
        from vrammon.servers.service.lifecycle import Lifecycle

        super().__init__(settings)
        self.lifecycle = Lifecycle(settings, self._probe)
        if settings.kind == "command":
            can_start = bool(settings.restore)
            self.traits = structs.replace(
                self.traits, needs_restore=can_start, is_service=can_start, loadable=can_start, remembers_use=False
            )

    async def models(self, wanted: Wanted = CHEAP) -> Sequence[Listed]:
        # It is started on this machine, so it is not remote even if its URL has a container's own address.
        return await self.listing(wanted)

    async def listing(self, wanted: Wanted) -> list[Listed]:
        await self.lifecycle.observe()
        busy = await self.lifecycle.manager.is_busy() if self.lifecycle.phase == "ready" else None
        if self.lifecycle.phase == "stopped":
            return []
        state = self.lifecycle.state
        is_loading = self.lifecycle.phase == "starting"
        model = Listed(
            self.traits.name,
            busy=busy,
            pid=state.pid if state else None,
            loading=is_loading,
            loads=0 if is_loading else 1,
            obstacle=state.obstacle if state else None,
        )
        return [model]

    async def unload(self, name: str) -> None:
        await self.lifecycle.stop()

    async def restore(self, name: str) -> None:
        await self.lifecycle.start()

    async def load(self, use: Use) -> None:
        await self.lifecycle.start()

    async def examine(self, use: Use, gpu_bytes: int) -> Load | None:
        await self.lifecycle.check()  # Nothing is evicted for a unit or container that is known to be missing.
        return await super().examine(use, gpu_bytes)

    def use_of(self, call: Call) -> Use | None:
        return Use(self.traits.name, may_be_light=call.method in ("GET", "HEAD", "OPTIONS"))

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        from vrammon.servers.service.callers import objection_to

        if await objection_to(headers, self.settings.api_key_file):
            return None
        return Load(self.traits.name)

    async def _probe(self) -> str | None:
        """Returns None if the service is ready, or else what it answered."""
        path = self.settings.health or "/"
        try:
            # An empty pattern ends the reading at once, since a page may be large or endless.
            status = (await self.request("GET", path, until=re.compile(b""))).status
        except CallError as error:
            return str(error)
        # A server that asks for a key is up. At `/`, so is one that has no such page.
        is_ready = status < 400 or status in (401, 403) or (status < 500 and not self.settings.health)
        return None if is_ready else f"{path} answered {status}"
