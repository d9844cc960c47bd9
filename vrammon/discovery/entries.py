"""The configuration's lines for servers that were found."""

import json
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from vrammon.servers import KINDS
from vrammon.settings import Settings, units
from vrammon.values.names import folded

FIRST_EPHEMERAL_PORT = 32768  # from here on, the kernel may hand a port to any outgoing connection
FIRST_UNPRIVILEGED_PORT = 1024
SPARE_PORT = 8800  # A service's gate lies above this if no port near the service's own can be used.

Entry = Mapping[str, object]


def entries_for(
    drafts: Sequence[Entry], settings: Settings, *, gates: bool, avoid: Collection[int] = ()
) -> list[dict[str, object]]:
    """Gives each draft a gate, and a name if its default is taken. No gate gets a port to `avoid`."""
    names = {folded(server.name) for server in settings.servers}
    taken = ports_in(settings) | set(map(port_of, drafts)) | set(avoid)
    entries = []
    for draft in drafts:
        name = name_of(draft)
        if folded(name) in names:
            name = f"{name}-{port_of(draft)}"
        while folded(name) in names:
            name = f"{name}-2"
        names.add(folded(name))
        entry = {"kind": draft["kind"]}
        if name != name_of(draft):
            entry["name"] = name
        entry |= draft
        if gates:
            entry["gate"] = free_gate(str(draft["kind"]), taken, port_of(draft))
        entries.append(entry)
    return entries


def name_of(entry: Entry) -> str:
    """Returns the name that the settings will give this server."""
    if "name" in entry:
        return str(entry["name"])
    return str(entry.get("unit") or entry.get("container") or entry["kind"]).removesuffix(".service")


def port_of(entry: Entry) -> int:
    return units.url_address(str(entry["url"]))[1]


def ports_in(settings: Settings) -> set[int]:
    addresses = [settings.listen, *(gate for server in settings.servers for gate in server.gates)]
    addresses += [units.url_address(server.url) for server in settings.servers if server.url]
    return {address[1] for address in addresses if address}


def free_gate(kind: str, taken: set[int], own_port: int = 0) -> str:
    """Returns the first free port above the kind's usual one, or else above the server's own, and takes it."""
    if own_port not in range(FIRST_UNPRIVILEGED_PORT, FIRST_EPHEMERAL_PORT - 1000):  # Some ports above it may be taken.
        own_port = SPARE_PORT
    usual_ports = {adapter.port for adapter in KINDS.values()}
    for port in range((KINDS[kind].port or own_port) + 1, FIRST_EPHEMERAL_PORT):
        if port not in taken and port not in usual_ports:
            with suppress(OSError), socket.create_server((units.LOOPBACK, port)):
                taken.add(port)
                return f"{units.LOOPBACK}:{port}"
    raise OSError(f"no port below {FIRST_EPHEMERAL_PORT} is free")


def flow_text(entry: Entry) -> str:
    return "{" + ", ".join(f"{key}: {_value_text(value)}" for key, value in entry.items()) + "}"


def block_text(entries: Collection[Entry]) -> str:
    return "servers:\n" + "".join(f"  - {flow_text(entry)}\n" for entry in entries)


def _value_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value_text, value))}]"
    return value if isinstance(value, str) and re.fullmatch(r"[a-zA-Z][\w.-]*", value) else json.dumps(value)
