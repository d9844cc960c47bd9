"""Reads what a request at Ollama's gate asks for."""

import math
import re

from vrammon.servers.calls import Call
from vrammon.servers.ollama import options
from vrammon.servers.ollama.names import full_name, is_in_the_cloud
from vrammon.values.models import Use

CHAT_ROUTES = ("/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages")  # The others ignore `tools`.
# The units of Go's time.ParseDuration, in seconds.
UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
DURATION_PART = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]{{0,20}})?|\.[0-9]{{1,20}})({'|'.join(UNITS_S)})")


def use_of(call: Call) -> Use | None:
    call = call._replace(fields={name.lower(): value for name, value in call.fields.items()})
    name = call.field("model", str)
    if not name or is_in_the_cloud(name) or is_unload(call):
        return None
    has_tools = call.path in CHAT_ROUTES and not _is_empty(call, "tools")
    features = frozenset(["tools"] if has_tools else [])
    # The routes that imitate other APIs ignore `options` and `keep_alive`.
    if not call.path.startswith("/api/"):
        return Use(full_name(name), "", features=features)
    asked = options.from_request(call.field("options", dict) or {})
    return Use(full_name(name), options.to_text(asked), keep_alive_s=_keep_alive_s(call), features=features)


def is_unload(call: Call) -> bool:
    is_empty = _is_empty(call, "prompt") and _is_empty(call, "messages")
    return call.path in ("/api/generate", "/api/chat") and is_empty and _keep_alive_s(call) == 0


def _is_empty(call: Call, name: str) -> bool:
    return call.fields.get(name, b"").strip(b' \t\r\n"[]') in (b"", b"null")


def _keep_alive_s(call: Call) -> float | None:
    """Reads a number of seconds, or a duration such as "1h30m". A negative one keeps the model for ever."""
    seconds = call.field("keep_alive", float)
    if seconds is None:
        seconds = _duration_s(call.field("keep_alive", str) or "")
    return math.inf if seconds is not None and seconds < 0 else seconds


def _duration_s(text: str) -> float | None:
    unsigned = text.lstrip("+-")
    if unsigned == "0":
        return 0.0
    if not unsigned or DURATION_PART.sub("", unsigned):
        return None
    seconds = sum(float(number) * UNITS_S[unit] for number, unit in DURATION_PART.findall(unsigned))
    return -seconds if text.startswith("-") else seconds
