"""What the servers that speak HTTP have in common."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeVar
from urllib.parse import urlsplit

import msgspec

from vrammon.plumbing.errors import CallError
from vrammon.servers.adapter import CHEAP, Adapter
from vrammon.servers.calls import Call, Headers, WantedFields, openai_error, short_fields
from vrammon.values.models import Listed, Load, ServerSettings, Use, Wanted

if TYPE_CHECKING:
    from vrammon.plumbing.http import Reply

T = TypeVar("T")

TIMEOUT_S = 3.0
UNLOAD_TIMEOUT_S = PROBE_TIMEOUT_S = 10.0
LOAD_TIMEOUT_S = 600.0  # A large model on a slow disk takes minutes.
MESSAGE_HEAD_BYTES = 256  # A WebSocket's message says what it is within this much.

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class Refused(CallError):
    """The server has answered, and objects to the request."""


class NeedsKey(Refused):
    pass


class HttpAdapter(Adapter):
    loading_routes: ClassVar[str]  # matches "METHOD /path" of whatever may load a model
    model_routes: ClassVar[str] = "(?!)"  # The same for requests that reach a model although they load none.
    status_sockets: ClassVar[str] = "(?!)"  # Matches the paths of WebSockets whose messages are no use of a model.
    status_messages: ClassVar[re.Pattern[bytes] | None] = None  # Finds such a message on any other WebSocket.
    body_fields: ClassVar[WantedFields] = short_fields("model")  # A gate reads only these for `use_of`.
    private_routes: ClassVar[str] = "(?!)"  # matches the paths that a gate off loopback refuses
    failed_load_signs: ClassVar[tuple[bytes, ...]] = ()  # In the body of an error.
    failed_load_status = 500  # The lowest status of such an error.
    failed_load_in_stream: ClassVar[re.Pattern[bytes] | None] = None  # Finds a failure in the body of a 200.
    port_setting: ClassVar[str] = "--port {port}"  # how it is told to listen elsewhere
    error_body = staticmethod(openai_error)

    def __init__(self, settings: ServerSettings) -> None:
        from vrammon.plumbing.http import Client

        super().__init__(settings)
        self._client = Client()
        self._recognised = self.is_remote = False

    @abstractmethod
    async def listing(self, wanted: Wanted) -> Sequence[Listed]: ...

    async def recognise(self) -> None:
        """Raise if something else answers here. Asked at first, and again after any failure."""

    def use_of(self, call: Call) -> Use | None:
        """What a call on one of the `loading_routes` would load, if anything."""
        name = call.field("model", str) if call.method == "POST" else call.query.get("model")
        return Use(name) if name else None

    def is_use(self, method: str, path: str) -> bool:
        """Whether a request that loads nothing reaches a model all the same."""
        return re.fullmatch(self.model_routes, f"{method} {path}") is not None

    def model_at(self, path: str) -> str | None:
        """Returns the model that such a request, or a WebSocket, reaches. None means that it may be any."""
        return None

    def is_status_socket(self, path: str) -> bool:
        return re.fullmatch(self.status_sockets, path) is not None

    def is_status_message(self, message: bytes) -> bool:
        return bool(self.status_messages and self.status_messages.search(message, endpos=MESSAGE_HEAD_BYTES))

    def use_of_message(self, message: bytes) -> Use | None:
        """Returns what a client's message on a WebSocket would load, if anything."""
        return None

    @abstractmethod
    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        """Asks harmlessly, with the client's own headers. None or `Refused`: the server would refuse this client."""

    async def examine(self, use: Use, gpu_bytes: int) -> Load | None:
        from vrammon.plumbing.http import bearer_key

        headers = await bearer_key(self.settings.api_key_file) if self.settings.api_key_file else {}
        load = await self.load_for(use, headers, gpu_bytes)
        return msgspec.structs.replace(load, device="remote") if load and self.is_remote else load

    async def models(self, wanted: Wanted = CHEAP) -> Sequence[Listed]:
        from vrammon.plumbing.http import is_this_machine

        recognised, self._recognised = self._recognised, False
        if not recognised:
            await self.recognise()
            placed = self.settings.gpus or self.settings.unit
            self.is_remote = not (placed or await is_this_machine(urlsplit(self.settings.url).hostname or ""))
        models = await self.listing(wanted)
        self._recognised = True
        return [msgspec.structs.replace(model, device="remote") for model in models] if self.is_remote else models

    async def close(self) -> None:
        await self._client.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        timeout_s: float | None = None,
        headers: Headers | None = None,
        until: re.Pattern[bytes] | None = None,
    ) -> "Reply":
        """With a client's `headers`, vrammon's own key is left out, and the server has longer to answer."""
        from vrammon.plumbing.http import bearer_key

        timeout_s = timeout_s or (TIMEOUT_S if headers is None else PROBE_TIMEOUT_S)
        if headers is None and self.settings.api_key_file:
            headers = await bearer_key(self.settings.api_key_file)
        json = None if body is None else msgspec.json.encode(body)
        url = self.settings.url + path
        return await self._client.request(method, url, timeout_s, json=json, headers=headers, until=until)

    async def get(self, path: str, shape: type[T], headers: Headers | None = None) -> T:
        return self.decode(path, await self.request("GET", path, headers=headers), shape)

    async def get_if_there(self, path: str, shape: type[T]) -> T | None:
        reply = await self.request("GET", path)
        return None if reply.status in (404, 501) else self.decode(path, reply, shape)

    def check(self, path: str, reply: "Reply") -> None:
        if reply.status == 200:
            return
        answer = f"{path.partition('?')[0]} answered {reply.status}"
        if reply.status == 401:
            raise NeedsKey(f"{answer}; put its API key in a file, and name that in api_key_file")
        if 300 <= reply.status < 400:
            raise CallError(f"{answer}, a redirect, which is never followed; set url to where it leads")
        error = Refused if 400 <= reply.status < 500 else CallError
        raise error(f"{answer}, so it may not be {self.kind}" if reply.status == 404 else answer)

    def decode(self, path: str, reply: "Reply", shape: type[T]) -> T:
        self.check(path, reply)
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise CallError(f"{path.partition('?')[0]} did not answer as {self.kind} does") from None


def version_of(text: str) -> tuple[int, ...]:
    """Empty when it is not a release's number."""
    match = re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})\.([0-9]{1,6})", text)
    return tuple(map(int, match.groups())) if match else ()


def port_of(url: str) -> int | None:
    try:
        return urlsplit(url).port
    except ValueError:
        return None
