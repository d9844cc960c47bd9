"""llama.cpp's router. An unload cuts a running request, so it is asked about busy just before one."""

from itertools import pairwise
from urllib.parse import urlencode

from msgspec import Struct, field

from vrammon.servers.adapter import ServerError
from vrammon.servers.http_adapter import Bytes, HttpAdapter, Name
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed

NOT_A_ROUTER = "this is not llama.cpp's router; start llama-server without -m, or use kind: command"


class ModelStatus(Struct):
    value: str
    args: list[str] = field(default_factory=list)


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


class Slot(Struct):
    is_processing: bool


class LlamaCpp(HttpAdapter):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, asks_busy=True)

    async def recognise(self) -> None:
        props = await self.get_if_there("/props", Props)  # it names no model, so it loads none
        if props and props.role != "router":
            raise ServerError(NOT_A_ROUTER)

    async def listing(self) -> list[Listed]:
        models = []
        for entry in (await self.get("/models", Models)).data:
            if entry.status is None:
                raise ServerError(NOT_A_ROUTER)
            if entry.status.value in ("loaded", "loading"):  # one that sleeps has given its memory back
                loading = entry.status.value == "loading"
                models.append(
                    Listed(
                        entry.id,
                        size=entry.meta.size if entry.meta else None,
                        busy=None,
                        aliases=entry.aliases,
                        loading=loading,
                        loads=int(not loading),
                        port=_port(entry.status.args),
                        device="cpu" if _offloads_nothing(entry.status.args) else "gpu",
                    )
                )
        return models

    async def is_busy(self, name: str) -> bool | None:
        # /slots wakes a sleeping model and keeps an idle one awake; without autoload=false it even loads one.
        path = "/slots?" + urlencode({"model": name, "autoload": "false"})
        slots = await self.get_if_there(path, list[Slot])
        return any(slot.is_processing for slot in slots) if slots else None

    async def unload(self, name: str) -> None:
        reply = await self.request("POST", "/models/unload", {"model": name})
        if b"not running" not in reply.body:
            self.check("/models/unload", reply)


def _value(args: list[str], *names: str) -> str:
    return next((value for name, value in pairwise(args) if name in names), "")


def _port(args: list[str]) -> int | None:
    port = _value(args, "--port")
    return int(port) if port.isascii() and port.isdecimal() and len(port) <= 5 else None


def _offloads_nothing(args: list[str]) -> bool:
    return _value(args, "--n-gpu-layers", "--gpu-layers", "-ngl") == "0" or _value(args, "--device", "-dev") == "none"
