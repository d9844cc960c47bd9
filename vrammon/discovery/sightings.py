"""Servers by their processes, and the ports at which each may be. No port is scanned, and nothing is contacted."""

from typing import NamedTuple
from urllib.parse import urlsplit

from vrammon.machine.files import Files
from vrammon.machine.identity import Identities, listeners, uid_of
from vrammon.servers import KINDS
from vrammon.settings import Settings
from vrammon.values.addresses import Address, address_text, is_any, overlap
from vrammon.values.hardware import Process
from vrammon.values.models import ServerSettings

LOOPBACK = "127.0.0.1"
MOST_GUESSES = 16


class Sighting(NamedTuple):
    process: Process
    kind: str
    addresses: list[Address]  # the likeliest first
    is_guess: bool  # they are not known to be its own

    @property
    def is_one_model(self) -> bool:
        """A llama-server that is no router can only be stopped."""
        return bool(self.process.weights) and not KINDS[self.kind].abilities.hides_loading

    @property
    def urls(self) -> list[str]:
        return [f"http://{address_text(address)}" for address in self.addresses]


def sightings(files: Files, settings: Settings) -> list[Sighting]:
    """Those that the settings lack."""
    every = sorted(listeners(files).values())
    hosts = {each.port: LOOPBACK if is_any(each.host) else each.host for each in reversed(every)}
    ours = [address for address in (settings.listen, *(server.gate for server in settings.servers)) if address]
    found = []
    for process in Identities(files).servers() if files.is_live else ():
        kind = process.kind or ""
        usual, is_runner = KINDS[kind].port or 0, process.weights and KINDS[kind].abilities.hides_loading
        own = sorted(() if is_runner else process.kind_ports, key=lambda port: (port != usual, port))
        guesses = []
        if not own or process.container:  # it may not be looked into, or its ports are mapped to others
            of_its_user = [each.port for each in every if each.uid == uid_of(files, process.pid)]
            guesses = [*sorted(of_its_user, key=lambda port: port != usual)[:MOST_GUESSES], usual]
        addresses = [(hosts.get(port, LOOPBACK), port) for port in dict.fromkeys((*own, *guesses))]
        addresses = [address for address in addresses if not any(overlap(address, each) for each in ours)]
        sighting = Sighting(process, kind, addresses, bool(guesses))
        if addresses and not any(_is_entry_of(server, sighting) for server in settings.servers):
            found.append(sighting)
    return found


def _is_entry_of(server: ServerSettings, sighting: Sighting) -> bool:
    process = sighting.process
    if server.unit and {server.unit, f"{server.unit}.service", server.unit[:12]} & {process.unit, process.container}:
        return True
    if not server.url:
        return bool(process.unit and {process.unit, process.unit.removesuffix(".service")} & set(server.unload))
    is_its_port = urlsplit(server.url).port in [port for _, port in sighting.addresses]
    return server.kind == sighting.kind and (is_its_port or (sighting.is_guess and len(sighting.addresses) == 1))
