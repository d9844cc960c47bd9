"""Decides from a request's headers whether it may start a service, and so evict other servers' models."""

import hmac
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from vrammon.plumbing.http import bearer_key
from vrammon.servers.calls import Headers
from vrammon.values.addresses import is_loopback


class Objection(NamedTuple):
    status: int
    reason: str


async def objection_to(headers: Headers, api_key_file: Path | None) -> Objection | None:
    """Returns why the request may not start a service. Raises CallError if the key cannot be read."""
    by_name = {name.lower(): value for name, value in headers.items()}
    if _is_cross_site(by_name):
        return Objection(403, "a request from another site's page may not start it")
    if api_key_file and not await _has_key(by_name, api_key_file):
        return Objection(401, "only a request with its API key may start it")
    return None


def _is_cross_site(headers: Headers) -> bool:
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"].lower() == "cross-site"
    # Browsers leave that header out of plain HTTP to other machines, and some leave it out of WebSocket handshakes.
    origin = headers.get("origin", "").lower()
    if not origin.startswith(("http://", "https://")):
        return origin == "null"  # A sandboxed frame sends this. Desktop applications have schemes of their own.
    try:
        page = urlsplit(origin).hostname or ""
        gate = urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return True
    return page != gate and not (is_loopback(page) and is_loopback(gate))


async def _has_key(headers: Headers, api_key_file: Path) -> bool:
    key = (await bearer_key(api_key_file))["Authorization"].removeprefix("Bearer ")
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", "")]  # Anthropic's clients use this header.
    if scheme.lower() == "bearer":
        offered.append(token.strip())
    return any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in offered)
