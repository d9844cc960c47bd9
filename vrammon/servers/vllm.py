"""vLLM, through its sleep mode. It never wakes by itself, and requests wait while it sleeps."""

import re
from contextlib import suppress

from msgspec import Struct

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.servers.adapter import Program
from vrammon.servers.calls import Call, Headers
from vrammon.servers.http_adapter import LOAD_TIMEOUT_S, HttpAdapter, Name, version_of
from vrammon.values.models import Abilities, Listed, Load, ServerSettings, Use, Wanted

FIRST_SAFE_VERSION = (0, 17, 0)  # before it, a request during sleep crashes the engine
SLEEP_TIMEOUT_S = 60.0
SERIES = re.compile(
    rb"^vllm:(num_requests_(?:running|waiting)|(?:prompt_tokens|generation_tokens|request_success)_total"
    rb"|engine_sleep_state)(\{.*\})? ([0-9]{1,20}(?:\.[0-9]{1,20})?(?:e[+-]?[0-9]{1,2})?)\b",
    re.MULTILINE,
)
BEHIND_THE_KEY = ("/v1", "/v2", "/inference", "/cohere")
NO_SLEEP_MODE = "it has no sleep mode; start it with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode"
UNSAFE_VERSION = "sleep crashes vLLM before 0.17.0, and this version is older or unknown"
PAUSED = "it has been paused, and waking it from a sleep would end that pause"
WEIGHTS_LOST = "someone's level-2 sleep discarded its weights, and it could not reload them ({cause}); restart it"
WITHOUT_THE_ENGINE = r"(de)?tokenize|(de)?render|count_tokens"
DEVELOPMENT = (
    r"sleep|wake_up|is_sleeping|collective_rpc|server_info|reset_\w+|release_kv_cache_memory"
    r"|pause|resume|is_paused|abort_requests|get_world_size|\w*weight\w*"
)


class Version(Struct):
    version: str


class Entry(Struct):
    id: Name


class Models(Struct):
    data: list[Entry]


class Sleeping(Struct):
    is_sleeping: bool


class Vllm(HttpAdapter):
    kind, port, programs = "vllm", 8000, ("vllm",)
    abilities = Abilities(one_model=True, drains=True, needs_restore=True, remembers_use=True, loadable=True)
    # Whatever reaches the engine would wait for ever while it sleeps.
    loading_routes = (
        rf"POST /wake_up|GET /v1/realtime"
        rf"|POST (?!.*/({DEVELOPMENT}|{WITHOUT_THE_ENGINE}|cancel|ping|\w+_profile)$).*"
    )
    model_routes = rf"POST .*/({WITHOUT_THE_ENGINE})"
    private_routes = rf".*/({DEVELOPMENT})[/\s]*"

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._names: list[str] = []
        self._safe = self._asked_for_sleep_mode = False
        self._has_sleep_mode: bool | None = None
        self._is_in_our_sleep = False
        self._lacks_weights = False  # A reload has begun and not ended, which its gauges do not show.

    @classmethod
    def runs_as(cls, program: Program) -> bool:
        is_script = any(re.search(r"(^|/)vllm($|\.entrypoints)", word) for word in program.script)
        return super().runs_as(program) or program.name.startswith("VLLM::") or is_script

    async def recognise(self) -> None:
        self._safe = version_of((await self.get("/version", Version)).version) >= FIRST_SAFE_VERSION
        self._names = [entry.id for entry in (await self.get("/v1/models", Models)).data] or [self.traits.name]
        self._asked_for_sleep_mode = False

    async def listing(self, wanted: Wanted) -> list[Listed]:
        sleeping = await self.get_if_there("/is_sleeping", Sleeping)
        series = await self._series()
        requests = [float(value) for name, _, value in series if name.startswith(b"num_")]
        if sleeping and sleeping.is_sleeping and (self._lacks_weights or _has_let_go(series)):
            return []
        if sleeping and not sleeping.is_sleeping:
            self._lacks_weights = False
            self._is_in_our_sleep = False
        if sleeping and not self._asked_for_sleep_mode:
            await self._ask_for_sleep_mode()
        obstacles = (
            (UNSAFE_VERSION, not self._safe),
            (NO_SLEEP_MODE, not sleeping or self._has_sleep_mode is False),
            (PAUSED, sleeping and sleeping.is_sleeping),
        )
        model = Listed(
            self._names[0],
            aliases=tuple(self._names[1:]),
            busy=any(requests) if requests else None,
            activity=sum(float(value) for name, _, value in series if name.endswith(b"_total")),
            obstacle=next((obstacle for obstacle, applies in obstacles if applies), None),
            if_nothing_is_freed=None if self._has_sleep_mode else NO_SLEEP_MODE,
        )
        return [model]

    async def unload(self, name: str) -> None:
        if version_of((await self.get("/version", Version)).version) < FIRST_SAFE_VERSION:
            raise CallError(UNSAFE_VERSION)
        # A JSON body is ignored, and the default mode aborts requests. Level 2 would lose the weights.
        self.check("/sleep", await self.request("POST", "/sleep?level=1&mode=wait", None, SLEEP_TIMEOUT_S))
        self._is_in_our_sleep = True

    async def restore(self, name: str) -> None:
        if await self._may_lack_weights():
            await self._reload_weights()
        self.check("/wake_up", await self.request("POST", "/wake_up", None, SLEEP_TIMEOUT_S))

    async def load(self, use: Use) -> None:
        sleeping = await self.get_if_there("/is_sleeping", Sleeping)
        if sleeping and sleeping.is_sleeping:
            await self.restore(use.model)

    async def catalogue(self) -> list[str]:
        return [model.id for model in (await self.get("/v1/models", Models)).data]

    def use_of(self, call: Call) -> Use | None:
        return Use((super().use_of(call) or Use("")).model, path=call.path)

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        models = await self.get("/v1/models", Models, headers if use.path.startswith(BEHIND_THE_KEY) else None)
        names = [entry.id for entry in models.data]
        if use.model and use.model not in names:  # /tokenize checks the name as inference does, without the engine
            reply = await self.request("POST", "/tokenize", {"model": use.model, "prompt": ""}, headers=headers)
            if reply.status == 404 and b"does not exist" in reply.body:
                return None
        return Load(names[0] if names else self.traits.name)

    async def _series(self) -> list[tuple[bytes, bytes, bytes]]:
        """Returns the name, the labels and the value of each series that matters here."""
        metrics = await self.request("GET", "/metrics")
        return SERIES.findall(metrics.body) if metrics.status == 200 else []

    async def _may_lack_weights(self) -> bool:
        """Whether a plain wake-up may leave it with empty weights, from which it would answer nonsense."""
        if self._lacks_weights:
            return True
        discarded = [float(value) for _, labels, value in await self._series() if b'"discard_all"' in labels]
        if discarded:
            return any(discarded)
        # With --disable-log-stats nothing tells the level of someone else's sleep.
        return not self._is_in_our_sleep and (await self.get("/is_sleeping", Sleeping)).is_sleeping

    async def _reload_weights(self) -> None:
        """Reads the weights from disk, in the order that vLLM documents. Requests wait until the cache wakes too."""
        self.check("/wake_up", await self.request("POST", "/wake_up?tags=weights", None, SLEEP_TIMEOUT_S))
        self._lacks_weights = True
        try:
            reply = await self.request("POST", "/collective_rpc", {"method": "reload_weights"}, LOAD_TIMEOUT_S)
            self.check("/collective_rpc", reply)
        except CallError as error:
            with suppress(CallError):  # This sets the gauge again, for a daemon that starts later.
                await self.request("POST", "/sleep?level=2", None, SLEEP_TIMEOUT_S)
            raise CallError(WEIGHTS_LOST.format(cause=error)) from None
        self._lacks_weights = False

    async def _ask_for_sleep_mode(self) -> None:
        """Without the flag it answers /sleep all the same, frees nothing, and hangs its requests."""
        with suppress(CallTimeout):  # its first answer describes the whole machine, and is slow
            reply = await self.request("GET", "/server_info?config_format=json")
            flag = re.search(rb"enable_sleep_mode\W+(true|false)", reply.body, re.IGNORECASE)
            self._has_sleep_mode, self._asked_for_sleep_mode = flag and flag[1].lower() == b"true", True


def _has_let_go(series: list[tuple[bytes, bytes, bytes]]) -> bool:
    """`is_sleeping` is also true while it drains or is paused."""
    states = [(labels, float(value)) for name, labels, value in series if name == b"engine_sleep_state"]
    if states:
        return any(value for labels, value in states if b'"awake"' not in labels)
    return not any(float(value) for name, _, value in series if name == b"num_requests_running")
