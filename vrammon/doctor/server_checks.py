"""Findings about the servers: those that are configured, and those that should be."""

import json
from collections.abc import Iterator
from urllib.parse import urlsplit

from vrammon.doctor.examination import Examination
from vrammon.doctor.finding import Finding
from vrammon.policy import rules
from vrammon.settings.entries import DEFAULT_PORTS, ServerSettings
from vrammon.values.hardware import Process


def servers_down(exam: Examination) -> Iterator[Finding]:
    for server in exam.status.servers:
        if server.up is False:
            remedy = "Start it, or correct its entry under `servers`. Until then none of its models can be evicted."
            yield Finding(f"server {server.name}", f"It is down: {server.cause}.", remedy)


def unknown_gpus(exam: Examination) -> Iterator[Finding]:
    present = [card.id for card in exam.planner.cards]
    remedy = f"Use one of: {', '.join(present)}." if present else "Remove it."
    for server in exam.settings.servers:
        for gpu in sorted(set(server.gpus) - set(present)):
            yield Finding(f"server {server.name}", f"Its `gpus` names {gpu}, which is not here.", remedy)
    for gpu in sorted(exam.settings.gpus.keys() - present - {other.address for other in exam.setup.other_gpus}):
        yield Finding("configuration", f"`gpus` names {gpu}, which is not here.", remedy)
    told = {server.name for server in exam.settings.servers if server.gpus}
    open_ones = {model.server.name for model, hold in exam.planner.unplaced() if hold is rules.GPU_UNKNOWN}
    for name in sorted(open_ones - told) if present else ():
        yield Finding(
            f"server {name}",
            "It is on an unknown GPU, so its models are never evicted.",
            f"Add `gpus: [{present[0]}]` to its entry, with the right one of: {', '.join(present)}.",
        )


def models_that_cannot_go(exam: Examination) -> Iterator[Finding]:
    for key in exam.planner.ownership.residents:
        if (use := exam.planner.usage.get(key)) and use.listed.obstacle:
            yield Finding(
                f"server {key[0]}", f"{key[1]} is never evicted: {use.listed.obstacle}.", "Change that, and restart it."
            )


def pins_that_miss(exam: Examination) -> Iterator[Finding]:
    for key in exam.planner.ownership.residents:
        untagged, use = key[1].partition(":")[0], exam.planner.usage.get(key)
        if use and not use.rule.pinned and any(each.pinned and each.match == untagged for each in exam.settings.models):
            problem = f"The pin on {untagged!r} does not cover {key[1]!r}, which may be evicted."
            yield Finding("configuration", problem, f'To pin every tag, match "{untagged}:*".')


def unlisted_servers(exam: Examination) -> Iterator[Finding]:
    missing = {
        _entry_for(process): process
        for process in exam.running_servers
        if not any(_is_entry_of(server, process) for server in exam.settings.servers)
    }
    for entry, process in missing.items():
        yield Finding(
            f"{process.name} (pid {process.pid})",
            f"It looks like {process.kind}, and the configuration lacks it, so its models are never evicted.",
            f"Add:\nservers:\n  - {entry}",
        )


def _is_entry_of(server: ServerSettings, process: Process) -> bool:
    if server.unit and {server.unit, f"{server.unit}.service", server.unit[:12]} & {process.unit, process.container}:
        return True
    if server.kind == "command":
        return bool(process.unit and {process.unit, process.unit.removesuffix(".service")} & set(server.unload))
    ports_unknown = not process.kind_ports or process.container is not None or process.kind == "ollama"
    return server.kind == process.kind and (ports_unknown or urlsplit(server.url).port in process.kind_ports)


def _entry_for(process: Process) -> str:
    kind = process.kind or "command"
    if kind == "llama.cpp" and process.weights:  # not a router, so it can only be stopped
        unit = json.dumps(process.unit if (process.unit or "").endswith(".service") else "YOUR.service")
        verbs = (("test", "is-active"), ("unload", "stop"), ("restore", "start"))
        commands = "".join(f"\n    {key}: [systemctl, {verb}, {unit}]" for key, verb in verbs)
        return f"kind: command\n    name: llama-server\n    unit: {unit}\n    interrupt: true{commands}"
    # A lone Ollama runner's port is not its server's.
    ports = frozenset() if kind == "ollama" and process.weights else process.kind_ports
    port = DEFAULT_PORTS[kind] if DEFAULT_PORTS[kind] in ports else min(ports, default=DEFAULT_PORTS[kind])
    return f'{{kind: {kind}, url: "http://127.0.0.1:{port}"}}'


CHECKS = (servers_down, unknown_gpus, models_that_cannot_go, pins_that_miss, unlisted_servers)
