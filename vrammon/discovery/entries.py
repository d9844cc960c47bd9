"""The configuration's lines for servers that were found."""

import json
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from vrammon.discovery.sightings import Sighting
from vrammon.servers import KINDS
from vrammon.settings import Settings, units
from vrammon.values.names import folded

FIRST_EPHEMERAL_PORT = 32768  # from here on, the kernel may hand a port to any outgoing connection

Entry = Mapping[str, object]


def entries_for(
    found: Sequence[tuple[Sighting, str]], settings: Settings, *, gates: bool, avoid: Collection[int] = ()
) -> list[dict[str, object]]:
    """Each is given with its URL. No gate gets a port to `avoid`."""
    names = {folded(server.name) for server in settings.servers}
    taken = ports_in(settings) | {units.url_address(url)[1] for _, url in found} | set(avoid)
    entries = []
    for sighting, url in found:
        entry = _stoppable(sighting) if sighting.is_one_model else {"kind": sighting.kind, "url": url}
        usual = name = str(entry.pop("name", sighting.kind))
        while folded(name) in names:
            name = f"{usual}-{units.url_address(url)[1]}" if name == usual else f"{name}-2"
        names.add(folded(name))
        if gates and "url" in entry:
            entry["gate"] = free_gate(sighting.kind, taken)
        entries.append({"kind": entry["kind"]} | ({"name": name} if name != entry["kind"] else {}) | entry)
    return entries


def ports_in(settings: Settings) -> set[int]:
    addresses = [settings.listen, *(gate for server in settings.servers for gate in server.gates)]
    addresses += [units.url_address(server.url) for server in settings.servers if server.url]
    return {address[1] for address in addresses if address}


def free_gate(kind: str, taken: set[int]) -> str:
    """The first free port above the kind's usual one, which is added to `taken`."""
    usual_ports = {adapter.port for adapter in KINDS.values()}
    for port in range((KINDS[kind].port or 0) + 1, FIRST_EPHEMERAL_PORT):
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


def _stoppable(sighting: Sighting) -> dict[str, object]:
    unit = sighting.process.unit or ""
    unit = unit if unit.endswith(".service") and not unit.startswith("user@") else "YOUR.service"
    verbs = ("test", "is-active"), ("unload", "stop"), ("restore", "start")
    commands = {key: ["systemctl", verb, unit] for key, verb in verbs}
    return {"kind": "command", "name": sighting.process.name, "unit": unit, "interrupt": True, **commands}
