"""Keeps a service's last replies to polls, such as its list of models, to give while the service is stopped."""

import asyncio
import hashlib
import re
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict, MultiMapping

from vrammon.gate import forwarding

MAX_REPLY_BYTES = 256 * 1024  # A list of a few thousand voices fits.
MAX_TOTAL_BYTES = 1024 * 1024  # This is for one service. The oldest replies are dropped first.
ENTRY_BYTES = 1024  # An entry costs about this much beside its text, which also bounds the number of entries.
READ_AHEAD_S = 1.0  # A reply that takes longer to arrive is a stream, and is passed on as one.

# A request's other headers may all be credentials, so a reply is given only to a request that has the same ones.
NOT_CREDENTIALS = re.compile(
    r"accept.*|baggage|cache-control|content-.*|dnt|forwarded|host|if-.*|pragma|priority|referer|sec-.*|trace.*"
    r"|upgrade-insecure-requests|user-agent|via|x-forwarded-(for|host|port|proto)|x-real-ip|x-request-id|x-stainless-.*"
)


class KeptReply(NamedTuple):
    headers: CIMultiDict[str]
    body: bytes

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.body) + sum(len(name) + len(value) for name, value in self.headers.items())


class PassiveReplies:
    def __init__(self) -> None:
        self._replies: dict[bytes, KeptReply] = {}  # The oldest is first.

    def find(self, target: str, request_headers: MultiMapping[str]) -> KeptReply | None:
        """Returns the last reply to a GET of this path and query that had the same credentials."""
        reply = self._replies.get(_key(target, request_headers))
        encoding = reply.headers.get("Content-Encoding", "") if reply else ""
        return reply if encoding in request_headers.get("Accept-Encoding", "") else None

    async def keep(self, target: str, request_headers: MultiMapping[str], reply: aiohttp.ClientResponse) -> bytes:
        """Keeps the reply to a GET if it may be given again. Returns as much of its body as had to be read."""
        key = _key(target, request_headers)
        if reply.status == 304 or reply.status >= 500:  # Neither says that the kept reply is out of date.
            return b""
        self._replies.pop(key, None)
        if reply.status != 200 or "Set-Cookie" in reply.headers or reply.content_type == "text/event-stream":
            return b""
        body = await _read_ahead(reply)
        if reply.content.at_eof() and len(body) <= MAX_REPLY_BYTES:
            self._replies[key] = KeptReply(forwarding.end_to_end(reply.headers, "content-length", "date"), body)
            self._drop_oldest()
        return body

    def _drop_oldest(self) -> None:
        total = sum(reply.size for reply in self._replies.values())
        while total > MAX_TOTAL_BYTES:
            total -= self._replies.pop(next(iter(self._replies))).size


def _key(target: str, headers: MultiMapping[str]) -> bytes:
    """Returns a digest, so that no credential stays in memory."""
    named = ((name.lower(), value) for name, value in forwarding.end_to_end(headers).items())
    credentials = sorted((name, value) for name, value in named if not NOT_CREDENTIALS.fullmatch(name))
    return hashlib.sha256(ascii((target, credentials)).encode()).digest()


async def _read_ahead(reply: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(READ_AHEAD_S):
            while not reply.content.at_eof() and len(body) <= MAX_REPLY_BYTES:
                body += await reply.content.readany()
    return bytes(body)
