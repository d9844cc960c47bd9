"""HTTP requests with a deadline and a size limit. An error never quotes a URL, a header or a reply."""

import asyncio
import os
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp

MAX_REPLY_BYTES = 4 * 2**20


class HttpError(Exception):
    """No usable reply came."""


class Reply(NamedTuple):
    status: int
    body: bytes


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
    ) -> Reply:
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
                return Reply(reply.status, await _read_body(reply) if read_body else b"")
        except TimeoutError:
            raise HttpError(f"no answer in {timeout_s:g} s") from None
        except aiohttp.ClientSSLError:
            raise HttpError("TLS failed; check its certificate, and whether it speaks https") from None
        except aiohttp.ClientConnectorDNSError:
            raise HttpError("its host name is not known") from None
        except aiohttp.ClientConnectorError as error:
            raise HttpError(f"cannot connect: {os.strerror(error.errno) if error.errno else 'no route'}") from None
        except (aiohttp.ClientError, OSError, ValueError):
            raise HttpError("the connection broke, or the reply was not HTTP") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None


async def _read_body(reply: aiohttp.ClientResponse) -> bytes:
    too_large = HttpError(f"its reply is larger than {MAX_REPLY_BYTES // 2**20} MiB")
    if (reply.content_length or 0) > MAX_REPLY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in reply.content.iter_any():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise too_large
    return bytes(body)
