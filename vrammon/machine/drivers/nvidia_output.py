"""What nvidia-smi prints, card by card. It mixes errors into its rows, on stdout."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from vrammon.machine.files import uptime, whole_number
from vrammon.values.hardware import Card, Partition, Pool, Reading, Sharing
from vrammon.values.pci import ADDRESS, pci_address
from vrammon.values.text import MIB

FORMAT = "--format=csv,noheader,nounits"
GPU_QUERY = "--query-gpu=pci.bus_id,uuid,memory.total,memory.used,memory.free,mig.mode.current,compute_mode,name"
APPS_QUERY = "--query-compute-apps=gpu_bus_id,pid,used_gpu_memory,process_name"
LAPSE_S = 10.0
MODE = re.compile(r"(?:(Default|Exclusive_\w+|Prohibited|N/A|\[[^]]*\]), *)?(.*)")  # a snapshot's rows may lack it
LOST = re.compile("device handle|is lost|fallen off|requires reset", re.IGNORECASE)
FAILED_FIGURE = re.compile(r"\[(GPU is lost|GPU requires reset|Unknown Error)]")
MOST_REMARKS = 3
UNIFIED_NAMES = re.compile(r"\b(GB10|Thor|Jetson|Orin|Tegra)\b", re.IGNORECASE)
UNLISTED = "nvidia-smi does not list it"
WITHHELD = "this container or job was not given it"


class Row(NamedTuple):
    gpu: str
    uuid: str | None
    name: str
    mig: bool
    sharing: Sharing
    memory: tuple[str, str, str]  # total, used and free, as printed
    at: float
    lapses: float  # on the clock that also counts time spent suspended

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        total, used, free = map(whole_number, self.memory)
        if not total or free is None or free > total:
            return None
        return total * MIB, (total - free if used is None else used) * MIB, free * MIB

    @property
    def is_unified(self) -> bool:
        """A card with memory of its own may show [N/A] too."""
        return all(figure in ("[N/A]", "N/A") for figure in self.memory) and bool(UNIFIED_NAMES.search(self.name))


class App(NamedTuple):
    gpu: str
    pid: int
    bytes: int | None
    name: str


class Problem(NamedTuple):
    text: str
    asked_at: float
    is_own: bool = True  # else a query of several cards hung, and any of them may be to blame


def parse_row(line: str) -> Row | None:
    """A stream that outlives a card goes on printing a line for it, which is no row."""
    fields = [field.strip() for field in line.split(",", 6)]
    if len(fields) < 7 or not ADDRESS.fullmatch(fields[0]) or not (rest := MODE.match(fields[6])):
        return None
    address, uuid, total, used, free, mig, _ = fields
    if FAILED_FIGURE.search(total + free):
        return None
    mode = rest[1] or ""
    return Row(
        pci_address(address),
        uuid if uuid.startswith("GPU-") else None,
        rest[2][:80],
        mig == "Enabled",
        "exclusive" if mode.startswith("Exclusive") else "prohibited" if mode == "Prohibited" else "shared",
        (total, used, free),
        time.monotonic(),
        uptime() + LAPSE_S,
    )


def remark_in(line: str) -> str:
    figure = FAILED_FIGURE.search(line)
    return figure[1] if figure else line.strip()[:160].rstrip(".")


def gist(remarks: Sequence[str]) -> str:
    """Warnings may come before the line that holds the cause."""
    return "; ".join(sorted(remarks, key=lambda remark: "warning" in remark.lower())[:MOST_REMARKS])


def parse_apps(lines: Iterable[str]) -> list[App]:
    apps = []
    for line in lines:
        fields = [field.strip() for field in line.split(",", 3)]
        if len(fields) == 4 and ADDRESS.fullmatch(fields[0]) and (pid := whole_number(fields[1])):
            mib = whole_number(fields[2])
            # The name is a path, at times with its arguments, which may hold secrets.
            name = fields[3].partition(" ")[0].rpartition("/")[2][:64]
            apps.append(App(pci_address(fields[0]), pid, None if mib is None else mib * MIB, name))
    return apps


class Answers:
    """The latest word on each card. The streams' threads write it, one entry at a time."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.problems: dict[str, Problem] = {}
        self._recovered_at: dict[str, float] = {}

    def take(self, row: Row) -> None:
        if (problem := self.problems.get(row.gpu)) and problem.is_own:
            self._recovered_at[row.gpu] = row.at
        self.rows[row.gpu] = row
        self.problems.pop(row.gpu, None)

    def forget_figures(self, gpu: str) -> None:
        if row := self.rows.get(gpu):
            self.rows[gpu] = row._replace(lapses=0.0)
            self.problems.pop(gpu, None)

    def current(self, gpu: str) -> Row | None:
        row = self.rows.get(gpu)
        return row if row and gpu not in self.problems and uptime() < row.lapses else None

    def is_settled(self, gpu: str) -> bool:
        problem = self.problems.get(gpu)
        return problem.is_own if problem else bool(self.current(gpu))

    def is_unlisted(self, gpu: str) -> bool:
        problem = self.problems.get(gpu)
        return bool(problem and problem.text == UNLISTED)

    def used(self) -> dict[str, int]:
        """Of each card that answers."""
        rows = filter(None, map(self.current, list(self.rows)))
        return {row.gpu: row.sizes[1] if row.sizes else 0 for row in rows}

    def cards(self, cards: Sequence[Card], some_are_withheld: bool) -> list[Card]:
        """The cards with their names, and CUDA's ordinals in PCI order."""
        described, ordinal = [], 0
        for card in cards:
            row, problem, is_unlisted = self.rows.get(card.id), self.problems.get(card.id), self.is_unlisted(card.id)
            said_lost = bool(problem and LOST.search(problem.text))
            withheld = not row and (some_are_withheld if is_unlisted else card.withheld and not said_lost)
            lost = bool(problem and not withheld and (said_lost or is_unlisted or self._fails_alone(problem)))
            partitions: tuple[Partition, ...] = ()
            if not is_unlisted and (row or lost or card.partitions):
                partitions, ordinal = (Partition(ordinal, row.uuid if row else None),), ordinal + 1
            card = structs.replace(card, partitions=partitions, lost=lost, withheld=withheld)
            if row:
                card = structs.replace(card, name=row.name, mig=row.mig, sharing=row.sharing)
            if row and card.unified is None and (row.sizes or row.mig or row.is_unified):
                evidence = f"nvidia-smi shows {'[N/A] for its memory' if row.is_unified else 'memory of its own'}"
                card = structs.replace(card, unified=row.is_unified, evidence=evidence)
            described.append(card)
        return described

    def _fails_alone(self, problem: Problem) -> bool:
        """Whatever the words. But after a fault of the whole driver, the cards come back one by one."""
        return problem.is_own and any(self._recovered_at.get(gpu, 0.0) < problem.asked_at for gpu in self.used())

    def reading(self, card: Card) -> Reading:
        row, problem = self.current(card.id), self.problems.get(card.id)
        if not row:
            cause = WITHHELD if card.withheld else problem.text if problem else "nvidia-smi has not answered for it yet"
            is_fault = bool(problem) and not card.withheld
            return Reading(card=card, at=time.monotonic(), state="unreadable", cause=cause, expected_gap=not is_fault)
        if card.unified:
            return Reading(card=card, at=time.monotonic())  # its figures are the host's
        if not row.sizes:
            shown = next((figure for figure in row.memory if whole_number(figure) is None), ", ".join(row.memory))
            cause = f"nvidia-smi shows {shown[:40]!r} for its memory"
            return Reading(card=card, at=row.at, state="unreadable", cause=cause)
        total, used, free = row.sizes
        # memory.used leaves out what the driver reserves, up to 5% of a small card.
        return Reading(card=card, at=row.at, vram=Pool(total - free, total), driver_bytes=max(0, total - used - free))
