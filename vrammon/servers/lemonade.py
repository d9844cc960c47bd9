"""Lemonade Server. It ignores its own pins on unload, and takes a request without a name as "unload everything"."""

import time
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, Struct

from vrammon.plumbing.errors import CallError
from vrammon.servers.calls import Call, Headers, ollama_error, short_fields
from vrammon.servers.http_adapter import HttpAdapter, Name, port_of
from vrammon.servers.ollama import is_unload
from vrammon.values.models import Abilities, Listed, Load, Placement, Use, Wanted
from vrammon.values.text import GIB

UNLOAD_TIMEOUT_S = 30.0  # it answers when the model has gone
OFF_THE_GPU = ("cloud", "flm", "ryzenai-llm")  # recipes


class Entry(Struct):
    model_name: Name
    device: str = "gpu"
    recipe: str = ""
    backend_url: str = ""
    pid: int | None = None
    status: str | None = None
    loaded: bool = True
    pinned: bool = False
    is_busy: bool | None = None
    is_streaming: bool = False
    last_use: float | None = None


class Health(Struct):
    all_models_loaded: list[Entry]


class Offered(Struct):
    id: Name
    recipe: str = ""
    size: Annotated[float, Meta(ge=0, le=1e6)] | None = None  # GB


class Catalogue(Struct):
    data: list[Offered]


class Lemonade(HttpAdapter):
    kind, port, programs = "lemonade", 13305, ("lemond", "lemonade-server", "lemonade-router")
    abilities = Abilities(drains=True, hides_loading=True, remembers_use=True)
    loading_routes = (
        r"POST /(api/)?v[01]/(load|chat/completions|completions|responses|messages|embeddings|rerank(ing)?|classify"
        r"|jobs|(audio|images|3d)/.+)|POST /api/(chat|generate|embed|embeddings)"
    )
    body_fields = short_fields("model", "model_name", "ctx_size", "keep_alive", "prompt", "messages")
    failed_load_signs = (b"model_load_error",)
    error_body = staticmethod(ollama_error)

    async def listing(self, wanted: Wanted) -> list[Listed]:
        entries = (await self.get("/api/v1/health", Health)).all_models_loaded
        return [_listed(entry) for entry in entries if entry.loaded and entry.status != "unloaded"]

    async def unload(self, name: str) -> None:
        if not name.strip():
            raise CallError("a blank name would unload every model")
        reply = await self.request("POST", "/api/v1/unload", {"model_name": name}, UNLOAD_TIMEOUT_S)
        if b"not loaded" not in reply.body:
            self.check("/api/v1/unload", reply)

    async def catalogue(self) -> list[str]:
        return [model.id for model in (await self.get("/api/v1/models", Catalogue)).data]

    def use_of(self, call: Call) -> Use | None:
        is_load = call.path.endswith("/load")  # only this route reloads a model for another context
        name, context = call.field("model_name" if is_load else "model", str), call.field("ctx_size", int)
        if not name or is_unload(call):
            return None
        return Use(name.removesuffix(":latest"), f"ctx_size={context}" if is_load and context else None)

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        catalogue = await self.get("/api/v1/models?show_all=true", Catalogue, headers)
        model = next((each for each in catalogue.data if each.id == use.model), None)
        model = model or await self.get(f"/api/v1/models/{quote(use.model, safe='')}", Offered, headers)  # an alias
        # It sizes the context from what is free, so the weights are all that it needs.
        estimate = int(model.size * GIB) if model.size else None
        return Load(model.id, estimate, use.options or "", "elsewhere" if model.recipe in OFF_THE_GPU else "gpu")


def _listed(entry: Entry) -> Listed:
    # Its docs call last_use a Unix time; its source gives milliseconds of the monotonic clock.
    last_used = entry.last_use / 1000 if entry.last_use else None
    busy = entry.is_busy or entry.is_streaming or entry.status in ("in_use", "downsizing", "evicting")
    return Listed(
        entry.model_name,
        busy=bool(busy) if entry.status or entry.is_busy is not None else None,
        last_used=last_used if last_used and last_used <= time.monotonic() else None,
        activity=entry.last_use,
        pinned=entry.pinned,
        pid=entry.pid or None,
        port=port_of(entry.backend_url),
        device=_device(entry),
    )


def _device(entry: Entry) -> Placement:
    if entry.recipe == "cloud":
        return "elsewhere"
    return "gpu" if "gpu" in entry.device.split("|") else "cpu" if entry.device == "cpu" else "elsewhere"
