"""Lemonade Server. It ignores its own pins on unload, and takes a request without a name as "unload everything"."""

import time
from typing import ClassVar
from urllib.parse import quote

from msgspec import Struct, field

from vrammon.plumbing.errors import CallError
from vrammon.servers.aliases import AliasCache, AliasesByModel
from vrammon.servers.calls import Call, Headers, WantedFields, ollama_error, short_fields
from vrammon.servers.http_adapter import LOAD_TIMEOUT_S, HttpAdapter, Name, port_of
from vrammon.servers.lemonade_catalogue import Catalogue, Offered
from vrammon.servers.ollama import is_unload
from vrammon.values.models import Abilities, Listed, Load, Placement, ServerSettings, Use, Wanted
from vrammon.values.text import MIB

UNLOAD_TIMEOUT_S = 30.0  # It answers when the model has gone.
TOOL_CALL_BYTES = 2 * MIB  # An MCP call has the model's name beside the whole conversation.
CONTEXT_OPTION = "ctx_size="
BASE = "/(api/)?v[01]"


class Entry(Struct):
    model_name: Name
    type: str = "llm"
    residency_class: str = "standard"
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
    max_models: dict[str, int] = {}  # For each type of model. -1 means no limit.

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self.all_models_loaded if entry.loaded and entry.status != "unloaded"]

    @property
    def names(self) -> set[str]:
        return {entry.model_name for entry in self.entries}

    def rivals_of(self, model: Offered) -> list[Entry]:
        """Returns the models of which one must go before this one may load, least recently used first."""
        limit = self.max_models.get(model.type, -1)
        if limit < 1 or model.recipe == "cloud" or model.id in self.names:
            return []
        counted = [entry for entry in self.entries if entry.residency_class == "standard" and entry.recipe != "cloud"]
        same_type = [entry for entry in counted if entry.type == model.type]
        if len(same_type) < limit:
            return []
        return sorted(same_type, key=lambda entry: entry.last_use or 0)


class ToolArguments(Struct):
    model: str = ""


class ToolCall(Struct):
    arguments: ToolArguments = field(default_factory=ToolArguments)


class Lemonade(HttpAdapter):
    kind = "lemonade"
    port = 13305
    programs = ("lemond", "lemonade-server", "lemonade-router")
    # Its limit counts each type of model apart, which `Load.replaces` expresses and `drops` cannot.
    abilities = Abilities(drains=True, hides_loading=True, remembers_use=True, loadable=True)
    loading_routes = (
        rf"POST {BASE}/(load|chat/completions|completions|responses|messages|embeddings|rerank(ing)?|classify"
        r"|jobs|(audio|images|3d)/.+)|POST /api/(chat|generate|embed|embeddings)|POST /mcp"
    )
    model_routes = rf"POST {BASE}/(tokenize|slots/.+)"
    status_sockets = r".*/logs/stream"
    body_fields: ClassVar[WantedFields] = {
        **short_fields("model", "model_name", "ctx_size", "keep_alive", "prompt", "messages"),
        "params": TOOL_CALL_BYTES,
    }
    failed_load_signs = (b"model_load_error",)
    error_body = staticmethod(ollama_error)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._aliases = AliasCache(self._aliases_of)

    async def listing(self, wanted: Wanted) -> list[Listed]:
        entries = (await self.get("/api/v1/health", Health)).entries
        return await self._aliases.add_to([_listed(entry) for entry in entries], wanted)

    async def unload(self, name: str) -> None:
        if not name.strip():
            raise CallError("a blank name would unload every model")
        reply = await self.request("POST", "/api/v1/unload", {"model_name": name}, UNLOAD_TIMEOUT_S)
        if b"not loaded" not in reply.body:
            self.check("/api/v1/unload", reply)

    async def load(self, use: Use) -> None:
        body: dict[str, object] = {"model_name": use.model}
        if use.options:
            body["ctx_size"] = int(use.options.removeprefix(CONTEXT_OPTION))
        reply = await self.request("POST", "/api/v1/load", body, LOAD_TIMEOUT_S)
        if reply.status == 404:
            raise CallError("it has no such model")
        self.check("/api/v1/load", reply)

    async def catalogue(self) -> list[str]:
        return [model.id for model in (await self.get("/api/v1/models", Catalogue)).data]

    def use_by_name(self, name: str) -> Use:
        return Use(name.removesuffix(":latest"))

    def use_of(self, call: Call) -> Use | None:
        name = _model_named_in(call)
        if not name or is_unload(call):
            return None
        use = self.use_by_name(name)
        context = call.field("ctx_size", int)
        if context and call.path.endswith("/load"):  # Only this route reloads a model for another context.
            return Use(use.model, f"{CONTEXT_OPTION}{context}")
        return use

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        catalogue = await self.get("/api/v1/models?show_all=true", Catalogue, headers)
        health = await self.get("/api/v1/health", Health, headers)
        # It also accepts spellings that the catalogue does not have.
        named = catalogue.find(use.model) or await self.get(f"/api/v1/models/{quote(use.model, '')}", Offered, headers)
        model = catalogue.target_of(named, health.names)
        components = [each for each in map(catalogue.find, model.components) if each]
        if not components:
            return _load_of([model], health, use.options)
        if model.recipe == "collection.router":
            return _load_of([_likeliest(components, health)], health, None)
        return _load_of(components, health, None)

    async def _aliases_of(self, models: frozenset[str]) -> AliasesByModel:
        catalogue = await self.get("/api/v1/models", Catalogue)
        return {name: catalogue.aliases_of(name, models) for name in models}


def _model_named_in(call: Call) -> str | None:
    if call.path == "/mcp":
        return (call.field("params", ToolCall) or ToolCall()).arguments.model
    if call.path.endswith("/load"):
        return call.field("model_name", str)
    return call.field("model", str)


def _load_of(models: list[Offered], health: Health, options: str | None) -> Load | None:
    """Describes the load of one model or of a collection's components. Returns None if Lemonade would refuse it."""
    on_gpu = [model for model in models if model.device == "gpu"]
    absent = [model for model in on_gpu if model.id not in health.names]
    main = (absent or on_gpu or models)[0]
    rivals = health.rivals_of(main)
    unpinned = [entry.model_name for entry in rivals if not entry.pinned]
    if rivals and not unpinned:
        return None  # It answers 409.
    # The context comes on top, but the catalogue says nothing from which to estimate it.
    weights = [model.weights_bytes for model in absent or [main]]
    return Load(
        main.id,
        estimate=None if None in weights else sum(filter(None, weights)),
        variant=options or "",
        device=main.device,
        replaces=next(iter(unpinned), None),
        companions=tuple(model.id for model in models if model is not main),
        is_elastic=main.sizes_its_context and not options,
    )


def _likeliest(candidates: list[Offered], health: Health) -> Offered:
    """Guesses a router's choice, which depends on the prompt: a candidate that is loaded, or else the largest."""
    in_use = {entry.model_name for entry in health.entries if entry.residency_class == "standard"}
    return max(candidates, key=lambda model: (model.id in in_use, model.device == "gpu", model.size or 0))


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
