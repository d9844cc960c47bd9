"""What the servers that speak HTTP have in common."""

import asyncio
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from vrammon.plumbing.http import Client, HttpError, Reply
from vrammon.plumbing.threads import off_loop
from vrammon.servers.adapter import Adapter, ServerError, traits_of
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed

T = TypeVar("T")

TIMEOUT_S = 3.0
MAX_KEY_BYTES = 8192

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class HttpAdapter(Adapter):
    def __init__(self, settings: ServerSettings, **abilities: bool) -> None:
        self.traits = traits_of(settings, **abilities)
        self._settings, self._client = settings, Client()
        self._recognised = False

    @abstractmethod
    async def listing(self) -> Sequence[Listed]: ...

    async def recognise(self) -> None:
        """Raise if something else answers here. Asked at first, and again after any failure."""

    async def models(self) -> Sequence[Listed]:
        recognised, self._recognised = self._recognised, False
        if not recognised:
            await self.recognise()
        models = await self.listing()
        self._recognised = True
        return models

    async def close(self) -> None:
        await self._client.close()

    async def request(self, method: str, path: str, body: object = None, timeout_s: float = TIMEOUT_S) -> Reply:
        json = None if body is None else msgspec.json.encode(body)
        headers = await self._authorization()
        try:
            return await self._client.request(method, self._settings.url + path, timeout_s, json=json, headers=headers)
        except HttpError as error:
            raise ServerError(str(error)) from None

    async def get(self, path: str, shape: type[T]) -> T:
        return self.decode(path, await self.request("GET", path), shape)

    async def get_if_there(self, path: str, shape: type[T]) -> T | None:
        reply = await self.request("GET", path)
        return None if reply.status in (404, 501) else self.decode(path, reply, shape)

    def check(self, path: str, reply: Reply) -> None:
        if reply.status == 200:
            return
        answer = f"{path.partition('?')[0]} answered {reply.status}"
        if reply.status == 401:
            raise ServerError(f"{answer}; put its API key in a file, and name that in api_key_file")
        if 300 <= reply.status < 400:
            raise ServerError(f"{answer}, a redirect, which is never followed; set url to where it leads")
        raise ServerError(f"{answer}, so it may not be {self.traits.kind}" if reply.status == 404 else answer)

    def decode(self, path: str, reply: Reply, shape: type[T]) -> T:
        self.check(path, reply)
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise ServerError(f"{path.partition('?')[0]} did not answer as {self.traits.kind} does") from None

    async def _authorization(self) -> dict[str, str]:
        path = self._settings.api_key_file
        if path is None:
            return {}
        try:
            key = await asyncio.wait_for(off_loop(_read_key)(path), TIMEOUT_S)
        except OSError as error:
            raise ServerError(f"api_key_file {path}: {error.strerror or 'reading it does not return'}") from None
        if not re.fullmatch("[ -~]+", key):
            raise ServerError(f"api_key_file {path} must hold the key alone, on one line")
        return {"Authorization": f"Bearer {key}"}


def _read_key(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_KEY_BYTES).strip()


def version_of(text: str) -> tuple[int, ...]:
    """Empty when it is not a release's number."""
    match = re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})\.([0-9]{1,6})", text)
    return tuple(map(int, match.groups())) if match else ()
