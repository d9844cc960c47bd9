"""Finds the programs that give their memory back only when they stop, and that `setup` can offer as services."""

import asyncio
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from vrammon.discovery.containers import describe_container
from vrammon.discovery.entries import ports_in
from vrammon.discovery.sightings import MOST_GUESSES, names_in, url_at
from vrammon.machine.files import Files
from vrammon.machine.identity import listeners
from vrammon.machine.processes import Scanner
from vrammon.machine.reader import Reader
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.http import Client
from vrammon.servers.service import names as service_names
from vrammon.servers.service.containers import MADE_WITH_RM
from vrammon.servers.service.units import Unit
from vrammon.settings import Settings
from vrammon.values.addresses import Address
from vrammon.values.hardware import Process
from vrammon.values.text import MIB

LEAST_HELD_BYTES = 256 * MIB  # Desktop programs and bare GPU contexts hold less, and stopping one would gain little.
PROBE_TIMEOUT_S = 3.0
HEALTH = "/health"
# What these servers' own pages and Prometheus poll, beside the list of models.
PASSIVE = {"llama.cpp": ["/v1/models", "/models", "/props", "/metrics"], "vllm": ["/v1/models", "/version", "/metrics"]}
# These programs only start another. Unlike cron, sshd or tmux, they run nothing else that a stop would end.
WRAPPER = re.compile(
    r"(ba|da|z)?sh|.*\.sh|env|nice|taskset|numactl|sudo|runuser|setpriv|tini|dumb-init|conmon|catatonit"
    r"|python[0-9.]*|uvx?|pipx|poetry|pixi|conda|(micro)?mamba|uvicorn|gunicorn|npm.*|vrammon"
)


class Offer(NamedTuple):
    """A program that could be a service. It has either an entry, or a problem that rules it out."""

    process: Process
    entry: dict[str, object] | None = None  # This has no gate yet.
    problem: str | None = None

    @property
    def runs_in(self) -> str:
        """The name of its unit or container."""
        assert self.entry
        return str(self.entry.get("unit") or self.entry["container"])

    def is_called(self, name: str) -> bool:
        return self.runs_in in (name, f"{name}.service")


class Unsuitable(Exception):
    """The program cannot be a service. The message says why."""


class Configured(Exception):
    """The program is in the configuration already."""


def offers_for(files: Files, settings: Settings, stoppable: Sequence[Process]) -> list[Offer]:
    """Returns an offer for each of the `stoppable` servers, and for each other holder of GPU memory that suits."""
    offers: dict[object, Offer] = {}
    for process in (*stoppable, *_other_holders(files, settings)):
        place = process.container or process.unit or process.pid
        if place in offers and offers[place].entry:
            continue
        try:
            offers[place] = Offer(process, _entry_for(files, settings, process))
        except Configured:
            pass
        except Unsuitable as why:
            if process.kind or process.container:  # Most other holders are desktop programs.
                offers[process.container or process.pid] = Offer(process, problem=str(why))
    return list(offers.values())


def _other_holders(files: Files, settings: Settings) -> list[Process]:
    if not files.is_live:
        return []
    with Reader(files, settings) as reader:
        holders = Scanner(files, reader.drivers).scan(reader.read().cards, thorough=True).processes
    return [
        process
        for process in holders
        if not (process.kind or process.pod) and (process.container or process.ports) and _holds_much(process)
    ]


def _holds_much(process: Process) -> bool:
    # On some GPUs a process's size is unknown, which is no reason to think it small.
    return any(held.vram is None or held.vram + held.gtt >= LEAST_HELD_BYTES for held in process.held.values())


def _entry_for(files: Files, settings: Settings, process: Process) -> dict[str, object]:
    """Raises Unsuitable or Configured."""
    own = sorted((each.host, each.port) for each in listeners(files).values() if each.port in process.ports)
    container = describe_container(process.container) if process.container else None
    addresses = (container and container.published) or own
    unit = container.unit if container else process.unit
    names = {unit, container and container.name}
    if names & names_in(settings) or {port for _, port in addresses} & ports_in(settings):
        raise Configured
    if process.container and not container:
        raise Unsuitable("this user's docker and podman do not have its container; run `vrammon setup` as its owner")
    if unit or not container:
        runs_in = {"unit": _checked_unit(files, process, unit)}
    elif container.removes_itself:
        raise Unsuitable(MADE_WITH_RM)
    else:
        runs_in = {"container": container.name}
    passive = {"passive": PASSIVE[process.kind]} if process.kind in PASSIVE else {}
    return {"kind": "service", **runs_in, **asyncio.run(_url_and_health(addresses)), **passive}


def _checked_unit(files: Files, process: Process, unit: str | None) -> str:
    """Returns the unit's name if this user's daemon may stop it, and if that would end only this program."""
    no_unit = Unsuitable("it has no systemd unit or container of its own; give it one, and run `vrammon setup` again")
    try:
        name = service_names.unit_name(unit or "")
    except ValueError:
        raise no_unit from None
    is_users_unit = "/user@" in (files.text(f"proc/{process.pid}/cgroup") or "")
    if is_users_unit and os.geteuid() == 0:
        raise Unsuitable(f"{name} is a unit of the user {process.user}; run `vrammon setup` as that user")
    try:
        state = asyncio.run(Unit(name, "").ask())
    except CallError as error:
        raise Unsuitable(str(error)) from None
    if not _is_program_or_its_wrapper(files, state.pid, process):
        raise no_unit
    if state.obstacle:
        raise Unsuitable(state.obstacle)
    if not is_users_unit and os.geteuid() != 0:
        raise Unsuitable(f"{name} is a unit of the system; `sudo vrammon setup` can add it")
    return name


def _is_program_or_its_wrapper(files: Files, main_pid: int | None, process: Process) -> bool:
    if main_pid == process.pid:
        return True
    if main_pid not in process.ancestors:
        return False
    between = process.ancestors[: process.ancestors.index(main_pid) + 1]
    names = (files.text(f"proc/{pid}/comm") or "" for pid in between)
    return all(name == process.name or WRAPPER.fullmatch(name) for name in names)


async def _url_and_health(addresses: Collection[Address]) -> dict[str, str]:
    """Finds the port that speaks HTTP. One that has a health check comes before the others."""
    client = Client()
    answering = []
    try:
        for url in list(dict.fromkeys(map(url_at, addresses)))[:MOST_GUESSES]:
            try:
                status = (await client.request("GET", url + HEALTH, PROBE_TIMEOUT_S, read_body=False)).status
            except CallError:
                continue
            if status in (200, 503):  # llama-server answers 503 while it loads.
                return {"url": url, "health": HEALTH}
            answering.append(url)
    finally:
        await client.close()
    if not answering:
        raise Unsuitable("it answers HTTP on no port of this machine, so it cannot have a gate")
    return {"url": answering[0]}
