"""Who a process is: its name, unit or container, and the inference server that it belongs to.

Command lines may hold secrets, so only a port and a file name leave this module.
"""

import re
from typing import NamedTuple

from vrammon.machine.files import Files, whole_number
from vrammon.values.hardware import Process

MAX_ANCESTORS = 6
CONTAINER = re.compile(r"(?:^|[/-])([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?(?:/|$)|/lxc\.payload\.([^/]+)")
UNIT = re.compile(r"(?<=/)[^/\n]+\.(?:service|scope)(?=/|$)", re.MULTILINE)
PROGRAMS = {
    "ollama": "ollama",
    "llama-server": "llama.cpp",
    "lemond": "lemonade",
    "lemonade-server": "lemonade",
    "lemonade-router": "lemonade",
    "vllm": "vllm",
}
LISTENING = "0A"


class _Relative(NamedTuple):
    pid: int
    name: str
    argv: list[str]
    kind: str | None
    ports: frozenset[int]


def started_at(files: Files, pid: int) -> int | None:
    """Clock ticks from boot to a living process's start."""
    fields = _stat(files, pid)
    return whole_number(fields[19]) if len(fields) > 19 and fields[0] != "Z" else None


class Lineages:
    """Good for one scan."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._listeners: dict[str, int] | None = None

    def describe(self, pid: int, fallback_name: str = "unknown") -> Process:
        family = [self._relative(member) for member in (pid, *self._ancestors(pid))]
        own = family[0]
        # The outermost server owns it: Ollama and Lemonade both run llama-server.
        server = next((member for member in reversed(family) if member.kind), None)
        cgroup = self._files.text(f"proc/{pid}/cgroup") or ""
        container = CONTAINER.search(cgroup.replace("\n", "/"))
        units = UNIT.findall(cgroup)  # the unified hierarchy comes last
        weights = _option(own.argv, "--model") or _option(own.argv, "-m")
        return Process(
            pid=pid,
            name=own.name or fallback_name,
            unit=units[-1] if units and not container else None,
            container=(container[1] or container[2]) if container else None,
            ancestors=tuple(member.pid for member in family[1:]),
            ports=frozenset().union(*(member.ports for member in family)),
            kind=server.kind if server else None,
            kind_ports=server.ports if server else frozenset(),
            weights=weights and weights.rpartition("/")[2],
        )

    def servers(self) -> list[Process]:
        """The main process of every known inference server, whether or not it holds GPU memory."""
        pids = [pid for name in self._files.listing("proc") if (pid := whole_number(name))]
        known = {pid for pid in pids if self._identify(pid)[2]}
        return [self.describe(pid) for pid in sorted(known) if known.isdisjoint(self._ancestors(pid))]

    def _ancestors(self, pid: int) -> list[int]:
        chain: list[int] = []
        while len(chain) < MAX_ANCESTORS:
            fields = _stat(self._files, chain[-1] if chain else pid)
            parent = whole_number(fields[1]) if len(fields) > 1 else None
            # Process 1 is everyone's ancestor, unless it is a container's server.
            if not parent or (parent == 1 and not self._identify(1)[2]):
                break
            chain.append(parent)
        return chain

    def _identify(self, pid: int) -> tuple[str, list[str], str | None]:
        name = (self._files.text(f"proc/{pid}/comm") or "")[:64]
        argv = (self._files.text(f"proc/{pid}/cmdline") or "").split("\0")
        script = argv[1:3] if name.startswith("python") else []
        kind = PROGRAMS.get(name) or PROGRAMS.get(argv[0].rpartition("/")[2])
        if name.startswith("VLLM::") or any(re.search(r"(^|/)vllm($|\.entrypoints)", word) for word in script):
            kind = "vllm"
        elif any(word.endswith("main.py") for word in script):
            if "comfy" in " ".join([*argv[:3], self._files.link_name(f"proc/{pid}/cwd") or ""]).lower():
                kind = "comfyui"
        elif kind == "ollama" and len(argv) > 1 and argv[1] not in ("", "serve", "start", "runner"):
            kind = None  # a client, such as `ollama run`
        return name, argv, kind

    def _relative(self, pid: int) -> _Relative:
        name, argv, kind = self._identify(pid)
        ports = self._listening_ports(pid) | {whole_number(_option(argv, "--port"))}
        return _Relative(pid, name, argv, kind, frozenset(filter(None, ports)))

    def _listening_ports(self, pid: int) -> set[int | None]:
        targets = (self._files.link_name(f"proc/{pid}/fd/{fd}") or "" for fd in self._files.listing(f"proc/{pid}/fd"))
        sockets = [target for target in targets if target.startswith("socket:")]
        if sockets and self._listeners is None:
            tables = "\n".join(self._files.text(f"proc/net/{table}") or "" for table in ("tcp", "tcp6"))
            rows = (line.split() for line in tables.splitlines())
            self._listeners = {
                f"socket:[{row[9]}]": int(row[1][-4:], 16)
                for row in rows
                if len(row) > 9 and row[3] == LISTENING and re.search(":[0-9A-F]{4}$", row[1])
            }
        return {(self._listeners or {}).get(socket) for socket in sockets}


def _stat(files: Files, pid: int) -> list[str]:
    """The fields after the name, which may itself hold spaces and brackets."""
    return (files.text(f"proc/{pid}/stat") or "").rpartition(")")[2].split()


def _option(argv: list[str], name: str) -> str | None:
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        if word == name:
            return following
        if word.startswith(f"{name}="):
            return word.partition("=")[2]
    return None
