"""LM Studio 0.4 and later, by its documentation. It shows neither busy nor use, and answers 200 on unknown routes."""

from msgspec import Struct

from vrammon.plumbing.errors import CallError
from vrammon.servers.calls import Headers
from vrammon.servers.http_adapter import Bytes, HttpAdapter, Name
from vrammon.values.models import Abilities, Listed, Load, Use, Wanted

UNLOAD_TIMEOUT_S = 30.0


class Instance(Struct):
    id: Name


class Entry(Struct):
    key: Name
    loaded_instances: list[Instance]
    size_bytes: Bytes | None = None


class Models(Struct):
    models: list[Entry]


class Unloaded(Struct):
    instance_id: str


class LmStudio(HttpAdapter):
    kind, port, programs = "lmstudio", 1234, ("llmster", "lm-studio")
    abilities = Abilities(lists_weights=True, remembers_use=True)
    hides_busy = True
    loading_routes = (
        r"POST /((v1|api/v0)/(chat/completions|completions|embeddings|responses|messages)|api/v1/(chat|models/load))"
    )

    async def listing(self, wanted: Wanted) -> list[Listed]:
        return [
            Listed(instance.id, entry.size_bytes, busy=None, aliases=(entry.key,))
            for entry in (await self.get("/api/v1/models", Models)).models
            for instance in entry.loaded_instances
        ]

    async def unload(self, name: str) -> None:
        reply = await self.request("POST", "/api/v1/models/unload", {"instance_id": name}, UNLOAD_TIMEOUT_S)
        if self.decode("/api/v1/models/unload", reply, Unloaded).instance_id != name:
            raise CallError("it did not confirm the unload")

    async def catalogue(self) -> list[str]:
        return [entry.key for entry in (await self.get("/api/v1/models", Models)).models]

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        entries = (await self.get("/api/v1/models", Models, headers)).models
        return next((Load(entry.key, entry.size_bytes) for entry in entries if entry.key == use.model), None)
