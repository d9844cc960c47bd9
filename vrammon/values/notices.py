"""What is amiss with a server or the daemon, and the remedy. `status`, `top`, `doctor` and the page share the words."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from vrammon.values.addresses import is_any
from vrammon.values.messages import SERVER_DOWN_REMEDY
from vrammon.values.reports import ServerState, Status

Kind = Literal["down", "gate", "bypassed", "failed", "hanging", "no_gpu", "reload"]

KEY_SETTING = "api_key_file"  # Every cause that concerns a server's key names this setting.
KEY_REMEDY = f"Give its entry an `{KEY_SETTING}` that holds its key. Until then none of its models can be evicted."
GATE_REMEDY = "Free that address or bring it up, or give the gate another. It is tried again every 2 s."
SHORT_LOAD_REMEDY = "Set `needs` for it under `models`, or use a smaller model or context. Its server's log says more."
HANG_REMEDY = "`vrammon unload` with its name clears it. If that does not, restart the server."
NO_GPU_REMEDY = (
    "Nothing is evicted for it until one of its loads takes GPU memory. "
    "Restart it, and see in its log whether it finds the GPU."
)


class Notice(Struct, frozen=True):
    """`problem` and `remedy` are whole sentences, with commands and settings in backticks."""

    kind: Kind
    server: str | None
    problem: str
    remedy: str


def notices_of(status: Status) -> list[Notice]:
    notices = [notice for server in status.servers for notice in server_notices(server)]
    if reload := reload_notice(status):
        notices.append(reload)
    return notices


def server_notices(server: ServerState) -> Iterator[Notice]:
    name = server.name
    if server.up is False:
        where = f" at {server.url}" if server.url else ""
        yield Notice("down", name, f"Server {name} {down_state(server)}{where}: {server.cause}.", down_remedy(server))
    if server.gate_cause:
        state = "partly closed" if server.gate else "closed"
        yield Notice("gate", name, f"The gate of {name} is {state}: {server.gate_cause}.", GATE_REMEDY)
    if server.bypassed and server.gate:
        problem = f"A client of {name} bypassed its gate in the last day, so no room was made for its load."
        yield Notice("bypassed", name, problem, _bypass_remedy(server.gate, server.url))
    for model in server.failed_loads:
        remedy = (
            SHORT_LOAD_REMEDY
            if server.gate or server.gate_cause
            else "A gate would make room first: see `vrammon doctor`."
        )
        yield Notice("failed", name, f"{model} failed to load on {name}.", remedy)
    for model in server.hanging_loads:
        yield Notice("hanging", name, f"The load of {model} on {name} seems to hang.", HANG_REMEDY)
    if server.takes_no_gpu:
        yield Notice("no_gpu", name, f"The last load of {name} had room on the GPU, but ran on the CPU.", NO_GPU_REMEDY)


def reload_notice(status: Status) -> Notice | None:
    if status.reload_refused is None:
        return None
    problem = f"The last reload was refused, so the old settings still hold: {status.reload_refused.rstrip('.')}."
    return Notice("reload", None, problem, "Correct that, and reload again. `vrammon check-config` checks a file.")


def down_state(server: ServerState) -> str:
    return "cannot be used" if _lacks_key(server) else "is down"


def down_remedy(server: ServerState) -> str:
    return KEY_REMEDY if _lacks_key(server) else SERVER_DOWN_REMEDY


def _lacks_key(server: ServerState) -> bool:
    return KEY_SETTING in (server.cause or "")


def _bypass_remedy(gate: str, url: str | None) -> str:
    parts = urlsplit(gate)
    # A client cannot be sent to a wildcard address.
    address = f"port {parts.port} of this machine" if is_any(parts.hostname or "") else gate
    instead = f" instead of {url}" if url else ""
    return f"Send its clients to {address}{instead}. `vrammon history --all` shows what was loaded, and when."
