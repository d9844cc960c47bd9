"""Ollama. Its list has no busy flag and no last use, but `expires_at` moves when a request ends."""

import re
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from msgspec import Struct

from vrammon.plumbing.errors import CallError
from vrammon.servers import gguf
from vrammon.servers.adapter import Adapter, Program
from vrammon.servers.calls import Call, Headers, ollama_error, short_fields
from vrammon.servers.http_adapter import UNLOAD_TIMEOUT_S, Bytes, HttpAdapter, Name, version_of
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted
from vrammon.values.text import GIB

FIRST_VERSION_THAT_UNLOADS = (0, 3, 11)  # before it, the same request loads the model
IMITATIONS = (
    ("/api/v1/health", b'"all_models_loaded"', "this is Lemonade, which imitates Ollama; use kind: lemonade"),
    ("/system", b'"loaded_models"', "this is LocalAI, which imitates Ollama and would not unload; use kind: command"),
)
RELOADING_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "num_thread", "use_mmap", "main_gpu", "draft_num_predict")
DEFAULT_CONTEXTS = ((47 * GIB, 262_144), (23 * GIB, 32_768), (0, 4096))  # from this much GPU memory


class Entry(Struct):
    name: Name
    size: Bytes | None = None
    size_vram: Bytes | None = None
    digest: str = ""
    expires_at: datetime | None = None
    context_length: int | None = None
    remote_host: str = ""


class Models(Struct):
    models: list[Entry] | None


class Version(Struct):
    version: str


class Shown(Struct):
    modelfile: str = ""
    parameters: str = ""
    model_info: dict[str, Any] | None = None
    remote_host: str = ""

    @property
    def weights(self) -> str | None:
        blob = re.search(r"^FROM .*/(sha256-[0-9a-f]{64})$", self.modelfile, re.MULTILINE)
        return blob[1] if blob else None


class Done(Struct):
    done_reason: str = "unload"


class Known(Struct):
    """What has been learnt of a loaded model."""

    shape: object = None  # a request for a longer context reloads it, perhaps between two lists
    loads: int = 0
    expires_at: datetime | None = None
    deadline: float = float("inf")  # the same on the monotonic clock, which is the one that Ollama's timer follows
    names: list[str] | None = None  # None until its copies have been looked for
    names_cause: str | None = None
    pins: tuple[str, ...] = ()  # that `names` was searched with


class Ollama(HttpAdapter):
    kind, port, programs = "ollama", 11434, ("ollama",)
    abilities = Abilities(drains=True, hides_loading=True, remembers_use=True, drops="memory", spills=True)
    loading_routes = (
        r"POST /(api/(generate|chat|embed|embeddings)"
        r"|v1/(chat/completions|completions|embeddings|responses|messages|audio/transcriptions|images/.+))"
    )
    body_fields = short_fields("model", "options", "keep_alive", "prompt", "messages", "tools")
    failed_load_signs = (
        *(b"requires more system memory", b"memory layout cannot be allocated"),
        *(b"out-of-memory during startup", b"process has terminated"),
    )
    port_setting = "OLLAMA_HOST={address}"
    error_body = staticmethod(ollama_error)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._obstacle: str | None = None
        self._known: dict[str, Known] = {}
        self._weights: dict[tuple[str, str], str | None] = {}  # by name and digest
        self._loaded: list[Entry] = []

    @classmethod
    def runs_as(cls, program: Program) -> bool:
        is_client = len(program.argv) > 1 and program.argv[1] not in ("", "serve", "start", "runner")
        return super().runs_as(program) and not is_client

    def succeed(self, earlier: Adapter) -> None:
        if isinstance(earlier, Ollama):
            self._known = earlier._known

    async def recognise(self) -> None:
        for path, mark, problem in IMITATIONS:
            if mark in (await self.request("GET", path)).body:
                raise CallError(problem)
        answer = await self.get_if_there("/api/version", Version)
        too_old = answer and (0, 0, 0) < version_of(answer.version) < FIRST_VERSION_THAT_UNLOADS  # 0.0.0: from source
        self._obstacle = "this Ollama is older than 0.3.11, and cannot unload on request" if too_old else None

    async def listing(self, wanted: Wanted) -> list[Listed]:
        reply = await self.request("GET", "/api/ps")
        entries = self._loaded = self.decode("/api/ps", reply, Models).models or []
        if any(entry.size == 0 and not _is_in_the_cloud(entry.name, entry.remote_host) for entry in entries):
            raise CallError("it lists a model of no size, as Lemonade and LocalAI do when they imitate Ollama")
        known = self._known = {entry.name: self._known.get(entry.name) or Known() for entry in entries}
        for entry in entries:
            _follow(known[entry.name], entry, reply.date)
        unnamed = any(each.names is None or each.pins != wanted.pins.patterns for each in known.values())
        if unnamed or (entries and wanted.anew and wanted.pins):
            await self._learn_names(wanted)
        for entry in entries if wanted.processes else ():  # a runner's command line names its weights
            with suppress(CallError):
                await self._weights_of(entry)
        return [self._listed(entry, known[entry.name]) for entry in entries]

    async def unload(self, name: str) -> None:
        # Without keep_alive, this very request loads the model.
        body = {"model": name, "keep_alive": 0, "stream": False}
        reply = await self.request("POST", "/api/generate", body, UNLOAD_TIMEOUT_S)
        if self.decode("/api/generate", reply, Done).done_reason != "unload":
            raise CallError("it did not take the request as an unload")

    async def catalogue(self) -> list[str]:
        return list(_spellings([tag.name for tag in (await self.get("/api/tags", Models)).models or []]))

    def use_of(self, call: Call) -> Use | None:
        call = call._replace(fields={name.lower(): value for name, value in call.fields.items()})
        name, is_native = call.field("model", str), call.path.startswith("/api/")
        if not name or _is_in_the_cloud(name) or is_unload(call):
            return None
        options = (call.field("options", dict) if is_native else None) or {}
        reloading = (f"{option}={options[option]}" for option in RELOADING_OPTIONS if options.get(option) is not None)
        return Use(_full_name(name), " ".join(reloading))

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        reply = await self.request("POST", "/api/show", {"model": use.model}, headers=headers)
        shown, tags, sharing = self.decode("/api/show", reply, Shown), [], []
        with suppress(CallError):  # it will load, even if its size cannot be had
            tags = (await self.get("/api/tags", Models, headers)).models or []
            sharing = [each for each in self._loaded if shown.weights and await self._weights_of(each) == shown.weights]
        tag = next((tag for tag in tags if _full_name(tag.name) == use.model), Entry(use.model))
        settings = dict(re.findall(r"(\w+)[ =]+(-?[0-9]{1,9})\b", f"{shown.parameters}\n{use.options}"))
        context = int(settings.get("num_ctx", 0)) or next(
            each for least, each in DEFAULT_CONTEXTS if gpu_bytes >= least
        )
        # Models with the same weights share one runner, which is started anew for another context.
        capped = min(context, gguf.trained_context(shown.model_info or {}) or context)
        reloads = bool(sharing) and "num_ctx" in settings and sharing[0].context_length not in (None, capped)
        return Load(
            sharing[0].name if sharing and not reloads else tag.name,
            tag.size and tag.size + gguf.cache_bytes(shown.model_info or {}, context),
            variant=f"{shown.weights or tag.digest} {context} {use.options}",
            device="elsewhere" if shown.remote_host else "cpu" if settings.get("num_gpu") == "0" else "gpu",
            aliases=_spellings([tag.name]),
            replaces=sharing[0].name if reloads else None,
        )

    async def _learn_names(self, wanted: Wanted) -> None:
        """A model is listed under the name that loaded it. A pin may name a copy, or a model made from it."""
        loaded = [(entry, self._known[entry.name]) for entry in self._loaded]
        try:
            tags = (await self.get_if_there("/api/tags", Models) or Models([])).models or []
            pinned = [tag for tag in tags if wanted.pins.first(_spellings([tag.name])) is not None]
            for entry, known in loaded:
                names = [tag.name for tag in tags if tag.digest and tag.digest == entry.digest]
                for tag in pinned if wanted.pins.first(_spellings([entry.name, *names])) is None else ():
                    if (weights := await self._weights_of(tag)) and weights == await self._weights_of(entry):
                        names.append(tag.name)
                known.names, known.names_cause, known.pins = names, None, wanted.pins.patterns
        except CallError as error:
            for _, known in loaded:
                known.names, known.names_cause = None, str(error)

    async def _weights_of(self, entry: Entry) -> str | None:
        if (entry.name, entry.digest) not in self._weights:
            reply = await self.request("POST", "/api/show", {"model": entry.name})
            deleted = reply.status == 404
            self._weights[entry.name, entry.digest] = (
                None if deleted else self.decode("/api/show", reply, Shown).weights
            )
        return self._weights[entry.name, entry.digest]

    def _listed(self, entry: Entry, known: Known) -> Listed:
        in_cloud = _is_in_the_cloud(entry.name, entry.remote_host)
        return Listed(
            entry.name,
            size=entry.size if entry.size_vram == 0 else entry.size_vram,
            on_cpu=None if entry.size is None or entry.size_vram is None else max(0, entry.size - entry.size_vram),
            device="elsewhere" if in_cloud else "cpu" if entry.size_vram == 0 else "gpu",
            # An idle model is dropped when it expires. A date still to come proves nothing.
            busy=True if known.deadline < time.monotonic() else None,
            activity=_unix_time(entry.expires_at),
            loads=known.loads,
            aliases=_spellings([entry.name, *(known.names or ())]),
            aliases_unknown=known.names_cause,
            weights=self._weights.get((entry.name, entry.digest)),
            variant=None,
            options=f"num_ctx={entry.context_length}",
            obstacle=self._obstacle,
        )


def is_unload(call: Call) -> bool:
    is_zero = re.fullmatch(rb'\s*"?0+(\.0*)?[a-z]*"?\s*', call.fields.get("keep_alive", b"no"))
    prompts = (call.fields.get(name, b"").strip(b' \t\r\n"[]') for name in ("prompt", "messages"))
    is_empty = all(prompt in (b"", b"null") for prompt in prompts)
    return call.path in ("/api/generate", "/api/chat") and bool(is_zero) and is_empty


def _follow(known: Known, entry: Entry, date: str) -> None:
    shape = entry.digest, entry.size, entry.size_vram, entry.context_length
    known.shape, known.loads = shape, known.loads + (shape != known.shape)
    if entry.expires_at != known.expires_at:
        expires, known.expires_at = _unix_time(entry.expires_at), entry.expires_at
        known.deadline = float("inf") if expires is None else time.monotonic() + expires - _servers_time(date)


def _servers_time(date: str) -> float:
    """By its own clock, which may not be this one. The header has whole seconds."""
    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(date).timestamp() + 1
    except ValueError:
        return time.time()


def _unix_time(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment and moment.year > 1 else None


def _is_in_the_cloud(name: str, remote_host: str = "") -> bool:
    return bool(remote_host) or name.lower().endswith((":cloud", "-cloud"))


def _full_name(name: str) -> str:
    short = name.lower().removesuffix(":local").removeprefix("registry.ollama.ai/").removeprefix("library/")
    return short if ":" in short.rpartition("/")[2] else f"{short}:latest"


def _spellings(names: list[str]) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(each for name in names for each in (name, name.removesuffix(":latest"), _full_name(name)))
    )
