"""Which processes hold GPU memory."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from vrammon.machine.fdinfo import Client, parse_client
from vrammon.machine.files import Files, whole_number
from vrammon.machine.lineage import Lineages, started_at
from vrammon.machine.nvidia import App
from vrammon.values.hardware import Card, Held, Process

KFD_PROCESSES = "sys/class/kfd/kfd/proc"
YOUNG_SCANS = 3  # a new process may open the GPU a little after it starts


class Scan(NamedTuple):
    processes: tuple[Process, ...] = ()
    denied: int = 0  # processes whose fdinfo may not be read


class Scanner:
    """A thorough scan looks at every process. A quick one looks at known holders and newcomers. Both block."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._seen: set[str] = set()
        self._young: dict[str, int] = {}
        self._holders: set[str] = set()
        self._denied: set[str] = set()
        self._other_drivers: set[str] = set()
        self._identities: dict[tuple[int, int | None], Process] = {}

    def scan(self, cards: Sequence[Card], apps: Sequence[App], *, thorough: bool) -> Scan:
        amd = {card.id: card for card in cards if card.vendor == "amd"}
        held = self._from_fdinfo(amd, thorough) if amd else {}
        if amd:
            self._add_kfd(amd, held)
        for app in apps:
            before = held.setdefault(app.pid, {}).get(app.gpu, Held(0)).vram  # one row for each MIG instance
            held[app.pid][app.gpu] = Held(None if app.bytes is None or before is None else before + app.bytes)
        processes = self._identify(held, {app.pid: app.name for app in apps}, thorough)
        return Scan(processes, len(self._denied))

    def _from_fdinfo(self, amd: dict[str, Card], thorough: bool) -> dict[int, dict[str, Held]]:
        present = set(self._files.listing("proc"))
        newcomers = present - self._seen if self._seen else set()
        self._young = {name: left - 1 for name, left in self._young.items() if left > 1}
        self._young |= dict.fromkeys(newcomers, YOUNG_SCANS)
        names = present if thorough else (self._holders | self._young.keys()) & present
        if thorough:
            self._other_drivers = self._nodes_of_other_drivers()
        self._seen, self._holders, self._denied = present, set(), (self._denied & present) - names

        held: dict[int, dict[str, Held]] = {}
        counted: set[tuple[str, str]] = set()
        for pid in sorted(filter(None, map(whole_number, names))):
            for client in self._clients(pid):
                self._holders.add(str(pid))
                # Descriptors that were duplicated or inherited are one client.
                identity = (client.gpu, client.id or f"pid {pid}")
                if client.gpu in amd and identity not in counted and (client.held.vram or client.held.gtt):
                    counted.add(identity)
                    before = held.setdefault(pid, {}).get(client.gpu, Held(0))
                    vram = (before.vram or 0) + (client.held.vram or 0)
                    held[pid][client.gpu] = Held(vram, before.gtt + client.held.gtt)
        return held

    def _clients(self, pid: int) -> list[Client]:
        clients = []
        try:
            for fd in self._drm_descriptors(pid):
                try:
                    clients.append(parse_client(self._files.read(f"proc/{pid}/fdinfo/{fd}")))
                except FileNotFoundError:
                    continue
        except PermissionError:
            self._denied.add(str(pid))
        except OSError:
            pass  # it has ended
        return list(filter(None, clients))

    def _drm_descriptors(self, pid: int) -> list[str]:
        try:
            descriptors = self._files.names(f"proc/{pid}/fd")
        except OSError:
            # CAP_SYS_PTRACE opens fdinfo/ but not fd/, so every descriptor has to be read.
            return self._files.names(f"proc/{pid}/fdinfo")
        found = []
        for fd in descriptors:
            try:
                target = self._files.link(f"proc/{pid}/fd/{fd}")
            except FileNotFoundError:
                continue
            if "/dri/" in target and target.rpartition("/")[2] not in self._other_drivers:
                found.append(fd)
        return found

    def _nodes_of_other_drivers(self) -> set[str]:
        """Reading the fdinfo of Intel's xe wakes that GPU (xe_drm_client.c)."""
        nodes = self._files.listing("sys/class/drm")
        return {node for node in nodes if self._files.link_name(f"sys/class/drm/{node}/device/driver") == "xe"}

    def _add_kfd(self, amd: dict[str, Card], held: dict[int, dict[str, Held]]) -> None:
        """KFD counts the same bytes as fdinfo, so it only fills in where fdinfo said nothing."""
        for pid in filter(None, map(whole_number, self._files.listing(KFD_PROCESSES))):
            for card in amd.values():
                if card.id not in held.get(pid, {}):
                    sizes = (self._files.number(f"{KFD_PROCESSES}/{pid}/vram_{kfd_id}") for kfd_id in card.kfd_ids)
                    if size := sum(filter(None, sizes)):
                        held.setdefault(pid, {})[card.id] = Held(size)

    def _identify(self, held: dict[int, dict[str, Held]], names: dict[int, str], thorough: bool) -> tuple[Process, ...]:
        lineages, known = Lineages(self._files), self._identities
        self._identities = {}
        for pid in held:
            key = pid, started_at(self._files, pid)
            settled = key in known and not thorough and str(pid) not in self._young
            self._identities[key] = known[key] if settled else lineages.describe(pid, names.get(pid) or "unknown")
        return tuple(structs.replace(process, held=held[process.pid]) for process in self._identities.values())
