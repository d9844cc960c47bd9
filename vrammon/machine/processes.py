"""Which processes hold GPU memory."""

from collections.abc import Iterable, Mapping, Sequence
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
ANY = "*"  # in place of the nodes of a card that sysfs shows none for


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
        off_limits = self._nodes_that_would_wake(cards.values(), thorough)

        # Descriptors that were duplicated, inherited or passed on are one client.
        clients: dict[tuple[str, str], dict[int, Client]] = {}
        for pid in filter(None, map(whole_number, names)):
            for client in self._clients(pid, off_limits):
                self._holders.add(str(pid))
                if client.gpu in cards:
                    clients.setdefault((client.gpu, client.id or f"pid {pid}"), {})[pid] = client
        holdings: Holdings = {}
        for (gpu, _), sharers in clients.items():
            pid = min(sharers, key=self._claim) if len(sharers) > 1 else next(iter(sharers))
            held = self._drivers[cards[gpu].vendor].held_by(sharers[pid])
            if held and (held.vram or held.gtt):
                before = holdings.setdefault(pid, {}).get(gpu, Held(0))
                holdings[pid][gpu] = Held((before.vram or 0) + (held.vram or 0), before.gtt + held.gtt)
        return holdings

    def _claim(self, pid: int) -> tuple[bool, int, int]:
        """A client is the oldest process's that uses it. Pids wrap round, so a child's may be the lower."""
        return self._files.text(f"proc/{pid}/comm") in KEEPERS, started_at(self._files, pid) or 0, pid

    def _nodes_that_would_wake(self, cards: Iterable[Card], thorough: bool) -> set[str]:
        wakeful = {card.id for card in cards if self._drivers[card.vendor].fdinfo_wakes_it}
        if thorough or wakeful.difference(self._wakeful_nodes.values()):
            self._wakeful_nodes = self._find_wakeful_nodes()
        nodes = [
            *self._wakeful_nodes.items(),
            *((ANY, gpu) for gpu in wakeful.difference(self._wakeful_nodes.values())),
        ]
        return {node for node, gpu in nodes if not gpu or pci.is_asleep(self._files, gpu)}

    def _clients(self, pid: int, off_limits: set[str]) -> list[Client]:
        clients = []
        try:
            for fd in self._drm_descriptors(pid, off_limits):
                try:
                    clients.append(parse_client(self._files.read(f"proc/{pid}/fdinfo/{fd}")))
                except FileNotFoundError:
                    continue
        except PermissionError:
            self._denied.add(str(pid))
        except OSError:
            pass  # it has ended
        return list(filter(None, clients))

    def _drm_descriptors(self, pid: int, off_limits: set[str]) -> list[str]:
        try:
            descriptors = self._files.names(f"proc/{pid}/fd")
        except OSError:
            # CAP_SYS_PTRACE opens fdinfo/ but not fd/, so every descriptor has to be read, whichever card's it is.
            every = self._files.names(f"proc/{pid}/fdinfo")
            return [] if off_limits else every
        found = []
        for fd in descriptors:
            try:
                target = self._files.link(f"proc/{pid}/fd/{fd}")
            except FileNotFoundError:
                continue
            if "/dri/" in target and off_limits.isdisjoint((ANY, target.rpartition("/")[2])):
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
