"""llama-swap. An unload cuts requests, and one without a name unloads everything."""

import re
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.servers import comfyui
from vrammon.servers.aliases import AliasCache, AliasesByModel
from vrammon.servers.calls import Call, Headers, openai_error
from vrammon.servers.http_adapter import LOAD_TIMEOUT_S, HttpAdapter, Name, port_of
from vrammon.servers.llamaswap_names import Configured, Names, Offered, name_at_start
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted
from vrammon.values.text import GIB

T = TypeVar("T")

UNLOAD_TIMEOUT_S = 30.0  # It answers when the process has gone, and kills the process after 10 s.
RESERVE_BYTES = GIB  # Its usual child, llama-server, moves layers to the CPU to keep this much free.
COMFYUI_MODEL = "comfyui_auto"  # The model that /comfyui/ leads to.
UPSTREAM = "/upstream/"
# The default of `upstream.ignorePaths`. For a model that is not running, these get 409 and start nothing.
STATIC_FILE = r"/upstream/.*\.(js|json|css|png|gif|jpg|jpeg|ico|txt)"
COMFYUI_SOCKET = r"/comfyui/ws(/.*)?"  # This gets 409 too.


class Entry(Struct):
    """A running model. Its `cmd` may hold secrets, and is not read."""

    model: Name
    state: str = "ready"
    proxy: str = ""


class Running(Struct):
    running: list[Entry] | None


class Models(Struct):
    data: list[Offered]


class Profile(Struct):
    id: str
    pins: dict[str, str] | None = None


class Profiles(Struct):
    active: str | None = None
    profiles: list[Profile] = []


class Message(Struct):
    data: str  # This is JSON again.


class Flight(Struct):
    model: str = ""


class InFlight(Struct):
    requests: list[Flight] | None = None
    total: int = 0  # Before version 235 it tells nothing else.


def _error(path: str, status: int, message: str) -> dict[str, object]:
    return {"src": "vrammon"} | openai_error(path, status, message)


class LlamaSwap(HttpAdapter):
    kind = "llama-swap"
    port = 8080
    programs = ("llama-swap",)
    abilities = Abilities(
        asks_busy=True,
        remembers_use=True,
        loadable=True,
        spills=True,
        hides_spills=True,
        reserve=RESERVE_BYTES,
        gpu_choice="fixed",  # Each model's command decides.
        drops="groups",
    )
    loading_routes = (
        r"POST /(v1?/.+|sdapi/.+|audioapi/v1/tasks/run|rerank(ing)?|infill|completion)"
        r"|GET /(props|v1/audio/voices|sdapi/v1/loras)"
        rf"|\w+ (?!({STATIC_FILE}|{COMFYUI_SOCKET})$)/(upstream|comfyui)/.*"
    )
    model_routes = rf"\w+ {STATIC_FILE}"
    status_sockets = rf"{COMFYUI_SOCKET}|/upstream/{COMFYUI_MODEL}/ws"
    failed_load_signs = (b"exited prematurely",)
    # With `sendLoadingState` it has answered 200 already. Older versions leave out the "data: ".
    failed_load_in_stream = re.compile(rb'\n(data: )?\{"(src|error)":[^\n]{0,500}exited prematurely')
    port_setting = "--listen {address}"
    error_body = staticmethod(_error)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._listed: list[Listed] = []
        self._aliases = AliasCache(self._aliases_of)

    async def listing(self, wanted: Wanted) -> list[Listed]:
        models = [_listed(entry) for entry in await self._running()]
        self._listed = await self._aliases.add_to(models, wanted)
        return self._listed

    async def is_busy(self, name: str) -> bool | None:
        """Asks its event stream, which alone shows the running requests."""
        if name == COMFYUI_MODEL:
            return await self._has_comfyui_jobs()
        try:
            flights = await self._first_event("inflight", InFlight)
        except CallTimeout:
            return None
        if flights is None:
            return None
        if flights.requests is None:
            return flights.total > 0
        # A request under a name that is no other model's may be for this one, through a selector or a profile.
        others = _names_of([model for model in self._listed if model.name != name])
        return any(flight.model not in others for flight in flights.requests)

    async def unload(self, name: str) -> None:
        if not name.strip(" /."):
            raise CallError("a blank name would unload every model")
        reply = await self.request("POST", f"/api/models/unload/{quote(name)}", None, UNLOAD_TIMEOUT_S)
        self.check("/api/models/unload", reply)

    async def load(self, use: Use) -> None:
        load = await self._resolve(use, None)
        if load is None or load.device != "gpu":
            raise CallError("it has no such model on this machine")
        # Any request starts the model. The answer is the model's own, and may be 404, so only the list tells.
        reply = await self.request("GET", f"{UPSTREAM}{quote(load.model)}/health", None, LOAD_TIMEOUT_S)
        if not any(entry.model == load.model and entry.state == "ready" for entry in await self._running()):
            raise CallError(f"the model did not start, and {UPSTREAM} answered {reply.status}; see its log")

    async def catalogue(self) -> list[str]:
        names = [model.id for model in (await self.get("/v1/models", Models)).data]
        with suppress(CallError):
            names += [model.id for model in await self._configured(None) if not model.peer]
        return list(dict.fromkeys(names))

    def use_of(self, call: Call) -> Use | None:
        if call.path.startswith("/comfyui/"):
            return Use(COMFYUI_MODEL)
        if not call.path.startswith(UPSTREAM):
            return super().use_of(call)
        if running := self.model_at(call.path):
            return Use(running)
        return Use(call.path.removeprefix(UPSTREAM), path=UPSTREAM)  # Only its catalogue tells where the name ends.

    def model_at(self, path: str) -> str | None:
        return name_at_start(path.removeprefix(UPSTREAM), _names_of(self._listed))

    def is_use(self, method: str, path: str) -> bool:
        return super().is_use(method, path) and self.model_at(path) is not None

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        return await self._resolve(use, headers)

    async def _resolve(self, use: Use, headers: Headers | None) -> Load | None:
        names = Names((await self.get("/v1/models", Models, headers)).data)
        names.profile_pins = await self._profile_pins(headers)
        running = [entry.model for entry in await self._running(headers)]

        def find() -> Load | None:
            name = names.name_in(use.model) if use.path == UPSTREAM else use.model
            return names.load_for(name or "", running)

        load = find()
        if load is None or load.device == "remote":  # An unlisted model may have the name, and comes before a peer.
            names.add_configured(await self._configured(headers))
            load = find()
        return load

    async def _aliases_of(self, models: frozenset[str]) -> AliasesByModel:
        names = Names((await self.get("/v1/models", Models)).data)
        if not models <= names.aliases.keys():
            names.add_configured(await self._configured(None))
        return names.aliases

    async def _running(self, headers: Headers | None = None) -> list[Entry]:
        entries = (await self.get("/running", Running, headers)).running or []
        return [entry for entry in entries if entry.state != "stopped"]

    async def _configured(self, headers: Headers | None) -> list[Configured]:
        return await self._first_event("modelStatus", list[Configured], headers) or []

    async def _profile_pins(self, headers: Headers | None) -> dict[str, str]:
        """Returns the names that the active profile redirects."""
        reply = await self.request("GET", "/api/profiles", headers=headers)
        if reply.status != 200:  # Older versions have no profiles.
            return {}
        answer = self.decode("/api/profiles", reply, Profiles)
        return next((profile.pins or {} for profile in answer.profiles if profile.id == answer.active), {})

    async def _has_comfyui_jobs(self) -> bool | None:
        """Asks ComfyUI for its queue, because a job runs on after its request has been answered."""
        if not any(entry.model == COMFYUI_MODEL for entry in await self._running()):
            return False  # The question would start it.
        try:
            return (await self.get("/comfyui/prompt", comfyui.Prompt)).exec_info.queue_remaining > 0
        except CallError:
            return None

    async def _first_event(self, kind: str, shape: type[T], headers: Headers | None = None) -> T | None:
        """Reads its event stream, which begins with the present state, up to the first message of this kind."""
        line = re.compile(rb'^data: ?(\{.{0,2000}?"type": ?"%s".*)\n' % kind.encode(), re.MULTILINE)
        found = line.search((await self.request("GET", "/api/events", headers=headers, until=line)).body)
        if not found:
            return None
        try:
            return msgspec.json.decode(msgspec.json.decode(found[1], type=Message).data, type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None


def _listed(entry: Entry) -> Listed:
    is_starting = entry.state == "starting"
    return Listed(entry.model, busy=None, loading=is_starting, loads=int(not is_starting), port=port_of(entry.proxy))


def _names_of(models: list[Listed]) -> set[str]:
    return {name for model in models for name in (model.name, *model.aliases)}
