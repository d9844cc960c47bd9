"""vLLM, through its sleep mode. It never wakes by itself, and requests wait while it sleeps."""

import re

from msgspec import Struct

from vrammon.servers.adapter import ServerError
from vrammon.servers.http_adapter import HttpAdapter, Name, version_of
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed

FIRST_SAFE_VERSION = (0, 17, 0)  # before it, a request during sleep crashes the engine
SLEEP_TIMEOUT_S = 60.0
SERIES = re.compile(
    rb"^vllm:(num_requests_(?:running|waiting)|(?:prompt_tokens|generation_tokens|request_success)_total)"
    rb"(?:\{.*\})? ([0-9]{1,20}(?:\.[0-9]{1,20})?(?:e[+-]?[0-9]{1,2})?)\b",
    re.MULTILINE,
)
NO_SLEEP_MODE = "it has no sleep mode; start it with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode"
UNSAFE_VERSION = "sleep crashes vLLM before 0.17.0, and this version is older or unknown"


class Version(Struct):
    version: str


class Entry(Struct):
    id: Name


class Models(Struct):
    data: list[Entry]


class Sleeping(Struct):
    is_sleeping: bool


class Vllm(HttpAdapter):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, drains=True, needs_restore=True)
        self._names: list[str] = []
        self._safe = False

    async def recognise(self) -> None:
        self._safe = version_of((await self.get("/version", Version)).version) >= FIRST_SAFE_VERSION
        self._names = [entry.id for entry in (await self.get("/v1/models", Models)).data] or [self.traits.name]

    async def listing(self) -> list[Listed]:
        sleeping = await self.get_if_there("/is_sleeping", Sleeping)
        if sleeping and sleeping.is_sleeping:
            return []
        metrics = await self.request("GET", "/metrics")
        series = SERIES.findall(metrics.body) if metrics.status == 200 else []
        requests = [float(value) for name, value in series if name.startswith(b"num_")]
        counters = [float(value) for name, value in series if name.endswith(b"_total")]
        model = Listed(
            self._names[0],
            aliases=tuple(self._names[1:]),
            busy=any(requests) if requests else None,
            activity=sum(counters),
            obstacle=UNSAFE_VERSION if not self._safe else None if sleeping else NO_SLEEP_MODE,
        )
        return [model]

    async def unload(self, name: str) -> None:
        await self.recognise()
        if not self._safe:
            raise ServerError(UNSAFE_VERSION)
        # A JSON body is ignored, and the default mode aborts requests. Level 2 would lose the weights.
        self.check("/sleep", await self.request("POST", "/sleep?level=1&mode=wait", None, SLEEP_TIMEOUT_S))

    async def restore(self, name: str) -> None:
        self.check("/wake_up", await self.request("POST", "/wake_up", None, SLEEP_TIMEOUT_S))
