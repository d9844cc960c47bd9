"""What `setup` found, and what it would write."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vrammon.discovery.entries import block_text, entries_for
from vrammon.discovery.sightings import sightings
from vrammon.machine.files import Files
from vrammon.servers import KINDS
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.settings import ConfigError, Settings, units
from vrammon.setup.confirming import Confirmation, confirm
from vrammon.setup.editing import HEADING, with_servers


class Proposal(NamedTuple):
    found: list[Confirmation]
    entries: list[dict[str, object]]
    text: str  # the whole file


def propose(files: Files, settings: Settings, path: Path, *, gates: bool) -> Proposal:
    """Raises ConfigError if the file cannot be edited."""
    found = confirm(sightings(files, settings), settings)
    usable = [each for each in found if not each.problem]
    entries = entries_for(((each.sighting, each.url) for each in usable), settings, gates=gates)
    for entry, each in zip(entries, usable, strict=True):
        entry |= {"api_key_file": f"{entry.get('name', entry['kind'])}.key"} if each.needs_key else {}
    try:
        text = with_servers(path.read_bytes().decode() if path.exists() else HEADING, entries)
    except UnicodeDecodeError:
        text = None
    if text is None:
        raise ConfigError(
            f"{path} cannot be edited safely. Save it as UTF-8, or add these by hand:\n{block_text(entries)}"
        )
    return Proposal(found, entries, text)


def findings(proposal: Proposal, settings: Settings) -> Iterator[str]:
    yield from (
        f"Already configured: {server.name}" + f" at {server.url}" * bool(server.url) for server in settings.servers
    )
    for each in proposal.found:
        process = f"{each.sighting.kind} (pid {each.sighting.process.pid})"
        if each.problem:
            yield f"Left out {process} at {each.url}: {each.problem}. `vrammon doctor` has its lines."
        else:
            yield f"Found {process} at {each.url}" + ", which needs a key" * each.needs_key
    if not proposal.entries and not settings.servers:
        kinds = ", ".join(kind for kind, adapter in KINDS.items() if issubclass(adapter, HttpAdapter))
        yield "No running server was found, so vrammon will only watch."
        yield f"Start yours, and run `vrammon setup` again. It knows {kinds}."


def next_steps(proposal: Proposal, path: Path, *, for_the_service: bool) -> Iterator[str]:
    for entry in proposal.entries:
        name = entry.get("name", entry["kind"])
        if "api_key_file" in entry:
            access = " (root:vrammon, mode 640)" if for_the_service else " (mode 600)"
            yield f"{name} needs its API key: put that alone in {path.parent / str(entry['api_key_file'])}{access}."
        if "gate" in entry:
            adapter, port = KINDS[str(entry["kind"])], units.url_address(str(entry["url"]))[1]
            assert issubclass(adapter, HttpAdapter)
            yield f"Point {name}'s clients at http://{entry['gate']}"
            setting = adapter.port_setting.format(port=str(entry["gate"]).rpartition(":")[2])
            yield f"  Or leave the clients as they are, and give the gate port {port}:"
            yield f"  start {name} with {setting}, and swap the two ports in its entry."
    if any("gate" in entry for entry in proposal.entries):
        yield "Whoever can reach a gate can make other servers' models go, and a gate is down while vrammon is."
