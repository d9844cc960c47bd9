"""The entries of the configuration's lists: servers, models and hooks."""

from pathlib import Path

from msgspec import Struct

from vrammon.settings import units
from vrammon.settings.section import Section, duration_between, one_of, word
from vrammon.values.pci import pci_address

DEFAULT_PORTS = {"ollama": 11434, "llama.cpp": 8080, "lemonade": 13305, "vllm": 8000, "comfyui": 8188}
KINDS = (*DEFAULT_PORTS, "command")
SERVER_KEYS = ("kind", "name", "gpus", "unit", "interrupt")
HTTP_KEYS = ("url", "api_key_file")
COMMAND_KEYS = ("test", "unload", "restore", "busy", "timeout")
MODEL_KEYS = ("match", "pinned", "priority")
HOOK_KEYS = ("events", "command", "webhook", "repeat", "timeout")
EVENTS = ("ok", "warning", "critical", "emergency", "unknown", "evicted", "eviction_failed", "restored")
HOOK_TIMEOUT_S = 10.0


class ServerSettings(Struct, frozen=True, kw_only=True):
    kind: str
    name: str
    gpus: tuple[str, ...] = ()
    unit: str | None = None
    interrupt: bool = False
    url: str = ""
    api_key_file: Path | None = None
    test: tuple[str, ...] = ()
    unload: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    busy: tuple[str, ...] = ()
    timeout_s: float = 60.0


class ModelRule(Struct, frozen=True):
    match: str
    pinned: bool = False
    priority: int = 0


class HookSettings(Struct, frozen=True, kw_only=True):
    events: frozenset[str]
    command: tuple[str, ...] = ()
    webhook: str | None = None
    repeat_s: float | None = None
    timeout_s: float = HOOK_TIMEOUT_S


def read_server(entry: Section) -> ServerSettings:
    kind = entry.require("kind", one_of(*KINDS), "ollama")
    entry.allow(SERVER_KEYS + (COMMAND_KEYS if kind == "command" else HTTP_KEYS))
    if kind == "command":
        for key, example in (("test", "is-active"), ("unload", "stop")):
            if not entry.has(key):
                raise entry.error(key, f"is missing; add something like `{key}: [systemctl, {example}, my-server]`")
    default_url = f"http://127.0.0.1:{DEFAULT_PORTS[kind]}" if kind in DEFAULT_PORTS else ""
    return ServerSettings(
        kind=kind,
        name=entry.get("name", word, kind),
        gpus=entry.many("gpus", pci_address),
        unit=entry.get("unit", word, None),
        interrupt=entry.get("interrupt", units.flag, False),
        url=entry.get("url", _server_url, default_url),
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
    return ModelRule(
        entry.require("match", word, '"qwen*"'),
        entry.get("pinned", units.flag, False),
        entry.get("priority", units.integer, 0),
    )


def read_hook(entry: Section) -> HookSettings:
    if entry.has("command") == entry.has("webhook"):
        raise entry.error(None, "needs either `command` or `webhook`, and not both")
    events = frozenset(entry.many("events", one_of(*EVENTS)))
    if not events:
        raise entry.error("events", f"is missing; list some of {', '.join(EVENTS)}")
    return HookSettings(
        events=events,
        command=entry.argv("command"),
        webhook=entry.get("webhook", units.url, None),
        repeat_s=entry.get("repeat", duration_between("100ms", "7d"), None),
        timeout_s=entry.get("timeout", duration_between("10ms", "1h"), HOOK_TIMEOUT_S),
    )
