"""A machine as one JSON file. Reading one touches nothing else: its paths are only keys in a dictionary."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from vrammon.machine.drivers import nvidia_output
from vrammon.machine.facts import MEMINFO_MOUNT, MOUNT_TABLES
from vrammon.machine.files import Files
from vrammon.machine.identity import BOOT_TIME, UID, started_at
from vrammon.machine.runs import Child, Run
from vrammon.values.hardware import Process
from vrammon.values.pci import ADDRESS, pci_address
from vrammon.values.version import VERSION

T = TypeVar("T")

FORMAT = 1
MAX_BYTES = 16 * 2**20
PROCESS_PATH = re.compile(r"proc/([0-9]+)/(\w+)(?:/[0-9]+)?")


class Printed(NamedTuple):
    status: int | None  # None: it did not start or did not finish, and `problem` says which
    output: str
    problem: str | None = None


class Snapshot(Struct, kw_only=True):
    """A stored format. An integer in place of a text or a listing is the errno that reading it gave."""

    format: int
    version: str = VERSION
    files: dict[str, str | int] = field(default_factory=dict)
    folders: dict[str, list[str] | int] = field(default_factory=dict)
    links: dict[str, str | int] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)
    permitted: set[str] = field(default_factory=set)
    nvidia_smi: dict[str, Printed] = field(default_factory=dict)  # by "gpus" or "apps", and any --id
    looked_up: dict[str, str | None] = field(default_factory=dict)


class _Header(Struct):
    format: int


def _question(argv: Sequence[str]) -> str:
    return " ".join(
        ["apps" if nvidia_output.APPS_QUERY in argv else "gpus", *(word for word in argv if "--id" in word)]
    )


class _Recorded(Child):
    def __init__(self, argv: Sequence[str]) -> None:
        super().__init__(argv)
        self.printed: list[str] = []

    def lines(self, patience_s: Callable[[], float]) -> Iterator[str]:
        for line in super().lines(patience_s):
            self.printed.append(line)
            yield line


class _Replayed(Run):
    def __init__(self, printed: Printed) -> None:
        self._output, self.status, self.problem = printed.output, printed.status, printed.problem

    def lines(self, patience_s: Callable[[], float]) -> Iterator[str]:
        return iter(self._output.splitlines())


class Recorder(Files):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._taken = Snapshot(format=FORMAT, looked_up=self._looked_up)
        self._runs: dict[str, _Recorded] = {}

    def read(self, path: str) -> str:
        return _record(self._taken.files, path, super().read)

    def names(self, path: str) -> list[str]:
        return _record(self._taken.folders, path, super().names)

    def link(self, path: str) -> str:
        return _record(self._taken.links, path, super().link)

    def exists(self, path: str) -> bool:
        if found := super().exists(path):
            self._taken.present.add(path)
        return found

    def permitted(self, path: str) -> bool:
        if found := super().permitted(path):
            self._taken.permitted.add(path)
        return found

    def run(self, argv: Sequence[str]) -> Run:
        run = _Recorded(argv)
        self._runs.setdefault(_question(argv), run)
        return run

    def encode(self, holders: Collection[Process]) -> bytes:
        """Of all processes it keeps the holders, and of those no command line, open file or socket."""
        taken, pids = self._taken, {str(process.pid): process for process in holders}
        files = {path: text for path, text in taken.files.items() if _is_about_the_machine(path)}
        folders = {path: names for path, names in taken.folders.items() if _is_about_the_machine(path)}
        folders["proc"] = list(pids)
        files["proc/stat"] = "".join(found[0] for found in BOOT_TIME.finditer(str(taken.files.get("proc/stat"))))
        for path in taken.files.keys() & MOUNT_TABLES:
            files[path] = MEMINFO_MOUNT if MEMINFO_MOUNT in str(taken.files[path]) else ""
        if isinstance(devices := folders.get("dev"), list):
            folders["dev"] = [name for name in devices if name.startswith("nvidia")]
        for pid, process in pids.items():
            files[f"proc/{pid}/comm"] = process.name
            files[f"proc/{pid}/cgroup"] = f"0::/{process.unit or ''}"
            files[f"proc/{pid}/status"] = "".join(
                found[0] for found in UID.finditer(self.text(f"proc/{pid}/status") or "")
            )
            files[f"proc/{pid}/stat"] = f"(){' 0' * 19} {started_at(self, process.pid)}"
            folders[f"proc/{pid}/fdinfo"] = []
        for path, text in taken.files.items():
            match = PROCESS_PATH.fullmatch(path)
            if match and match[1] in pids and match[2] == "fdinfo" and "drm-pdev" in str(text):
                kept = re.findall(r"^(?:drm-(?:driver|pdev|client-id|resident-|memory-)|pasid).*", str(text), re.M)
                files[path] = "\n".join(kept)
                if isinstance(listing := folders[path.rpartition("/")[0]], list):
                    listing.append(path.rpartition("/")[2])
        links = {path: target for path, target in taken.links.items() if _is_about_the_machine(path)}
        printed = {question: _printed(question, run) for question, run in self._runs.items()}
        public = msgspec.structs.replace(taken, files=files, folders=folders, links=links, nvidia_smi=printed)
        return msgspec.json.format(msgspec.json.encode(public, order="deterministic"), indent=1) + b"\n"


def _printed(question: str, run: _Recorded) -> Printed:
    lines = run.printed
    if question.startswith("apps"):  # a process's name may come with its arguments
        apps = nvidia_output.parse_apps(lines)
        lines = [f"{app.gpu}, {app.pid}, {app.bytes >> 20 if app.bytes else '[N/A]'}, {app.name}" for app in apps]
    was_stopped = run.status is None or run.status < 0
    status = (0 if lines and not run.problem else None) if was_stopped else run.status
    return Printed(status, "".join(f"{line}\n" for line in lines), run.problem)


def _is_about_the_machine(path: str) -> bool:
    of_the_kernel = ("proc/meminfo", "proc/sys/kernel/osrelease", "proc/driver/", "proc/spl/")
    return not path.startswith(("proc/", "etc/")) or path.startswith(of_the_kernel)


def _record(log: dict[str, T | int], path: str, read: Callable[[str], T]) -> T:
    try:
        log[path] = value = read(path)
    except OSError as error:
        log[path] = error.errno or errno.EIO
        raise
    return value


class Replay(Files):
    is_live = False

    def __init__(self, path: str) -> None:
        """Raises ValueError with what is wrong."""
        super().__init__(path)
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            text = data.decode("utf-8-sig")
            if (found := msgspec.json.decode(text, type=_Header).format) != FORMAT:
                raise ValueError(f"it has format {found}, and this vrammon reads format {FORMAT}; upgrade vrammon")
            self._taken = msgspec.json.decode(text, type=Snapshot)
        except OSError as error:
            raise ValueError(f"{path}: {error.strerror}") from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{path} cannot be read as a vrammon snapshot: {error}") from None

    def read(self, path: str) -> str:
        return _replay(self._taken.files, path)

    def names(self, path: str) -> list[str]:
        return _replay(self._taken.folders, path)

    def link(self, path: str) -> str:
        return _replay(self._taken.links, path)

    def exists(self, path: str) -> bool:
        return path in self._taken.present

    def permitted(self, path: str) -> bool:
        return path in self._taken.permitted

    def run(self, argv: Sequence[str]) -> Run:
        question = _question(argv)
        if question in self._taken.nvidia_smi:
            return _Replayed(self._taken.nvidia_smi[question])
        # The vrammon that took the snapshot may have asked about more cards at once. The first release always did.
        topic, cards = _parse_question(question)
        for recorded, printed in self._taken.nvidia_smi.items():
            recorded_topic, recorded_cards = _parse_question(recorded)
            if recorded_topic == topic and cards and (not recorded_cards or cards <= recorded_cards):
                return _Replayed(_narrow(printed, cards))
        return _Replayed(Printed(None, "", "the snapshot holds no answer from nvidia-smi"))

    def look_up(self, question: str, answer: Callable[[], str | None]) -> str | None:
        return self._taken.looked_up.get(question)


def _parse_question(question: str) -> tuple[str, set[str]]:
    """Returns "gpus" or "apps", and the cards that the question names. One that names none is about all."""
    topic, _, cards = question.partition(" --id=")
    return topic, set(cards.split(",")) - {""}


def _narrow(printed: Printed, cards: set[str]) -> Printed:
    """Returns what nvidia-smi would have printed for these cards alone."""
    kept = []
    for line in printed.output.splitlines():
        named = {pci_address(address[0]) for address in ADDRESS.finditer(line)}
        if not named or named & cards:
            kept.append(line)
    output = "\n".join(kept)
    answered = {row.gpu for line in kept if (row := nvidia_output.parse_row(line))}
    if cards <= answered:  # If the query failed, another card was to blame.
        return Printed(0, output)
    return printed._replace(output=output)


def _replay(log: dict[str, T | int], path: str) -> T:
    value = log.get(path, errno.ENOENT)
    if isinstance(value, int):
        number = value if value in errno.errorcode else errno.EIO
        raise OSError(number, os.strerror(number))
    return value
