"""A machine as one JSON file. Reading one touches nothing else: its paths are only keys in a dictionary."""

import errno
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from vrammon.machine import nvidia
from vrammon.machine.files import Files, Printed
from vrammon.machine.setup import MEMINFO_MOUNT, MOUNT_TABLES
from vrammon.values.hardware import Process
from vrammon.values.version import VERSION

T = TypeVar("T")

FORMAT = 1
MAX_BYTES = 16 * 2**20
PROCESS_PATH = re.compile(r"proc/([0-9]+)/(\w+)(?:/[0-9]+)?")


class Snapshot(Struct, kw_only=True):
    """A stored format. An integer in place of a text or a listing is the errno that reading it gave."""

    format: int
    version: str = VERSION
    files: dict[str, str | int] = field(default_factory=dict)
    folders: dict[str, list[str] | int] = field(default_factory=dict)
    links: dict[str, str | int] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)
    permitted: set[str] = field(default_factory=set)
    nvidia_smi: dict[str, Printed] = field(default_factory=dict)  # by "gpus" or "apps"


class _Header(Struct):
    format: int


def _question(arguments: Sequence[str]) -> str:
    return "apps" if arguments[0] == nvidia.APPS_QUERY else "gpus"


class Recorder(Files):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._taken = Snapshot(format=FORMAT)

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

    def nvidia_smi(self, arguments: Sequence[str]) -> Printed:
        printed, question = super().nvidia_smi(arguments), _question(arguments)
        if question == "apps":
            apps = nvidia.parse_apps(printed.output)
            rows = (f"{app.gpu}, {app.pid}, {app.bytes >> 20 if app.bytes else '[N/A]'}, {app.name}\n" for app in apps)
            self._taken.nvidia_smi[question] = printed._replace(output="".join(rows))
        else:
            earlier = self._taken.nvidia_smi.get(question, Printed(0, ""))
            self._taken.nvidia_smi[question] = printed._replace(output=earlier.output + printed.output)
        return printed

    def encode(self, holders: Collection[Process]) -> bytes:
        """Of all processes it keeps the holders, and of those no command line, open file or socket."""
        taken, pids = self._taken, {str(process.pid): process for process in holders}
        files = {path: text for path, text in taken.files.items() if _is_about_the_machine(path)}
        folders = {path: names for path, names in taken.folders.items() if _is_about_the_machine(path)}
        folders["proc"] = list(pids)
        for path in taken.files.keys() & MOUNT_TABLES:
            files[path] = MEMINFO_MOUNT if MEMINFO_MOUNT in str(taken.files[path]) else ""
        if isinstance(devices := folders.get("dev"), list):
            folders["dev"] = [name for name in devices if name.startswith("nvidia")]
        for pid, process in pids.items():
            files[f"proc/{pid}/comm"] = process.name
            files[f"proc/{pid}/cgroup"] = f"0::/{process.unit or ''}"
            folders[f"proc/{pid}/fdinfo"] = []
        for path, text in taken.files.items():
            match = PROCESS_PATH.fullmatch(path)
            if match and match[1] in pids and match[2] == "fdinfo" and "drm-pdev" in str(text):
                kept = re.findall(r"^(?:drm-(?:driver|pdev|client-id|resident-|memory-)|pasid).*", str(text), re.M)
                files[path] = "\n".join(kept)
                if isinstance(listing := folders[path.rpartition("/")[0]], list):
                    listing.append(path.rpartition("/")[2])
        links = {path: target for path, target in taken.links.items() if _is_about_the_machine(path)}
        public = msgspec.structs.replace(taken, files=files, folders=folders, links=links)
        return msgspec.json.format(msgspec.json.encode(public, order="deterministic"), indent=1) + b"\n"


def _is_about_the_machine(path: str) -> bool:
    return not path.startswith("proc/") or path in ("proc/meminfo", "proc/sys/kernel/osrelease")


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

    def nvidia_smi(self, arguments: Sequence[str]) -> Printed:
        unasked = Printed(None, "", "the snapshot holds no answer from nvidia-smi")
        return self._taken.nvidia_smi.get(_question(arguments), unasked)


def _replay(log: dict[str, T | int], path: str) -> T:
    value = log.get(path, errno.ENOENT)
    if isinstance(value, int):
        number = value if value in errno.errorcode else errno.EIO
        raise OSError(number, os.strerror(number))
    return value
