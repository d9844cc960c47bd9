"""HTTP requests with a deadline and a size limit. An error never quotes a URL, a header or a reply."""

import asyncio
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp

from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.plumbing.threads import off_loop
from vrammon.values.addresses import is_any, is_loopback

MAX_REPLY_BYTES = 4 * 2**20
MAX_KEY_BYTES = 8192
KEY_PATIENCE_S = 3.0


class Reply(NamedTuple):
    status: int
    body: bytes
    date: str = ""


class Client:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self,
        method: str,
        url: str,
        timeout_s: float,
        *,
        json: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        read_body: bool = True,
        until: re.Pattern[bytes] | None = None,
    ) -> Reply:
        """`until` ends the reading of a stream that would go on."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None),
                headers={"Accept-Encoding": "identity", "User-Agent": "vrammon"},
                auto_decompress=False,
            )
        headers = {**(headers or {}), **({} if json is None else {"Content-Type": "application/json"})}
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.request(method, url, data=json, headers=headers, allow_redirects=False) as reply,
            ):
                body = await _read_body(reply, until) if read_body else b""
                return Reply(reply.status, body, reply.headers.get("Date", ""))
        except TimeoutError:
            raise CallTimeout(f"no answer in {timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise CallError(cause_of(error)) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None


def cause_of(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; check its certificate, and whether it speaks https"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name is not known"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {os.strerror(error.errno) if error.errno else 'no route'}"
    return "the connection broke, or the reply was not HTTP"


async def bearer_key(path: Path) -> dict[str, str]:
    try:
        key = await asyncio.wait_for(off_loop(_read_key)(path), KEY_PATIENCE_S)
    except OSError as error:
        raise CallError(f"api_key_file {path}: {error.strerror or 'reading it does not return'}") from None
    if not re.fullmatch("[ -~]+", key):
        raise CallError(f"api_key_file {path} must hold the key alone, on one line")
    return {"Authorization": f"Bearer {key}"}


async def is_this_machine(host: str) -> bool:
    return is_loopback(host) or is_any(host) or await off_loop(_routes_to_itself)(host)


def _routes_to_itself(host: str) -> bool:
    """Connecting a datagram socket sends nothing. The kernel gives it the same address only if that is its own."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return is_loopback(str(address[0])) or probe.getsockname()[0] == address[0]
    return False


def _read_key(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_KEY_BYTES).strip()


async def _read_body(reply: aiohttp.ClientResponse, until: re.Pattern[bytes] | None) -> bytes:
    too_large = CallError(f"its reply is larger than {MAX_REPLY_BYTES // 2**20} MiB")
    if until is None and (reply.content_length or 0) > MAX_REPLY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in reply.content.iter_any():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise too_large
        if until and until.search(body):
            break
    return bytes(body)
