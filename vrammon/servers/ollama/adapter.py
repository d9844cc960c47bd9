"""Talks to Ollama. Its list has no busy flag and no last use, but `expires_at` moves when a request ends."""

import math
import re
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from vrammon.plumbing.errors import CallError
from vrammon.servers.adapter import Adapter, Program
from vrammon.servers.calls import Call, Headers, ollama_error, short_fields
from vrammon.servers.http_adapter import UNLOAD_TIMEOUT_S, HttpAdapter, version_of
from vrammon.servers.ollama import environment, options, requests, sizes
from vrammon.servers.ollama.environment import Environment
from vrammon.servers.ollama.names import full_name, spellings
from vrammon.servers.ollama.options import Options
from vrammon.servers.ollama.replies import Done, Entry, Models, Shown, Version
from vrammon.servers.ollama.runners import Known, Runners, unix_time
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted

FIRST_VERSION_THAT_UNLOADS = (0, 3, 11)  # Before it, the same request loads the model.
IMITATIONS = (
    ("/api/v1/health", b'"all_models_loaded"', "this is Lemonade, which imitates Ollama; use kind: lemonade"),
    ("/system", b'"loaded_models"', "this is LocalAI, which imitates Ollama and would not unload; use kind: command"),
)
LOAD_TIMEOUT_S = 600.0  # A large model on a slow disk takes minutes.
# The arrays that an estimate needs. /api/show gives them as null unless it is asked to be verbose.
LAYER_ARRAYS = ("head_count", "head_count_kv", "feed_forward_length", "sliding_window_pattern")
# A verbose reply has megabytes of vocabulary. Its keys are sorted, so those arrays come before this.
VOCABULARY = re.compile(rb'"tokenizer\.ggml\.tokens":|"tokenizer\.ggml\.merges":')


class Source(NamedTuple):
    """What a model's runner is started from."""

    weights: str | None = None
    options: Options | None = None  # Those of its Modelfile.


class Ollama(HttpAdapter):
    kind, port, programs = "ollama", environment.DEFAULT_PORT, ("ollama",)
    abilities = Abilities(
        drains=True,
        hides_loading=True,
        remembers_use=True,
        loadable=True,
        spills=True,
        reserve=sizes.MINIMUM_FREE_BYTES,
        gpu_choice="freest",
        drops="memory",
    )
    loading_routes = (
        r"POST /(api/(generate|chat|embed|embeddings)"
        r"|v1/(chat/completions|completions|embeddings|responses|messages|audio/transcriptions|images/.+))"
    )
    body_fields = short_fields("model", "options", "keep_alive", "prompt", "messages", "tools")
    failed_load_signs = (
        b"requires more system memory",
        b"memory layout cannot be allocated",
        b"failed to allocate memory",
        b"failed to commit memory",
        b"model failed to load",
        b"out-of-memory during startup",
        b"process has terminated",
    )
    port_setting = "OLLAMA_HOST={address}"
    error_body = staticmethod(ollama_error)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._obstacle: str | None = None
        self._runners = Runners()
        self._sources: dict[tuple[str, str], Source] = {}  # By name and digest.

    @classmethod
    def runs_as(cls, program: Program) -> bool:
        is_client = len(program.argv) > 1 and program.argv[1] not in ("", "serve", "start", "runner")
        return super().runs_as(program) and not is_client

    def succeed(self, earlier: Adapter) -> None:
        if isinstance(earlier, Ollama):
            self._runners = earlier._runners

    async def recognise(self) -> None:
        for path, mark, problem in IMITATIONS:
            if mark in (await self.request("GET", path)).body:
                raise CallError(problem)
        answer = await self.get_if_there("/api/version", Version)
        # A build from source calls itself 0.0.0.
        too_old = answer and (0, 0, 0) < version_of(answer.version) < FIRST_VERSION_THAT_UNLOADS
        self._obstacle = "this Ollama is older than 0.3.11, and cannot unload on request" if too_old else None

    async def listing(self, wanted: Wanted) -> list[Listed]:
        reply = await self.request("GET", "/api/ps")
        entries = self.decode("/api/ps", reply, Models).models or []
        if any(entry.size == 0 and not entry.is_in_the_cloud for entry in entries):
            raise CallError("it lists a model of no size, as Lemonade and LocalAI do when they imitate Ollama")
        self._runners.follow(entries, reply.date)
        loaded = self._runners.loaded
        unnamed = any(known.names is None or known.pins != wanted.pins.patterns for _, known in loaded)
        if unnamed or (entries and wanted.anew and wanted.pins):
            await self._learn_names(loaded, wanted)
        # A runner's command line names its weights.
        for entry in entries if wanted.processes else ():
            with suppress(CallError):
                await self._source_of(entry)
        return [self._listed(entry, known) for entry, known in loaded]

    async def unload(self, name: str) -> None:
        # Without keep_alive, this very request loads the model.
        body = {"model": name, "keep_alive": 0, "stream": False}
        reply = await self.request("POST", "/api/generate", body, UNLOAD_TIMEOUT_S)
        if self.decode("/api/generate", reply, Done).done_reason != "unload":
            raise CallError("it did not take the request as an unload")

    async def load(self, use: Use) -> None:
        shown = await self._show(use.model)
        # Either route only loads when it has no input, and an embedding model refuses the first.
        can_generate = shown.capabilities is None or "embedding" not in shown.capabilities
        path = "/api/generate" if can_generate else "/api/embed"
        body = {"model": use.model, "options": options.from_text(use.options), "stream": False}
        self.check(path, await self.request("POST", path, body, LOAD_TIMEOUT_S))

    async def catalogue(self) -> list[str]:
        return list(spellings([tag.name for tag in (await self.get("/api/tags", Models)).models or []]))

    def use_of(self, call: Call) -> Use | None:
        return requests.use_of(call)

    def use_by_name(self, name: str) -> Use:
        return Use(full_name(name), "")

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        shown = await self._show(use.model, headers)
        if shown.capabilities is not None and not use.features.issubset(shown.capabilities):
            return None
        tag = Entry(use.model)
        # It will load even if its size cannot be had.
        with suppress(CallError):
            tags = (await self.get("/api/tags", Models, headers)).models or []
            tag = next((each for each in tags if full_name(each.name) == use.model), tag)
            await self._add_arrays(shown, use.model, headers)
        server = await self._environment()
        requested = options.from_text(use.options)
        asked = shown.options | requested
        stated_context = asked.get("num_ctx", server.context or sizes.default_context(gpu_bytes))
        is_guess = "num_ctx" not in asked and not server.context
        learnt_context = self._runners.default_context if is_guess else None
        context = sizes.granted_context(shown, learnt_context or stated_context)
        load = Load(
            tag.name,
            # This leaves out the context that was learnt from the list, so that it is the same after a restart.
            variant=f"{shown.weights or tag.digest} {stated_context} {use.options or ''}",
            device="elsewhere" if shown.remote_host else "gpu",
            aliases=spellings([tag.name]),
            options=options.to_text(requested | {"num_ctx": context}),
        )
        load = await self._beside_residents(load, shown, asked, context)
        self._runners.expect(load, has_default_context=is_guess)
        has_neighbours = any(entry.name not in (load.model, load.replaces) for entry, _ in self._runners.loaded)
        runner = sizes.Runner(shown, asked | {"num_ctx": context}, server)
        return runner.describe(load, tag.size, has_neighbours=has_neighbours)

    async def _beside_residents(self, load: Load, shown: Shown, asked: Options, context: int) -> Load:
        """Models with the same weights share one runner, which either serves the request or is replaced."""
        for entry, known in self._runners.loaded:
            source = Source()
            with suppress(CallError):
                source = await self._source_of(entry)
            if entry.name != load.model and not (shown.weights and source.weights == shown.weights):
                continue
            held = known.held_options(entry)
            has = (source.options or {}) | held
            # An older Ollama does not list the context. Such a runner is taken to have the default.
            if "num_ctx" not in held and has.get("num_ctx") == asked.get("num_ctx"):
                has["num_ctx"] = context
            if options.serves(has, asked | {"num_ctx": context}):
                return msgspec.structs.replace(load, model=entry.name, options=options.to_text(held))
            return msgspec.structs.replace(load, replaces=entry.name)
        return load

    async def _environment(self) -> Environment:
        from vrammon.plumbing.threads import off_loop

        return Environment() if self.is_remote else await off_loop(environment.read)(self.traits.port)

    async def _show(self, name: str, headers: Headers | None = None) -> Shown:
        reply = await self.request("POST", "/api/show", {"model": name}, headers=headers)
        return self.decode("/api/show", reply, Shown)

    async def _add_arrays(self, shown: Shown, name: str, headers: Headers) -> None:
        """Fills in the settings that a model has for each of its layers."""
        metadata = shown.model_info or {}
        missing = [key for key, value in metadata.items() if value in (None, []) and key.endswith(LAYER_ARRAYS)]
        if not missing:
            return
        body = {"model": name, "verbose": True}
        reply = await self.request("POST", "/api/show", body, headers=headers, until=VOCABULARY)
        for key in missing:
            if array := re.search(rb'"%s":\s*(\[[^]]*\])' % re.escape(key.encode()), reply.body):
                with suppress(msgspec.DecodeError):
                    metadata[key] = msgspec.json.decode(array[1], type=list[int | bool])

    async def _learn_names(self, loaded: list[tuple[Entry, Known]], wanted: Wanted) -> None:
        """A model is listed under the name that loaded it. A pin may name a copy, or a model made from it."""
        try:
            tags = (await self.get_if_there("/api/tags", Models) or Models([])).models or []
            pinned = [tag for tag in tags if wanted.pins.first(spellings([tag.name])) is not None]
            for entry, known in loaded:
                names = [tag.name for tag in tags if tag.digest and tag.digest == entry.digest]
                for tag in pinned if wanted.pins.first(spellings([entry.name, *names])) is None else ():
                    weights = (await self._source_of(tag)).weights
                    if weights and weights == (await self._source_of(entry)).weights:
                        names.append(tag.name)
                known.names = names
                known.names_cause = None
                known.pins = wanted.pins.patterns
        except CallError as error:
            for _, known in loaded:
                known.names = None
                known.names_cause = str(error)

    async def _source_of(self, entry: Entry) -> Source:
        key = entry.name, entry.digest
        if key not in self._sources:
            reply = await self.request("POST", "/api/show", {"model": entry.name})
            # A model may be deleted while it is loaded.
            shown = Shown() if reply.status == 404 else self.decode("/api/show", reply, Shown)
            self._sources[key] = Source(shown.weights, shown.options)
        return self._sources[key]

    def _listed(self, entry: Entry, known: Known) -> Listed:
        return Listed(
            entry.name,
            size=entry.size if entry.size_vram == 0 else entry.size_vram,
            on_cpu=None if entry.size is None or entry.size_vram is None else max(0, entry.size - entry.size_vram),
            device="elsewhere" if entry.is_in_the_cloud else "cpu" if entry.size_vram == 0 else "gpu",
            # An idle model is dropped when it expires. A date still to come proves nothing.
            busy=True if known.deadline < time.monotonic() else None,
            activity=unix_time(entry.expires_at),
            expires_at=known.deadline if math.isfinite(known.deadline) else None,
            loads=known.loads,
            aliases=spellings([entry.name, *(known.names or ())]),
            aliases_unknown=known.names_cause,
            weights=self._sources.get((entry.name, entry.digest), Source()).weights,
            variant=None,
            options=options.to_text(known.held_options(entry)),
            obstacle=self._obstacle,
        )
