"""Servers by their processes, and the ports at which each may be. No port is scanned, and nothing is contacted."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from vrammon.discovery.containers import describe_container
from vrammon.machine.files import Files
from vrammon.machine.identity import Identities, Listener, listeners, parent_of, uid_of
from vrammon.servers import KINDS
from vrammon.servers.llamacpp import LlamaCpp
from vrammon.settings import Settings, units
from vrammon.values.addresses import Address, address_text, is_any
from vrammon.values.hardware import Process
from vrammon.values.models import ServerSettings

MOST_GUESSES = 16  # root has many listeners, and each may take seconds to disappoint


class Sighting(NamedTuple):
    process: Process
    kind: str
    urls: dict[int, str]  # by port, in the order to try them
    is_guess: bool  # they are not known to be its own
    hosts: dict[int, str]  # by port: where it listens, which may be everywhere

    @property
    def is_one_model(self) -> bool:
        """A llama-server that is no router can only be stopped."""
        return self.kind == LlamaCpp.kind and bool(self.process.weights)

    @property
    def likeliest_url(self) -> str:
        """Without asking. Root's lowest port is more often sshd's than a container's."""
        is_shared_user = self.is_guess and (self.process.container or self.process.user == "root")
        preferred = (*self.process.kind_ports, KINDS[self.kind].port) if is_shared_user else ()
        return self.urls[next(port for port in (*preferred, *self.urls) if port in self.urls)]


def sightings(files: Files, settings: Settings) -> list[Sighting]:
    """Those that the settings lack. Those whose ports are known come first, and no guess gets one of these."""
    every = sorted(listeners(files).values())
    seen = [_sight(files, process, every) for process in (Identities(files).servers() if files.is_live else ())]
    seen = [sighting for sighting in seen if not _is_in_a_configured_container(sighting.process, settings)]
    unmatched = [server for server in settings.servers if seen and _is_here(server)]
    gates = [gate for server in settings.servers for gate in server.gates]
    taken = {address[1] for address in (settings.listen, *gates) if address}
    taken |= {units.url_address(server.url)[1] for server in unmatched if server.url}
    found = []
    for sighting in sorted(seen, key=lambda each: each.is_guess):
        if entry := next((server for server in unmatched if _is_entry_of(server, sighting)), None):
            unmatched.remove(entry)
        elif urls := {port: url for port, url in sighting.urls.items() if port not in taken}:
            found.append(sighting._replace(urls=urls))
        taken |= set() if sighting.is_guess else sighting.urls.keys()
    return found


def url_at(address: Address) -> str:
    """Returns the URL at which this machine reaches a listener."""
    host, port = address
    return f"http://{address_text((units.LOOPBACK if is_any(host) else host, port))}"


def names_in(settings: Settings) -> set[str]:
    """Returns every word of the settings that may name a unit or a container, with and without `.service`."""
    words = {word for server in settings.servers for word in (server.unit, server.container, *server.unload) if word}
    return words | {f"{word}.service" for word in words}


def _is_in_a_configured_container(process: Process, settings: Settings) -> bool:
    """Whether the process is in the container of a service. Only the runtime knows a container's name."""
    services = [server for server in settings.servers if server.kind == "service"]
    if not (process.container and services):
        return False
    if container := describe_container(process.container):
        return bool({container.name, container.unit} & names_in(settings))
    return any(server.container for server in services)  # This user may not ask, so it could be any of them.


def _sight(files: Files, process: Process, every: Sequence[Listener]) -> Sighting:
    kind = process.kind or ""
    usual, is_runner = KINDS[kind].port or 0, process.weights and KINDS[kind].abilities.hides_loading
    own = set() if is_runner else set(process.kind_ports)
    may_look = not is_runner and not process.container and _shows_sockets(files, process.pid)
    if may_look and not own:  # a wrapper, whose child is the one that listens
        own = _ports_of_children(files, process.pid)
    is_guess = not own or bool(process.container)  # a container's ports may be mapped to others
    uid = uid_of(files, process.pid)
    of_its_user = {each.port for each in every if each.uid == uid} if is_guess and not may_look else set()

    def usual_first(ports: set[int]) -> list[int]:
        return sorted(ports, key=lambda port: (port != usual, port))

    ports = [*usual_first(own), *usual_first(of_its_user)[:MOST_GUESSES], *[usual] * is_guess]
    hosts = dict.fromkeys(ports, units.LOOPBACK) | {each.port: each.host for each in reversed(every)}
    urls = {port: url_at((hosts[port], port)) for port in ports}
    return Sighting(process, kind, urls, is_guess, hosts)


def _shows_sockets(files: Files, pid: int) -> bool:
    targets = (files.link_name(f"proc/{pid}/fd/{fd}") or "" for fd in files.listing(f"proc/{pid}/fd"))
    return any(target.startswith("socket:") for target in targets)


def _ports_of_children(files: Files, pid: int) -> set[int]:
    identities = Identities(files)
    children = (each for each, _ in identities.command_lines() if parent_of(files, each) == pid)
    described = (identities.describe(child) for child in children)
    inherited = identities.describe(pid).ports
    return {port for child in described if not child.weights for port in child.ports - inherited}


def _is_here(server: ServerSettings) -> bool:
    from vrammon.plumbing.http import is_this_machine

    is_placed = server.gpus or server.unit or not server.url
    return bool(is_placed or asyncio.run(is_this_machine(units.url_address(server.url)[0])))


def _is_entry_of(server: ServerSettings, sighting: Sighting) -> bool:
    process = sighting.process
    if server.unit and {server.unit, f"{server.unit}.service", server.unit[:12]} & {process.unit, process.container}:
        return True
    if not server.url:
        return bool(process.unit and {process.unit, process.unit.removesuffix(".service")} & set(server.unload))
    if server.kind in ("service", "command"):  # Either may be any program.
        return not sighting.is_guess and units.url_address(server.url)[1] in sighting.urls
    # Where its port cannot be seen at all, an entry of its kind that fits no other process is taken to be its own.
    is_unseen = sighting.is_guess and (bool(process.container) or len(sighting.urls) == 1)
    return server.kind == sighting.kind and (is_unseen or units.url_address(server.url)[1] in sighting.urls)
