"""Ollama. Its list has no busy flag and no last use, but `expires_at` moves when a request ends."""

import re
import time
from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from vrammon.servers.adapter import ServerError
from vrammon.servers.http_adapter import Bytes, HttpAdapter, Name, version_of
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed

FIRST_VERSION_THAT_UNLOADS = (0, 3, 11)  # before it, the same request loads the model
IS_LEMONADE = "this is Lemonade, which imitates Ollama; use kind: lemonade"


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
    modelfile: str


class Done(Struct):
    done_reason: str = "unload"


class Ollama(HttpAdapter):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, drains=True, hides_loading=True)
        self._obstacle: str | None = None
        self._aliases: dict[str, tuple[str, ...]] = {}
        self._weights: dict[str, str | None] = {}
        self._lacks_tags = False
        self._loads: dict[str, tuple[object, int]] = {}  # what each model looked like, and how often that has changed

    async def recognise(self) -> None:
        if b'"all_models_loaded"' in (await self.request("GET", "/api/v1/health")).body:
            raise ServerError(IS_LEMONADE)
        answer = await self.get_if_there("/api/version", Version)
        too_old = answer and (0, 0, 0) < version_of(answer.version) < FIRST_VERSION_THAT_UNLOADS  # 0.0.0: from source
        self._obstacle = "this Ollama is older than 0.3.11, and cannot unload on request" if too_old else None

    async def listing(self) -> list[Listed]:
        entries = (await self.get("/api/ps", Models)).models or []
        if any(entry.size == 0 and entry.expires_at and entry.expires_at.year == 2099 for entry in entries):
            raise ServerError(IS_LEMONADE)
        if self._lacks_tags or self._aliases.keys() != {entry.name for entry in entries}:
            await self._learn_aliases(entries)
        self._loads = {entry.name: self._count_loads(entry) for entry in entries}
        return [self._listed(entry) for entry in entries]

    async def unload(self, name: str) -> None:
        # Without keep_alive, this very request loads the model.
        reply = await self.request("POST", "/api/generate", {"model": name, "keep_alive": 0, "stream": False})
        if self.decode("/api/generate", reply, Done).done_reason != "unload":
            raise ServerError("it did not take the request as an unload")

    async def identify(self) -> None:
        """A runner's command line names its weights, and only /api/show says whose those are."""
        for name in self._aliases.keys() - self._weights.keys():
            self._weights[name] = None
            with suppress(ServerError):
                shown = self.decode("/api/show", await self.request("POST", "/api/show", {"model": name}), Shown)
                blob = re.search(r"^FROM .*/(sha256-[0-9a-f]{64})$", shown.modelfile, re.MULTILINE)
                self._weights[name] = blob[1] if blob else None

    async def _learn_aliases(self, entries: list[Entry]) -> None:
        """A model is listed under the name that loaded it, and a pin may use a copy's name."""
        copies: dict[str, list[str]] = {}
        known = {} if self._lacks_tags else self._aliases
        self._lacks_tags = False
        if any(entry.name not in known for entry in entries):
            try:
                tags = await self.get_if_there("/api/tags", Models)
                for tag in (tags and tags.models) or []:
                    copies.setdefault(tag.digest, []).append(tag.name)
            except ServerError:
                known, self._lacks_tags = self._aliases, True
        copies.pop("", None)
        self._aliases = {
            entry.name: known.get(entry.name) or _with_short_forms([entry.name, *copies.get(entry.digest, [])])
            for entry in entries
        }
        self._weights = {name: blob for name, blob in self._weights.items() if name in self._aliases}

    def _count_loads(self, entry: Entry) -> tuple[object, int]:
        """A request for a longer context reloads the model, perhaps between two lists."""
        present = entry.digest, entry.size, entry.size_vram, entry.context_length
        earlier, loads = self._loads.get(entry.name, (None, 0))
        return present, loads + (present != earlier)

    def _listed(self, entry: Entry) -> Listed:
        expires = entry.expires_at.timestamp() if entry.expires_at and entry.expires_at.year > 1 else None
        remote = entry.remote_host or entry.name.endswith((":cloud", "-cloud"))
        return Listed(
            entry.name,
            size=entry.size if entry.size_vram == 0 else entry.size_vram,
            device="elsewhere" if remote else "cpu" if entry.size_vram == 0 else "gpu",
            # An idle model is dropped when it expires. A date still to come proves nothing.
            busy=True if expires is not None and expires < time.time() else None,
            activity=expires,
            loads=self._loads[entry.name][1],
            aliases=self._aliases[entry.name],
            weights=self._weights.get(entry.name),
            obstacle=self._obstacle,
        )


def _with_short_forms(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*names, *(name.removesuffix(":latest") for name in names)]))
