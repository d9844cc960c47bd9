"""llama-swap. An unload cuts requests, and one without a name unloads everything."""

import re
from urllib.parse import quote

import msgspec
from msgspec import Struct

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.servers.calls import Call, Headers, openai_error
from vrammon.servers.http_adapter import HttpAdapter, Name, port_of
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted

UNLOAD_TIMEOUT_S = 30.0  # it answers when the process has gone, and kills it after 10 s
IN_FLIGHT = re.compile(rb'^data: ?(\{.{0,2000}?"type": ?"inflight".*)\n', re.MULTILINE)


class Entry(Struct):
    """Its `cmd` may hold secrets, and is not read."""

    model: Name
    state: str = "ready"
    proxy: str = ""


class Running(Struct):
    running: list[Entry] | None


class Offered(Struct):
    id: Name


class Models(Struct):
    data: list[Offered]


class Message(Struct):
    data: str  # JSON


class Flight(Struct):
    model: str = ""


class InFlight(Struct):
    requests: list[Flight] | None = None
    total: int = 0  # all that it tells before version 235


def _error(path: str, status: int, message: str) -> dict[str, object]:
    return {"src": "vrammon"} | openai_error(path, status, message)


class LlamaSwap(HttpAdapter):
    kind, port, programs = "llama-swap", 8080, ("llama-swap",)
    abilities = Abilities(asks_busy=True, remembers_use=True, drops="groups")
    loading_routes = (
        r"POST /(v1?/.+|sdapi/.+|rerank(ing)?|infill|completion)|GET /(props|v1/audio/voices|sdapi/v1/loras)"
        r"|\w+ /(upstream|comfyui)/.*"
    )
    failed_load_signs = (b"exited prematurely",)
    port_setting = "--listen {address}"
    error_body = staticmethod(_error)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._running: list[str] = []

    async def listing(self, wanted: Wanted) -> list[Listed]:
        entries = [each for each in (await self.get("/running", Running)).running or [] if each.state != "stopped"]
        self._running = [entry.model for entry in entries]
        return [
            Listed(
                entry.model,
                busy=None,
                loading=entry.state == "starting",
                loads=int(entry.state != "starting"),
                port=port_of(entry.proxy),
            )
            for entry in entries
        ]

    async def is_busy(self, name: str) -> bool | None:
        """Only its event stream tells."""
        try:
            found = IN_FLIGHT.search((await self.request("GET", "/api/events", until=IN_FLIGHT)).body)
            flights = found and msgspec.json.decode(msgspec.json.decode(found[1], type=Message).data, type=InFlight)
        except (CallTimeout, msgspec.DecodeError, ValueError, RecursionError):
            return None
        if flights is None:
            return None
        others = set(self._running) - {name}  # a request under any other name may be under an alias of this one
        return (
            bool(flights.total)
            if flights.requests is None
            else any(each.model not in others for each in flights.requests)
        )

    async def unload(self, name: str) -> None:
        if not name.strip(" /."):
            raise CallError("a blank name would unload every model")
        reply = await self.request("POST", f"/api/models/unload/{quote(name)}", None, UNLOAD_TIMEOUT_S)
        self.check("/api/models/unload", reply)

    async def catalogue(self) -> list[str]:
        return [model.id for model in (await self.get("/v1/models", Models)).data]

    def use_of(self, call: Call) -> Use | None:
        if not call.path.startswith(("/upstream/", "/comfyui/")):
            return super().use_of(call)
        path = call.path.removeprefix("/upstream")[1:]
        return Use(_model_in(path, self._running) or path)

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        name = _model_in(use.model, [each.id for each in (await self.get("/v1/models", Models, headers)).data])
        return Load(name) if name else None


def _model_in(path: str, names: list[str]) -> str | None:
    """A name may have slashes of its own."""
    return max((name for name in names if f"{path}/".startswith(f"{name}/")), key=len, default=None)
