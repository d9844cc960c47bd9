"""llama.cpp's router. An unload cuts a running request, so it is asked about busy just before one."""

import re
from itertools import pairwise
from urllib.parse import urlencode
from zlib import crc32

from msgspec import Struct, field

from vrammon.plumbing.errors import CallError
from vrammon.servers import gguf
from vrammon.servers.calls import Call, Headers
from vrammon.servers.http_adapter import UNLOAD_TIMEOUT_S, Bytes, HttpAdapter, Name
from vrammon.values.models import Abilities, Listed, Load, Placement, ServerSettings, Use, Wanted

NOT_A_ROUTER = "this is not llama.cpp's router; start llama-server without -m, or use kind: command"
FITTED_CONTEXT = 4096  # what --fit cuts an unset context down to, before it moves layers to the CPU
# Any other route may be a new one, so its request counts as in flight, but it is likelier to end in a 404.
KNOWN_ROUTES = re.compile(
    r"(/v1)?/(chat/completions|completions?|responses|messages|infill|embeddings?|rerank(ing)?|audio|(de)?tokenize"
    r"|apply-template|lora-adapters|slots|props|metrics|models/load|api/chat)(/.*)?"
)
LAYERS = ("--n-gpu-layers", "--gpu-layers", "-ngl")
SPLITTING = frozenset(
    ("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe", "--override-tensor", "-ot", "--no-kv-offload", "-nkvo", "--rpc")
)


class ModelStatus(Struct):
    value: str
    args: list[str] = field(default_factory=list)
    failed: bool = False

    def option(self, *names: str) -> str:
        return next((value for name, value in pairwise(self.args) if name in names), "")

    def number(self, *names: str) -> int | None:
        text = self.option(*names)
        return int(text) if text.isascii() and text.isdecimal() and len(text) <= 9 else None

    @property
    def device(self) -> Placement:
        return "cpu" if self.number(*LAYERS) == 0 or self.option("--device", "-dev") == "none" else "gpu"

    @property
    def variant(self) -> str:
        """Its arguments may hold a key, and its port changes with every load."""
        kept = (word for before, word in pairwise(["", *self.args]) if before not in ("--port", "--api-key"))
        return f"{crc32(' '.join(kept).encode(errors='replace')):08x}"


class Meta(Struct):
    size: Bytes | None = None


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


class Slot(Struct):
    is_processing: bool


class LlamaCpp(HttpAdapter):
    kind, port, programs = "llama.cpp", 8080, ("llama-server",)
    abilities = Abilities(asks_busy=True, lists_weights=True, remembers_use=True)
    # Every route that is passed to a child loads it, even /tokenize.
    loading_routes = r"POST /(?!models(/unload)?$).*|GET /(props|slots|metrics|lora-adapters)"
    failed_load_signs = (b"failed to load",)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._ran: set[str] = set()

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
            entry.id: status.option("--port")
            for entry, status in entries
            if status.failed and entry.id not in self._ran
        }
        return [
            Listed(
                entry.id,
                size=entry.meta.size if entry.meta else None,
                busy=None,
                aliases=entry.aliases,
                loading=status.value == "loading",
                loads=int(status.value == "loaded"),
                port=status.number("--port"),
                device=status.device,
                variant=status.variant,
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

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        from vrammon.plumbing.threads import off_loop

        if not KNOWN_ROUTES.fullmatch(use.path):
            return None
        props = await self.request("GET", "/props", headers=headers)  # /models would answer without a key
        autoload = props.status == 404 or self.decode("/props", props, Props).models_autoload
        for entry, status in await self._entries(headers):
            if use.model in (entry.id, *entry.aliases):
                if status.value == "unloaded" and not (autoload if use.autoload is None else use.autoload):
                    return None
                if status.value == "sleeping" and use.path == "/props":  # the one route that does not wake it
                    return None
                file = await off_loop(gguf.read_file)(status.option("--model", "-m"))
                estimate, is_split = file and _estimate(*file, status), bool(file and _is_split(file[1], status))
                return Load(entry.id, estimate, status.variant, status.device, entry.aliases, is_split)
        return None

    async def _entries(self, headers: Headers | None = None) -> list[tuple[Entry, ModelStatus]]:
        entries = (await self.get("/models", Models, headers)).data
        if not all(entry.status for entry in entries):
            raise CallError(NOT_A_ROUTER)
        return [(entry, entry.status) for entry in entries if entry.status]


def _is_split(metadata: gguf.Metadata, status: ModelStatus) -> bool:
    layers = status.number(*LAYERS)
    return not SPLITTING.isdisjoint(status.args) or (layers is not None and layers < gguf.layers(metadata))


def _estimate(weights_bytes: int, metadata: gguf.Metadata, status: ModelStatus) -> int:
    unset = gguf.trained_context(metadata) if status.option("--fit", "-fit") == "off" else FITTED_CONTEXT
    context = status.number("--ctx-size", "-c")
    return weights_bytes + gguf.cache_bytes(metadata, unset if context is None else context or 2**32)  # 0: as trained
