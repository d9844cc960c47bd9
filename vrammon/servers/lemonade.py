"""Lemonade Server. It ignores its own pins on unload, and takes a request without a name as "unload everything"."""

import time
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from vrammon.servers.adapter import ServerError
from vrammon.servers.http_adapter import HttpAdapter, Name
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed

UNLOAD_TIMEOUT_S = 30.0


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


class Lemonade(HttpAdapter):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, drains=True)

    async def listing(self) -> list[Listed]:
        entries = (await self.get("/api/v1/health", Health)).all_models_loaded
        return [_listed(entry) for entry in entries if entry.loaded and entry.status != "unloaded"]

    async def unload(self, name: str) -> None:
        if not name.strip():
            raise ServerError("a blank name would unload every model")
        reply = await self.request("POST", "/api/v1/unload", {"model_name": name}, UNLOAD_TIMEOUT_S)
        if b"not loaded" not in reply.body:
            self.check("/api/v1/unload", reply)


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
        port=_port(entry.backend_url),
        device=_device(entry),
        loading=entry.status == "loading",
        loads=int(entry.status != "loading"),
    )


def _device(entry: Entry) -> Literal["gpu", "cpu", "elsewhere"]:
    if entry.recipe == "cloud":
        return "elsewhere"
    return "gpu" if "gpu" in entry.device.split("|") else "cpu" if entry.device == "cpu" else "elsewhere"


def _port(url: str) -> int | None:
    try:
        return urlsplit(url).port
    except ValueError:
        return None
