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
LOST = re.compile("unable to determine|is lost|fallen off|requires reset", re.IGNORECASE)
UNIFIED_NAMES = re.compile(r"\b(GB10|Thor|Jetson|Orin|Tegra)\b", re.IGNORECASE)
WITHHELD = "nvidia-smi does not list it; a container may not have been given this card"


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
        return (total * MIB, (used or 0) * MIB, free * MIB) if total and free is not None and free <= total else None

    @property
    def is_unified(self) -> bool:
        """A card with memory of its own may show [N/A] too."""
        return all(figure in ("[N/A]", "N/A") for figure in self.memory) and bool(UNIFIED_NAMES.search(self.name))


class App(NamedTuple):
    gpu: str
    pid: int
    bytes: int | None
    name: str


def parse_row(line: str) -> Row | None:
    fields = [field.strip() for field in line.split(",", 6)]
    if len(fields) < 7 or not ADDRESS.fullmatch(fields[0]) or not (rest := MODE.match(fields[6])):
        return None
    address, uuid, total, used, free, mig, _ = fields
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
        self.problems: dict[str, str] = {}

    def take(self, row: Row) -> None:
        self.rows[row.gpu] = row
        self.problems.pop(row.gpu, None)

    def forget_figures(self, gpu: str) -> None:
        if row := self.rows.get(gpu):
            self.rows[gpu] = row._replace(lapses=0.0)

    def current(self, gpu: str) -> Row | None:
        row = self.rows.get(gpu)
        return row if row and gpu not in self.problems and uptime() < row.lapses else None

    def used(self) -> dict[str, int]:
        """Of each card that answers."""
        rows = filter(None, map(self.current, list(self.rows)))
        return {row.gpu: row.sizes[1] if row.sizes else 0 for row in rows}

    def cards(self, cards: Sequence[Card]) -> list[Card]:
        """The cards with their names, and CUDA's ordinals in PCI order."""
        described, ordinal, others_answer = [], 0, bool(self.used())
        for card in cards:
            row, problem = self.rows.get(card.id), self.problems.get(card.id)
            withheld = problem == WITHHELD and not row
            lost = bool(problem and not withheld and (others_answer or LOST.search(problem)))
            partitions: tuple[Partition, ...] = ()
            if not withheld and (row or lost or card.partitions):
                partitions, ordinal = (Partition(ordinal, row.uuid if row else None),), ordinal + 1
            card = structs.replace(card, partitions=partitions, lost=lost, withheld=withheld)
            if row:
                card = structs.replace(card, name=row.name, mig=row.mig, sharing=row.sharing)
            if row and card.unified is None and (row.sizes or row.mig or row.is_unified):
                evidence = f"nvidia-smi shows {'[N/A] for its memory' if row.is_unified else 'memory of its own'}"
                card = structs.replace(card, unified=row.is_unified, evidence=evidence)
            described.append(card)
        return described

    def reading(self, card: Card) -> Reading:
        row, problem = self.current(card.id), self.problems.get(card.id)
        if not row:
            cause = problem or "nvidia-smi has not answered for it yet"
            return Reading(card=card, at=time.monotonic(), state="unreadable", cause=cause, expected_gap=not problem)
        if card.unified:
            return Reading(card=card, at=time.monotonic())  # its figures are the host's
        if not row.sizes:
            shown = next((figure for figure in row.memory if whole_number(figure) is None), ", ".join(row.memory))
            cause = f"nvidia-smi shows {shown[:40]!r} for its memory"
            return Reading(card=card, at=row.at, state="unreadable", cause=cause)
        total, used, free = row.sizes
        # memory.used leaves out what the driver reserves, up to 5% of a small card.
        return Reading(card=card, at=row.at, vram=Pool(total - free, total), driver_bytes=max(0, total - used - free))
