"""What nvidia-smi prints, card by card. It mixes errors into its rows, on stdout."""

import re
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from vrammon.machine.discovery import OVERRIDDEN
from vrammon.machine.files import Files, whole_number
from vrammon.values.hardware import Card, Partition, Pool, Reading
from vrammon.values.pci import ADDRESS, pci_address
from vrammon.values.text import MIB

FORMAT = "--format=csv,noheader,nounits"
GPU_QUERY = "--query-gpu=pci.bus_id,uuid,memory.total,memory.used,memory.free,mig.mode.current,name"
APPS_QUERY = "--query-compute-apps=gpu_bus_id,pid,used_gpu_memory,process_name"
LAPSE_S = 10.0
LOST = re.compile("unable to determine|is lost|fallen off|requires reset", re.IGNORECASE)
ASLEEP = "it is asleep, and asking would wake it"


class Row(NamedTuple):
    uuid: str | None
    name: str
    mig: bool
    memory: tuple[str, str, str]  # total, used and free, as printed
    at: float
    lapses: float  # on the clock that also counts time spent suspended

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        total, used, free = map(whole_number, self.memory)
        return (total * MIB, (used or 0) * MIB, free * MIB) if total and free is not None else None

    @property
    def unified(self) -> bool | None:
        if self.sizes or self.mig:
            return False
        return True if all(figure in ("[N/A]", "N/A") for figure in self.memory) else None


class App(NamedTuple):
    gpu: str
    pid: int
    bytes: int | None
    name: str


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def query(question: str, asked: Collection[str], every: Collection[str]) -> list[str]:
    """Names the cards only when some must be left alone, because one absent id fails the whole call."""
    only = [] if len(asked) == len(every) else [f"--id={','.join(sorted(asked))}"]
    return [question, FORMAT, *only]


def parse_apps(output: str) -> list[App]:
    apps = []
    for line in output.splitlines():
        fields = [field.strip() for field in line.split(",", 3)]
        if len(fields) == 4 and ADDRESS.fullmatch(fields[0]) and (pid := whole_number(fields[1])):
            mib = whole_number(fields[2])
            # The name is a path, at times with its arguments, which may hold secrets.
            name = fields[3].partition(" ")[0].rpartition("/")[2][:64]
            apps.append(App(pci_address(fields[0]), pid, None if mib is None else mib * MIB, name))
    return apps


class Answers:
    """The latest word on each card."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.lost: dict[str, str] = {}
        self.absent: set[str] = set()  # asked for, and left out of a whole answer
        self.problem: str | None = None
        self.remark = ""  # the last line that was not a row

    def feed(self, line: str, every: Collection[str]) -> str | None:
        """Returns the card that the line is about, if any."""
        fields = [field.strip() for field in line.split(",", 6)]
        if len(fields) == 7 and ADDRESS.fullmatch(fields[0]) and (gpu := pci_address(fields[0])) in every:
            _, uuid, total, used, free, mig, name = fields
            self.rows[gpu] = Row(
                uuid if uuid.startswith("GPU-") else None,
                name[:80],
                mig == "Enabled",
                (total, used, free),
                time.monotonic(),
                uptime() + LAPSE_S,
            )
            self.lost.pop(gpu, None)
            self.absent.discard(gpu)
            return gpu
        self.remark = line.strip()[:160] or self.remark
        if LOST.search(line):
            for word in line.split():
                if ADDRESS.fullmatch(address := word.strip(":.,()")) and (gpu := pci_address(address)) in every:
                    self.lost[gpu] = f"nvidia-smi says: {self.remark}"
                    return gpu
        return None

    def current(self, gpu: str) -> Row | None:
        row = self.rows.get(gpu)
        return row if row and gpu not in self.lost and uptime() < row.lapses else None

    def forget_figures(self, gpus: Iterable[str]) -> None:
        for gpu in self.rows.keys() & gpus:
            self.rows[gpu] = self.rows[gpu]._replace(lapses=0.0)

    def exited(self, status: int) -> str:
        return f"nvidia-smi exited with status {status}" + (f": {self.remark}" if self.remark else "")

    def ask_once(self, files: Files, asked: Collection[str], every: Collection[str]) -> None:
        self.forget_figures(every)
        self.remark, self.problem = "", None
        printed = files.nvidia_smi(query(GPU_QUERY, asked, every))
        silent = set(asked) - {self.feed(line, every) for line in printed.output.splitlines()}
        if printed.status is None:
            self.problem = printed.problem
        elif printed.status == 0 and (len(silent) < len(asked) or not self.remark):
            self.absent |= silent
        elif silent and len(silent) < len(asked) and self.lost:  # one lost card can end the whole answer
            for line in files.nvidia_smi(query(GPU_QUERY, silent, every)).output.splitlines():
                self.feed(line, every)
        else:
            self.problem = self.exited(printed.status)

    def cards(self, cards: Sequence[Card]) -> list[Card]:
        """The cards with their names, and CUDA's ordinals in PCI order."""
        described, ordinal = [], 0
        for card in cards:
            row = self.rows.get(card.id)
            partitions: tuple[Partition, ...] = ()
            if card.id not in self.absent and (row or card.id in self.lost or card.partitions):
                partitions, ordinal = (Partition(ordinal, row.uuid if row else None),), ordinal + 1
            card = structs.replace(card, partitions=partitions, lost=card.id in self.lost)
            if row:
                card = structs.replace(card, name=row.name, mig=row.mig)
                if card.evidence != OVERRIDDEN and row.unified is not None:
                    shown = "[N/A] for its memory" if row.unified else "memory of its own"
                    card = structs.replace(card, unified=row.unified, evidence=f"nvidia-smi shows {shown}")
            described.append(card)
        return described

    def reading(self, card: Card, asleep: bool) -> Reading:
        row = self.current(card.id)
        if asleep:
            return Reading(card=card, at=time.monotonic(), state="asleep", cause=ASLEEP)
        if not row:
            return Reading(card=card, at=time.monotonic(), state="unreadable", cause=self._silence(card.id))
        if card.unified:
            return Reading(card=card, at=time.monotonic())  # its figures are the host's
        if not row.sizes:
            shown = next((figure for figure in row.memory if not whole_number(figure)), "")
            cause = f"nvidia-smi shows {shown[:40]!r} for its memory"
            return Reading(card=card, at=row.at, state="unreadable", cause=cause)
        total, used, free = row.sizes
        # memory.used leaves out what the driver reserves, up to 5% of a small card.
        return Reading(
            card=card, at=row.at, vram=Pool(max(0, total - free), total), reserved=max(0, total - used - free)
        )

    def _silence(self, gpu: str) -> str:
        if gpu in self.absent:
            return "nvidia-smi does not list it; a container may not have been given this card"
        return self.lost.get(gpu) or self.problem or "nvidia-smi has not answered for it"
