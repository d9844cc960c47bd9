"""Who a process is: its name, user, unit or container, and the inference server that it belongs to.

Command lines may hold secrets, so a `Process` has only a port and a file name from one.
"""

import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vrammon.machine.files import THIS_MACHINE, Files, whole_number
from vrammon.machine.sockets import listening_sockets
from vrammon.servers import KINDS
from vrammon.servers.adapter import Program
from vrammon.values.hardware import Process
from vrammon.values.saved import Command

MAX_ANCESTORS = 6
CONTAINER = re.compile(r"(?:^|[/:-])([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?(?:/|$)|/lxc\.payload\.([^/]+)")
UNIT = re.compile(r"(?<=/)[^/\n]+\.(?:service|scope)(?=/|$)", re.MULTILINE)
POD = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
UID = re.compile(r"^Uid:\s+([0-9]{1,10})", re.MULTILINE)
BOOT_TIME = re.compile(r"^btime ([0-9]{1,10})$", re.MULTILINE)
TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Listener(NamedTuple):
    port: int
    host: str
    uid: int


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


def command_of(pid: int) -> Command | None:
    started = started_at(THIS_MACHINE, pid)
    return None if started is None else Command(pid, started)


def parent_of(files: Files, pid: int) -> int | None:
    fields = _stat(files, pid)
    return whole_number(fields[1]) if len(fields) > 1 else None


def uid_of(files: Files, pid: int) -> int | None:
    found = UID.search(files.text(f"proc/{pid}/status") or "")
    return int(found[1]) if found else None


def listeners(files: Files) -> dict[str, Listener]:
    """Every listening TCP socket, by what a descriptor's link calls it."""
    return {each.link: Listener(each.local[1], each.local[0], each.uid) for each in listening_sockets(files)}


class Identities:
    """Good for one scan."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._listeners: dict[str, Listener] | None = None

    def describe(self, pid: int, fallback_name: str = "unknown") -> Process:
        family = [self._relative(member) for member in (pid, *self._ancestors(pid))]
        own = family[0]
        # The outermost server owns it: Ollama and Lemonade both run llama-server.
        server = next((member for member in reversed(family) if member.kind), None)
        cgroup = self._files.text(f"proc/{pid}/cgroup") or ""
        container = CONTAINER.search(cgroup.replace("\n", "/"))
        units = UNIT.findall(cgroup)  # the unified hierarchy comes last
        weights = _option(own.argv, "--model") or _option(own.argv, "-m")
        pod = POD.search(cgroup)
        return Process(
            pid=pid,
            name=own.name or fallback_name,
            user=self._user(pid),
            started=self._started(pid),
            pod=pod[1].replace("_", "-") if pod else None,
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

    def command_lines(self) -> Iterator[tuple[int, list[str]]]:
        pids = filter(None, map(whole_number, self._files.listing("proc")))
        return ((pid, self._identify(pid)[1]) for pid in pids)

    def _ancestors(self, pid: int) -> list[int]:
        chain: list[int] = []
        while len(chain) < MAX_ANCESTORS:
            parent = parent_of(self._files, chain[-1] if chain else pid)
            # Process 1 is everyone's ancestor, unless it is a container's server.
            if not parent or (parent == 1 and not self._identify(1)[2]):
                break
            chain.append(parent)
        return chain

    def _identify(self, pid: int) -> tuple[str, list[str], str | None]:
        name = (self._files.text(f"proc/{pid}/comm") or "")[:64]
        argv = (self._files.text(f"proc/{pid}/cmdline") or "").split("\0")
        program = Program(name, argv, lambda: self._files.link_name(f"proc/{pid}/cwd") or "")
        return name, argv, next((kind for kind, adapter in KINDS.items() if adapter.runs_as(program)), None)

    def _user(self, pid: int) -> str | None:
        def name() -> str | None:
            own_list = self._files.text("etc/passwd") if self._files.root != "/" else None  # another root has its own
            if own_list:
                return next(iter(re.findall(rf"^([^:\n]+):[^:\n]*:{uid}:", own_list, re.MULTILINE)), None)
            with suppress(KeyError, OverflowError):
                return pwd.getpwuid(uid or 0).pw_name
            return None

        uid = uid_of(self._files, pid)
        return None if uid is None else self._files.look_up(f"user {uid}", name) or str(uid)

    def _started(self, pid: int) -> float | None:
        ticks, booted = started_at(self._files, pid), BOOT_TIME.search(self._files.text("proc/stat") or "")
        return int(booted[1]) + ticks / TICKS_PER_S if booted and ticks is not None and ticks < 2**40 else None

    def _relative(self, pid: int) -> _Relative:
        name, argv, kind = self._identify(pid)
        ports = self._listening_ports(pid) | {whole_number(_option(argv, "--port"))}
        return _Relative(pid, name, argv, kind, frozenset(filter(None, ports)))

    def _listening_ports(self, pid: int) -> set[int]:
        targets = (self._files.link_name(f"proc/{pid}/fd/{fd}") or "" for fd in self._files.listing(f"proc/{pid}/fd"))
        sockets = [target for target in targets if target.startswith("socket:")]
        if sockets and self._listeners is None:
            self._listeners = listeners(self._files)
        return {found.port for socket in sockets if (found := (self._listeners or {}).get(socket))}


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
