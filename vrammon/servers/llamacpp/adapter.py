"""Talks to llama.cpp's router. An unload cuts a running request, so it is asked about busy just before one."""

import re
import time
from urllib.parse import urlencode

from msgspec import Struct, field, structs

from vrammon.plumbing.errors import CallError
from vrammon.servers.calls import Call, Headers
from vrammon.servers.http_adapter import UNLOAD_TIMEOUT_S, Bytes, HttpAdapter, Name
from vrammon.servers.llamacpp import files, sizes
from vrammon.servers.llamacpp.arguments import Arguments
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted

NOT_A_ROUTER = "this is not llama.cpp's router; start llama-server without -m, or use kind: service"
LOAD_TIMEOUT_S = 600.0  # A large model on a slow disk takes minutes.
LOAD_POLL_S = 0.2  # /models/load answers before it loads, so the list is read until the load has ended.
# People set a context that is a multiple of this many tokens. --fit chooses such a one once in 16 loads.
ROUND_CONTEXT = 4096
# Any other route may be a new one, so its request counts as in flight, but it is likelier to end in a 404.
KNOWN_ROUTES = re.compile(
    r"(/v1)?/(chat/completions|completions?|responses|messages|infill|embeddings?|rerank(ing)?|audio|(de)?tokenize"
    r"|apply-template|lora-adapters|slots|props|metrics|models/load|api/chat)(/.*)?"
)


class ModelStatus(Struct):
    value: str
    args: list[str] = field(default_factory=list)
    failed: bool = False

    @property
    def arguments(self) -> Arguments:
        return Arguments(self.args)


class Meta(Struct):
    size: Bytes | None = None
    n_ctx: int = 0
    n_ctx_train: int = 0


class Entry(Struct):
    id: Name
    aliases: tuple[str, ...] = ()
    status: ModelStatus | None = None
    meta: Meta | None = None


class Models(Struct):
    data: list[Entry]


class Props(Struct):
    role: str = ""
    models_autoload: bool = True
    max_instances: int = 0  # Its --models-max, where 0 means no limit.


class Slot(Struct):
    is_processing: bool


class LlamaCpp(HttpAdapter):
    kind, port, programs = "llama.cpp", files.DEFAULT_PORT, ("llama-server",)
    abilities = Abilities(
        asks_busy=True,
        lists_weights=True,
        remembers_use=True,
        loadable=True,
        spills=True,
        hides_spills=True,
        reserve=sizes.FIT_TARGET_BYTES,
        gpu_choice="split",
        drops="count",
    )
    # Every route that is passed to a child loads it, even /tokenize.
    loading_routes = r"POST /(?!models(/unload)?$).*|GET /(props|slots|metrics|lora-adapters)"
    failed_load_signs = (b"failed to load",)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._ran: set[str] = set()
        self._sees_environment = True
        self._hidden_context: int | None = None  # What LLAMA_ARG_CTX_SIZE seems to be, if it cannot be read.

    async def recognise(self) -> None:
        props = await self.get_if_there("/props", Props)  # it names no model, so it loads none
        if props and props.role != "router":
            raise CallError(NOT_A_ROUTER)

    async def listing(self, wanted: Wanted) -> list[Listed]:
        entries = await self._entries()
        # A child that is killed after an unload is marked as failed too.
        self._ran = {
            entry.id
            for entry, status in entries
            if status.value == "loaded" or (status.failed and entry.id in self._ran)
        }
        self.failed_loads = {
            entry.id: status.arguments.text("PORT")
            for entry, status in entries
            if status.failed and entry.id not in self._ran
        }
        inelastic = self._find_hidden_context(entries)
        return [
            Listed(
                entry.id,
                size=entry.meta.size if entry.meta else None,
                busy=None,
                aliases=entry.aliases,
                loading=status.value == "loading",
                loads=int(status.value == "loaded"),
                port=status.arguments.number("PORT"),
                device=status.arguments.device,
                variant=status.arguments.variant,
                is_inelastic=entry.id in inelastic,
            )
            for entry, status in entries
            if status.value in ("loaded", "loading")  # one that sleeps has given its memory back
        ]

    async def is_busy(self, name: str) -> bool | None:
        # /slots wakes a sleeping model and keeps an idle one awake; without autoload=false it even loads one.
        if not any(entry.id == name and status.value == "loaded" for entry, status in await self._entries()):
            return False
        reply = await self.request("GET", "/slots?" + urlencode({"model": name, "autoload": "false"}))
        if reply.status == 400:  # it has just gone
            return False
        slots = [] if reply.status in (404, 501) else self.decode("/slots", reply, list[Slot])
        return any(slot.is_processing for slot in slots) if slots else None

    async def unload(self, name: str) -> None:
        reply = await self.request("POST", "/models/unload", {"model": name}, UNLOAD_TIMEOUT_S)
        if reply.status != 400:  # it is not running, or not there any more
            self.check("/models/unload", reply)

    async def catalogue(self) -> list[str]:
        return [name for entry, _ in await self._entries() for name in (entry.id, *entry.aliases)]

    def use_of(self, call: Call) -> Use | None:
        use, autoload = super().use_of(call), call.query.get("autoload")
        may_load = True if call.path == "/models/load" else autoload in ("true", "1") if autoload else None
        is_a_look = call.path == "/props" and may_load is False
        return Use(use.model, autoload=may_load, path=call.path) if use and not is_a_look else None

    def use_by_name(self, name: str) -> Use:
        return Use(name, autoload=True, path="/models/load")

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        from vrammon.plumbing.threads import off_loop

        if not KNOWN_ROUTES.fullmatch(use.path):
            return None
        reply = await self.request("GET", "/props", headers=headers)  # /models would answer without a key.
        props = Props() if reply.status == 404 else self.decode("/props", reply, Props)
        found = await self._find(use.model, headers)
        if found is None:
            return None
        entry, status = found
        may_load = props.models_autoload if use.autoload is None else use.autoload
        if status.value == "unloaded" and not may_load:
            return None
        if status.value == "sleeping" and use.path == "/props":  # This is the one route that does not wake it.
            return None
        load = await off_loop(self._describe)(entry.id, status.args)
        if status.value == "sleeping":
            # Its process has kept the runtime's context, so waking takes less than a load.
            load = structs.replace(load, variant=f"{load.variant} waking", is_listed_early=True)
        return structs.replace(load, aliases=entry.aliases, max_models=props.max_instances or None)

    async def load(self, use: Use) -> None:
        import asyncio

        deadline = time.monotonic() + LOAD_TIMEOUT_S
        name, state = await self._state_of(use.model)
        if state == "sleeping":
            # /models/load takes a sleeping model for a running one. This wakes it, and answers when it is awake.
            self.check("/tokenize", await self.request("POST", "/tokenize", {"model": name}, LOAD_TIMEOUT_S))
            return
        if state == "unloaded":
            reply = await self.request("POST", "/models/load", {"model": name}, LOAD_TIMEOUT_S)
            if reply.status != 400:  # With 400, another client has just begun to load it.
                self.check("/models/load", reply)
        while (state := (await self._state_of(name))[1]) != "loaded":
            if state == "unloaded":
                raise CallError("the model failed to load; llama.cpp's log says why")
            if time.monotonic() > deadline:
                raise CallError(f"the model is still loading after {LOAD_TIMEOUT_S:g} s")
            await asyncio.sleep(LOAD_POLL_S)

    def _describe(self, name: str, words: list[str]) -> Load:
        """Reads the router's environment and the model's files. This blocks."""
        router = None if self.is_remote else files.find_router(self.traits.port)
        self._sees_environment = router is not None
        guessed = {"LLAMA_ARG_CTX_SIZE": str(self._hidden_context or "")}
        arguments = Arguments(words, router.environment if router else guessed)
        return sizes.describe(name, arguments, None if self.is_remote else files.read_files(arguments, router))

    def _find_hidden_context(self, entries: list[tuple[Entry, ModelStatus]]) -> set[str]:
        """Returns the loaded models whose context seems to come from an environment that cannot be read."""
        names = set()
        for entry, status in entries:
            meta = entry.meta
            if self._sees_environment or meta is None or status.arguments.number("CTX_SIZE") is not None:
                continue
            # The least and the most that --fit would choose tell nothing.
            if not sizes.FIT_CONTEXT < meta.n_ctx < meta.n_ctx_train:
                continue
            self._hidden_context = None if meta.n_ctx % ROUND_CONTEXT else meta.n_ctx
            if self._hidden_context:
                names.add(entry.id)
        return names

    async def _state_of(self, name: str) -> tuple[str, str]:
        """Returns the name under which a model is listed, and its state."""
        found = await self._find(name)
        if found is None:
            raise CallError("it has no such model")
        return found[0].id, found[1].value

    async def _find(self, name: str, headers: Headers | None = None) -> tuple[Entry, ModelStatus] | None:
        entries = await self._entries(headers)
        return next(((entry, status) for entry, status in entries if name in (entry.id, *entry.aliases)), None)

    async def _entries(self, headers: Headers | None = None) -> list[tuple[Entry, ModelStatus]]:
        entries = (await self.get("/models", Models, headers)).data
        if not all(entry.status for entry in entries):
            raise CallError(NOT_A_ROUTER)
        return [(entry, entry.status) for entry in entries if entry.status]
