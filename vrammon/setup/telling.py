"""What `setup` says of the servers and the file: before it asks, and when it has finished."""

from collections.abc import Iterator

from vrammon.discovery.entries import flow_text, free_gate, ports_in
from vrammon.servers import KINDS
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.settings import places, units
from vrammon.setup.editing import others_may_read
from vrammon.setup.proposal import Proposal, name_of
from vrammon.values.addresses import address_text


def findings(proposal: Proposal, *, gates: bool) -> Iterator[str]:
    taken = ports_in(proposal.settings) | {
        int(str(each.get("gate", 0)).rpartition(":")[2]) for each in proposal.entries
    }
    for server in proposal.settings.servers:
        urls = " and ".join(f"http://{address_text(address)}" for address in server.gates)
        gate = f"its gate at {urls}" if urls else "no gate"
        yield f"Already configured: {server.name}" + f" at {server.url}, with {gate}" * bool(server.url)
        if server.url and not server.gates and gates:
            yield f'  To make room before its loads, add `gate: "{free_gate(server.kind, taken)}"` to its entry.'
    for each in proposal.found:
        server_at = f"{each.sighting.kind} (pid {each.sighting.process.pid}) at {each.url}"
        if each.problem:
            yield f"Left out {server_at}: {each.problem}."
        else:
            yield f"Found {server_at}" + ", which needs a key" * each.needs_key
        if each.obstacle:
            yield f"  Its models cannot go yet: {each.obstacle}."
    if not proposal.entries and not proposal.settings.servers:
        kinds = ", ".join(kind for kind, adapter in KINDS.items() if issubclass(adapter, HttpAdapter))
        yield f"No {'other ' * bool(proposal.found)}running server was found, so vrammon will only watch."
        yield "Start yours, and run `vrammon setup` again."
        yield f"It knows {kinds}."
    elif not proposal.found:
        yield "No new server was found."


def changes(proposal: Proposal) -> Iterator[str]:
    path = proposal.path
    if proposal.entries:
        yield f"This goes into {path}, under `servers`:"
        yield from (f"  - {flow_text(entry)}" for entry in proposal.entries)
    elif proposal.before is None:
        yield f"{path} will be made, with no servers."
    if others_may_read(path):
        yield f"{path} will no longer be for others to read."
    if proposal.before is None and path == places.user_config() and places.system_config().exists():
        yield f"For this user, it takes the place of {places.system_config()}."


def next_steps(proposal: Proposal, *, for_the_service: bool) -> Iterator[str]:
    for entry in proposal.entries:
        if "api_key_file" in entry:
            file, access = proposal.path.parent / str(entry["api_key_file"]), "root:vrammon, mode 640"
            yield ""
            yield f"{name_of(entry)} needs its API key. Put that, alone, in this file:"
            yield f"  {file} ({access if for_the_service else 'mode 600'})"
    gated = [entry for entry in proposal.entries if "gate" in entry]
    for entry in gated:
        name, adapter, port = name_of(entry), KINDS[str(entry["kind"])], units.url_address(str(entry["url"]))[1]
        assert issubclass(adapter, HttpAdapter)
        host = next(each.sighting.hosts[port] for each in proposal.found if each.url == entry["url"])
        gate_port = int(str(entry["gate"]).rpartition(":")[2])
        setting = adapter.port_setting.format(port=gate_port, address=address_text((host, gate_port)))
        yield ""
        yield f"Point {name}'s clients at http://{entry['gate']}"
        yield f"  Or leave the clients as they are, and give the gate port {port} instead:"
        yield f"  1. Stop {name}."
        yield "  2. Swap the two ports in its entry, and run `vrammon setup` again."
        if host != units.LOOPBACK:
            yield f'     For the clients that it has now, the gate must read "{address_text((host, port))}".'
        yield f"  3. Start {name} with {setting}"
    if gated:
        yield ""
        yield "A gate makes room before a model loads. Whoever can reach a gate can make other"
        yield "servers' models go, and a gate is down while vrammon is."
