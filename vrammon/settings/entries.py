"""The entries of the configuration's lists: servers, models and hooks."""

import re
from typing import Annotated

from msgspec import Struct, field

from vrammon.settings import units
from vrammon.settings.section import Section, duration_between, keys_of, one_of, word
from vrammon.values.models import ServerSettings
from vrammon.values.pci import pci_address
from vrammon.values.reports import EVENTS

SERVER_KEYS = ("kind", "name", "gpus", "unit", "interrupt")
HTTP_KEYS = ("url", "gate", "api_key_file")
COMMAND_KEYS = ("test", "unload", "restore", "busy", "timeout")
HOOK_ACTIONS = ("command", "webhook", "notify")
HOOK_KEYS = ("events", *HOOK_ACTIONS, "repeat", "timeout")
HOOK_TIMEOUT_S = 10.0


class ModelRule(Struct, frozen=True):
    match: Annotated[str, word]
    pinned: Annotated[bool, units.flag] = False
    priority: Annotated[int, units.integer] = 0
    needs: Annotated[int | None, units.size] = None
    ttl_s: Annotated[float | None, duration_between("100ms", "365d")] = field(name="ttl", default=None)


MODEL_KEYS = keys_of(ModelRule)


class HookSettings(Struct, frozen=True, kw_only=True):
    events: frozenset[str]
    command: tuple[str, ...] = ()
    webhook: str | None = None
    notify: str | None = None
    repeat_s: float | None = None
    timeout_s: float = HOOK_TIMEOUT_S


def read_server(entry: Section) -> ServerSettings:
    from vrammon.servers import KINDS

    kind = entry.require("kind", one_of(*KINDS), "ollama")
    port = KINDS[kind].port
    entry.allow(SERVER_KEYS + (HTTP_KEYS if port else COMMAND_KEYS))
    for key, example in () if port else (("test", "is-active"), ("unload", "stop")):
        if not entry.has(key):
            raise entry.error(key, f"is missing; add something like `{key}: [systemctl, {example}, my-server]`")
    return ServerSettings(
        kind=kind,
        name=entry.get("name", word, kind),
        gpus=entry.many("gpus", pci_address),
        unit=entry.get("unit", word, None),
        interrupt=entry.get("interrupt", units.flag, False),
        url=entry.get("url", _server_url, f"http://{units.LOOPBACK}:{port}" if port else ""),
        gate=entry.get("gate", units.gate_address, None),
        api_key_file=entry.file("api_key_file"),
        test=entry.argv("test"),
        unload=entry.argv("unload"),
        restore=entry.argv("restore"),
        busy=entry.argv("busy"),
        timeout_s=entry.get("timeout", duration_between("100ms", "1h"), 60.0),
    )


def _server_url(text: str) -> str:
    """The server's root. People paste the address that they give to an OpenAI client, or leave out http://."""
    root = units.url(text if "://" in text else f"http://{text.strip()}").rstrip("/")
    if any(sign in root for sign in "@?#"):
        raise ValueError("must be the server's plain address; put a key in a file and name it in api_key_file")
    scheme, _, rest = root.partition("://")
    return f"{scheme}://{rest.removesuffix('/v1').removesuffix('/api')}"


def read_model(entry: Section) -> ModelRule:
    entry.require("match", word, '"qwen*"')
    return entry.convert(ModelRule)


def read_hook(entry: Section) -> HookSettings:
    if sum(map(entry.has, HOOK_ACTIONS)) != 1:
        raise entry.error(None, "needs one of `command`, `webhook` and `notify`, and only one")
    events = frozenset(entry.many("events", one_of(*EVENTS)))
    if not events:
        raise entry.error("events", f"is missing; list some of {', '.join(EVENTS)}")
    return HookSettings(
        events=events,
        command=entry.argv("command"),
        webhook=entry.get("webhook", units.url, None),
        notify=entry.get("notify", _notify_url, None),
        repeat_s=entry.get("repeat", duration_between("100ms", "7d"), None),
        timeout_s=entry.get("timeout", duration_between("10ms", "1h"), HOOK_TIMEOUT_S),
    )


def _notify_url(text: str) -> str:
    # The message leaves the value out: the URL holds a secret.
    if not re.fullmatch(r"[A-Za-z0-9+.-]+://.*", text.strip()) or not text.strip().isprintable():
        raise ValueError("must be an Apprise URL, such as ntfy://ntfy.example/gpu")
    return text.strip()
