"""The entries of the configuration's lists: servers, models and hooks."""

import re
from itertools import combinations
from typing import Annotated, Literal

from msgspec import Struct, field, structs

from vrammon.servers import KINDS
from vrammon.servers.service import names as service_names
from vrammon.settings import units
from vrammon.settings.section import Section, duration_between, keys_of, one_of, word
from vrammon.values.addresses import Address, address_text, clash
from vrammon.values.models import ServerSettings
from vrammon.values.pci import pci_address
from vrammon.values.reports import EVENTS

SERVER_KEYS = ("kind", "name", "gpus", "unit", "interrupt")
HTTP_KEYS = ("url", "gate", "hosts", "api_key_file")
PATH_KEYS = ("health", "passive")
COMMAND_KEYS = ("test", "unload", "restore", "busy", "timeout")
MORE_KEYS_BY_KIND = {"service": ("container", *PATH_KEYS, "timeout"), "command": COMMAND_KEYS + PATH_KEYS}
ALL_SERVER_KEYS = (*SERVER_KEYS, *HTTP_KEYS, "container", *PATH_KEYS, *COMMAND_KEYS)
COMMAND_TIMEOUT_S = 60.0
START_TIMEOUT_S = 300.0  # A service may compile kernels, or read its model from a slow disk.
DEFAULT_PASSIVE_PATHS: tuple[str, ...] = ("/v1/models",)
MAX_PASSIVE_PATHS = 32  # vrammon fetches each of them after every start.
MAX_GATE_ADDRESSES = 8  # Each has its own limits on connections, and so on memory.
HOOK_ACTIONS = ("command", "webhook", "notify")
HOOK_KEYS = ("events", *HOOK_ACTIONS, "repeat", "timeout")
HOOK_TIMEOUT_S = 10.0


class ModelRule(Struct, frozen=True):
    match: Annotated[str, word]
    pinned: Annotated[bool, units.flag] = False
    priority: Annotated[int, units.integer] = 0
    needs: Annotated[int | None, units.size] = None
    ttl_s: Annotated[float | None, duration_between("100ms", "365d")] = field(name="ttl", default=None)
    warm: Annotated[bool, units.flag] = False
    max_wait_s: Annotated[float | None, duration_between("0s", "1d")] = field(name="max_wait", default=None)
    on_timeout: Annotated[Literal["refuse", "forward"], one_of("refuse", "forward")] = "refuse"


MODEL_KEYS = keys_of(ModelRule)


class HookSettings(Struct, frozen=True, kw_only=True):
    events: frozenset[str]
    command: tuple[str, ...] = ()
    webhook: str | None = None
    notify: str | None = None
    repeat_s: float | None = None
    timeout_s: float = HOOK_TIMEOUT_S


def read_server(entry: Section) -> ServerSettings:
    kind = entry.require("kind", one_of(*KINDS), "ollama")
    entry.allow(SERVER_KEYS + HTTP_KEYS + MORE_KEYS_BY_KIND.get(kind, ()))
    port = KINDS[kind].port
    server = ServerSettings(
        kind=kind,
        name=entry.get("name", word, kind),
        gpus=entry.many("gpus", pci_address),
        unit=entry.get("unit", word, None),
        interrupt=entry.get("interrupt", units.flag, False),
        url=entry.get("url", _server_url, f"http://{units.LOOPBACK}:{port}" if port else ""),
        gates=_gate_addresses(entry),
        hosts=frozenset(entry.many("hosts", units.host_name)),
        api_key_file=entry.file("api_key_file"),
        test=entry.argv("test"),
        unload=entry.argv("unload"),
        restore=entry.argv("restore"),
        busy=entry.argv("busy"),
        timeout_s=entry.get("timeout", duration_between("100ms", "1h"), COMMAND_TIMEOUT_S),
    )
    if kind == "service":
        return _with_http_paths(entry, _with_unit_or_container(entry, server))
    if kind == "command":
        _require_commands(entry)
        if any(map(entry.has, HTTP_KEYS + PATH_KEYS)):
            return _with_http_paths(entry, server)
    return server


def _gate_addresses(entry: Section) -> tuple[Address, ...]:
    addresses = tuple(address for address in entry.many("gate", units.gate_address) if address)
    if len(addresses) > MAX_GATE_ADDRESSES:
        raise entry.error("gate", f"has {len(addresses)} addresses; the most is {MAX_GATE_ADDRESSES}")
    for one, other in combinations(addresses, 2):
        if clash(one, other):
            raise entry.error("gate", f"{address_text(one)} and {address_text(other)} overlap; keep one of them")
    return addresses


def _require_commands(entry: Section) -> None:
    for key, verb in (("test", "is-active"), ("unload", "stop")):
        if not entry.has(key):
            raise entry.error(key, f"is missing; add something like `{key}: [systemctl, {verb}, my-server]`")


def _with_unit_or_container(entry: Section, server: ServerSettings) -> ServerSettings:
    """Adds what runs a service, which also gives the service its default name."""
    unit = entry.get("unit", service_names.unit_name, None)
    container = entry.get("container", service_names.container_name, None)
    runs_in = unit or container
    if not runs_in or (unit and container):
        raise entry.error(None, "a service needs either `unit: whisper.service` or `container: kokoro`, and not both")
    name = entry.get("name", word, runs_in.removesuffix(".service"))
    return structs.replace(server, name=name, unit=unit, container=container)


def _with_http_paths(entry: Section, server: ServerSettings) -> ServerSettings:
    """Adds what vrammon needs to tell when a service is ready, and which requests only poll it."""
    entry.require("url", _server_url, "http://127.0.0.1:8880")
    passive = DEFAULT_PASSIVE_PATHS
    if entry.has("passive"):
        passive = entry.many("passive", _http_path)
    if len(passive) > MAX_PASSIVE_PATHS:
        raise entry.error("passive", f"has {len(passive)} paths; the most is {MAX_PASSIVE_PATHS}")
    timeout_s = server.timeout_s if entry.has("timeout") else START_TIMEOUT_S
    return structs.replace(server, health=entry.get("health", _http_path, None), passive=passive, timeout_s=timeout_s)


def _http_path(text: str) -> str:
    path = word(text)
    if path.lower() in (*units.YES, *units.NO, "none"):
        raise ValueError(f"{path!r} is no path; give one such as /health, leave the key out, or write `passive: []`")
    if "," in path:
        raise ValueError("must be one exact path; put the paths of `passive` in brackets, as in [/v1/models, /props]")
    if not re.fullmatch(r"[\w.~/@:+=-]+", path, re.ASCII) or "://" in path:
        raise ValueError("must be one exact path, such as /health, with no host, query or pattern")
    return "/" + path.removeprefix("/")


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
