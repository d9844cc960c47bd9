"""LM Studio 0.4 and later, by its documentation. It shows neither busy nor use, and answers 200 on unknown routes."""

import re

import msgspec
from msgspec import Struct, field

from vrammon.plumbing.errors import CallError
from vrammon.servers.calls import Call, Headers, short_fields
from vrammon.servers.http_adapter import LOAD_TIMEOUT_S, Bytes, HttpAdapter, Name
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted

UNLOAD_TIMEOUT_S = 30.0
LOAD = "/api/v1/models/load"
SDK_LOAD = "getOrLoad"  # Like `LOAD` it is no just-in-time load, but it reuses an instance.
CONTEXT_OPTION = "context_length="
INFERENCE = r"POST /((v1|api/v0)/(chat/completions|completions|embeddings|responses|messages)|api/v1/chat)"
MAX_LOAD_MESSAGE_BYTES = 64 * 1024  # A longer message of the SDK holds a conversation, and is not decoded.


class Instance(Struct):
    id: Name


class Entry(Struct):
    key: Name
    loaded_instances: list[Instance]
    type: str = "llm"
    size_bytes: Bytes | None = None  # Of the selected variant.
    variants: list[str] = []  # Each reads KEY@QUANTISATION.
    selected_variant: str | None = None

    @property
    def instance_ids(self) -> list[str]:
        return [instance.id for instance in self.loaded_instances]

    def is_other_variant(self, name: str) -> bool:
        return name in self.variants and name != self.selected_variant


class Models(Struct):
    models: list[Entry]

    def find(self, name: str) -> tuple[Entry, str] | None:
        """Returns the model that has this key, variant or instance, and the name as LM Studio spells it."""
        for entry in self.models:
            for known in (*entry.instance_ids, entry.key, *entry.variants):
                if known.casefold() == name.casefold():
                    return entry, known
        return None


class Confirmation(Struct):
    instance_id: str


class ChannelParameter(Struct):
    model_key: str | None = field(name="modelKey", default=None)
    identifier: str | None = None


class ChannelCreation(Struct):
    """A message with which its SDK begins a load or a prediction."""

    endpoint: str
    parameter: ChannelParameter = field(name="creationParameter")


class LmStudio(HttpAdapter):
    kind = "lmstudio"
    port = 1234
    programs = ("llmster", "lm-studio")
    # Its API shows neither its choice of GPUs nor whether Auto-Evict is on.
    abilities = Abilities(lists_weights=True, remembers_use=True, loadable=True, drops="groups")
    hides_busy = True
    loading_routes = rf"{INFERENCE}|POST {LOAD}"
    model_routes = INFERENCE  # Without a model's name, a loaded one answers.
    status_sockets = r"/(?!(llm|embedding)/?$).*"
    status_messages = re.compile(
        rb'"type": ?"(rpcResult|rpcError|keepAlive|signal)|^\{"success"|"authVersion"'
        rb'|"endpoint": ?"(listLoaded|getModelInfo|getLoadConfig|unloadModel)"'
    )
    body_fields = short_fields("model", "context_length")
    failed_load_signs = (b"Failed to load model",)
    failed_load_status = 400  # It reports a failed just-in-time load as the client's error (agent-zero#215).

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._just_in_time: set[str] = set()  # The keys that a request at the gate has loaded. No list shows this.
        self._loaded: set[str] = set()

    async def listing(self, wanted: Wanted) -> list[Listed]:
        entries = [entry for entry in (await self.get("/api/v1/models", Models)).models if entry.loaded_instances]
        loaded = {entry.key for entry in entries}
        self._just_in_time -= self._loaded - loaded
        self._loaded = loaded
        return [_listed(entry, name) for entry in entries for name in entry.instance_ids]

    async def unload(self, name: str) -> None:
        reply = await self.request("POST", "/api/v1/models/unload", {"instance_id": name}, UNLOAD_TIMEOUT_S)
        if self.decode("/api/v1/models/unload", reply, Confirmation).instance_id != name:
            raise CallError("it did not confirm the unload")

    async def load(self, use: Use) -> None:
        found = (await self.get("/api/v1/models", Models)).find(use.model)
        if found is None:
            raise CallError("it has no such model")
        entry, name = found
        if name in entry.instance_ids or (entry.loaded_instances and not entry.is_other_variant(name)):
            return  # It would load a second instance.
        body: dict[str, object] = {"model": name}
        if use.options:
            body["context_length"] = int(use.options.removeprefix(CONTEXT_OPTION))
        self._just_in_time.discard(entry.key)
        self.decode(LOAD, await self.request("POST", LOAD, body, LOAD_TIMEOUT_S), Confirmation)

    async def catalogue(self) -> list[str]:
        entries = (await self.get("/api/v1/models", Models)).models
        return [name for entry in entries for name in (entry.key, *entry.variants)]

    def use_by_name(self, name: str) -> Use:
        return Use(name, path=SDK_LOAD)

    def use_of(self, call: Call) -> Use | None:
        use = super().use_of(call)
        if use is None or call.path != LOAD:
            return use
        context = call.field("context_length", int)
        return Use(use.model, f"{CONTEXT_OPTION}{context}" if context else None, path=LOAD)

    def use_of_message(self, message: bytes) -> Use | None:
        if len(message) > MAX_LOAD_MESSAGE_BYTES:
            return None
        try:
            creation = msgspec.json.decode(message, type=ChannelCreation)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        if creation.endpoint == SDK_LOAD and creation.parameter.identifier:
            return Use(creation.parameter.identifier, path=SDK_LOAD)
        if creation.endpoint == "loadModel" and creation.parameter.model_key:
            return Use(creation.parameter.model_key, path=LOAD)
        return None

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        models = await self.get("/api/v1/models", Models, headers)
        found = models.find(use.model)
        if found is None:
            return None
        entry, name = found
        is_other_variant = entry.is_other_variant(name)
        variant = [name if is_other_variant else None, use.options]
        replaces = None
        if not entry.loaded_instances:
            replaces = self._note_load(entry, models, is_just_in_time=not use.path)
        return Load(
            name if name in entry.instance_ids else entry.key,
            estimate=None if is_other_variant else entry.size_bytes,
            variant=" ".join(filter(None, variant)),
            aliases=(name,),
            replaces=replaces,
        )

    def _note_load(self, entry: Entry, models: Models, *, is_just_in_time: bool) -> str | None:
        """Remembers how a model is loaded, and returns the instance that Auto-Evict will drop for it."""
        if not is_just_in_time or entry.type != "llm":
            self._just_in_time.discard(entry.key)
            return None
        earlier = [name for each in models.models if each.key in self._just_in_time for name in each.instance_ids]
        self._just_in_time.add(entry.key)
        if len(earlier) != 1:  # Several would show that Auto-Evict is off.
            return None
        return earlier[0]


def _listed(entry: Entry, name: str) -> Listed:
    if entry.is_other_variant(name):
        return Listed(name, busy=None, aliases=(entry.key,), variant=name)
    aliases = tuple(filter(None, (entry.key, entry.selected_variant)))
    return Listed(name, entry.size_bytes, busy=None, aliases=aliases)
