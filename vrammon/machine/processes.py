"""Which processes hold GPU memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from vrammon.machine import pci
from vrammon.machine.drivers.driver import Driver, Holdings
from vrammon.machine.fdinfo import Client, parse_client
from vrammon.machine.files import Files, whole_number
from vrammon.machine.identity import Identities, started_at
from vrammon.values.hardware import Card, Held, Process

YOUNG_SCANS = 3  # a new process may open the GPU a little after it starts
KEEPERS = ("systemd", "systemd-logind", "elogind", "elogind-daemon", "seatd")  # they keep a compositor's descriptor


class Scan(NamedTuple):
    processes: tuple[Process, ...] = ()
    denied: int = 0  # processes whose fdinfo may not be read
    problem: str | None = None


class Scanner:
    """A thorough scan looks at every process. A quick one looks at known holders and newcomers. Both block."""

    def __init__(self, files: Files, drivers: Mapping[str, Driver]) -> None:
        self._files, self._drivers = files, drivers
        self._seen: set[str] = set()
        self._young: dict[str, int] = {}
        self._holders: set[str] = set()
        self._denied: set[str] = set()
        self._wakeful_nodes: dict[str, str] = {}  # DRM nodes whose fdinfo wakes their GPU, with its address
        self._identities: dict[tuple[int, int | None], Process] = {}

    def scan(self, cards: Sequence[Card], *, thorough: bool) -> Scan:
        with_clients = {card.id: card for card in cards if card.has_drm_clients}
        holdings = self._from_fdinfo(with_clients, thorough) if with_clients else {}
        names, problem = dict[int, str](), None
        for vendor in dict.fromkeys(card.vendor for card in cards):
            try:
                names |= self._drivers[vendor].add_holders([card for card in cards if card.vendor == vendor], holdings)
            except OSError as error:
                problem = str(error)
        return Scan(self._identify(holdings, names, thorough), len(self._denied), problem)

    def _from_fdinfo(self, cards: Mapping[str, Card], thorough: bool) -> Holdings:
        present = set(self._files.listing("proc"))
        newcomers = present - self._seen if self._seen else set()
        self._young = {name: left - 1 for name, left in self._young.items() if left > 1}
        self._young |= dict.fromkeys(newcomers, YOUNG_SCANS)
        names = present if thorough else (self._holders | self._young.keys()) & present
        self._seen, self._holders, self._denied = present, set(), (self._denied & present) - names
        if thorough:
            self._wakeful_nodes = self._find_wakeful_nodes()
        asleep = {node for node, gpu in self._wakeful_nodes.items() if not gpu or pci.is_asleep(self._files, gpu)}
        asleep |= {card.id for card in cards.values() if self._would_wake(card)}

        # Descriptors that were duplicated, inherited or passed on are one client.
        clients: dict[tuple[str, str], tuple[int, Client]] = {}
        for pid in sorted(filter(None, map(whole_number, names))):
            for client in self._clients(pid, asleep):
                self._holders.add(str(pid))
                identity = client.gpu, client.id or f"pid {pid}"
                if client.gpu in cards and (identity not in clients or self._only_keeps(clients[identity][0], pid)):
                    clients[identity] = pid, client
        holdings: Holdings = {}
        for pid, client in clients.values():
            held = self._drivers[cards[client.gpu].vendor].held_by(client)
            if held and (held.vram or held.gtt):
                before = holdings.setdefault(pid, {}).get(client.gpu, Held(0))
                holdings[pid][client.gpu] = Held((before.vram or 0) + (held.vram or 0), before.gtt + held.gtt)
        return holdings

    def _only_keeps(self, first: int, second: int) -> bool:
        return first != second and self._files.text(f"proc/{first}/comm") in KEEPERS

    def _would_wake(self, card: Card) -> bool:
        return self._drivers[card.vendor].fdinfo_wakes_it and pci.is_asleep(self._files, card.id)

    def _clients(self, pid: int, asleep: set[str]) -> list[Client]:
        clients = []
        try:
            for fd in self._drm_descriptors(pid, asleep):
                try:
                    clients.append(parse_client(self._files.read(f"proc/{pid}/fdinfo/{fd}")))
                except FileNotFoundError:
                    continue
        except PermissionError:
            self._denied.add(str(pid))
        except OSError:
            pass  # it has ended
        return list(filter(None, clients))

    def _drm_descriptors(self, pid: int, asleep: set[str]) -> list[str]:
        try:
            descriptors = self._files.names(f"proc/{pid}/fd")
        except OSError:
            # CAP_SYS_PTRACE opens fdinfo/ but not fd/, so every descriptor has to be read, whichever card's it is.
            every = self._files.names(f"proc/{pid}/fdinfo")
            return [] if asleep else every
        found = []
        for fd in descriptors:
            try:
                target = self._files.link(f"proc/{pid}/fd/{fd}")
            except FileNotFoundError:
                continue
            if "/dri/" in target and target.rpartition("/")[2] not in asleep:
                found.append(fd)
        return found

    def _find_wakeful_nodes(self) -> dict[str, str]:
        modules = {driver.module for driver in self._drivers.values() if driver.fdinfo_wakes_it}
        return {
            node: self._files.link_name(f"sys/class/drm/{node}/device") or ""
            for node in self._files.listing("sys/class/drm")
            if self._files.link_name(f"sys/class/drm/{node}/device/driver") in modules
        }

    def _identify(self, holdings: Holdings, names: dict[int, str], thorough: bool) -> tuple[Process, ...]:
        identities, known = Identities(self._files), self._identities
        self._identities = {}
        for pid in sorted(holdings):
            key = pid, started_at(self._files, pid)
            settled = key in known and not thorough and str(pid) not in self._young
            self._identities[key] = known[key] if settled else identities.describe(pid, names.get(pid) or "unknown")
        return tuple(structs.replace(process, held=holdings[process.pid]) for process in self._identities.values())
