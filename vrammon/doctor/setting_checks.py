"""Findings about settings that are valid, but will not do what they say."""

import os
import shutil
from collections.abc import Iterator, Sequence

from vrammon.doctor.finding import Finding
from vrammon.servers import KINDS
from vrammon.settings import Settings
from vrammon.settings.thresholds import DEFAULTS
from vrammon.values.addresses import address_text, is_loopback
from vrammon.values.models import ServerSettings
from vrammon.values.names import Patterns

SUBJECT = "configuration"


def idle_settings(settings: Settings) -> Iterator[Finding]:
    for server in settings.servers:
        subject = f"server {server.name}"
        if server.kind == "command" and not server.gates and not server.busy and not server.interrupt:
            problem = f"{server.name} cannot show whether it is busy, so it is never evicted."
            yield Finding(
                subject, problem, "Give it a `busy` command, or add `interrupt: true` if a request may be cut."
            )
        if server.url and KINDS[server.kind].hides_busy and not server.gates and not server.interrupt:
            problem = f"{server.name} cannot show whether it is busy, so its models are never evicted."
            yield Finding(subject, problem, "Give it a `gate`, or add `interrupt: true` if a request may be cut.")
        if server.api_key_file and not os.path.exists(server.api_key_file):
            problem = f"The api_key_file of {server.name}, {server.api_key_file}, is missing."
            yield Finding(subject, problem, "Put the server's API key in it, alone on one line.")
    patterns = Patterns(rule.match for rule in settings.models)
    for rule in settings.models:
        if rule.pinned and not (first := settings.models[patterns.first([rule.match]) or 0]).pinned:
            problem = f"The pin on {rule.match!r} has no effect, because {first.match!r} matches first."
            yield Finding(SUBJECT, problem, "Move the pin above it.")
    yield from _ttls_that_never_fire(settings, patterns)
    yield from _idle_rules(settings)
    commands = [hook.command for hook in settings.hooks]
    commands += [argv for each in settings.servers for argv in (each.test, each.unload, each.restore, each.busy)]
    for program in dict.fromkeys(argv[0] for argv in commands if argv):
        if not shutil.which(program):
            remedy = "Give an executable's path, with each argument as an item of its own."
            yield Finding(SUBJECT, f"The program {program!r} cannot be run from here.", remedy)


def _ttls_that_never_fire(settings: Settings, patterns: Patterns) -> Iterator[Finding]:
    """Finds a `ttl` on a server that vrammon would start again, because no request can."""
    for server in settings.servers:
        is_restored = (server.kind == "service" or server.restore) and not server.gates
        place = patterns.first([server.name])
        if is_restored and place is not None and settings.models[place].ttl_s:
            problem = f"The ttl on {settings.models[place].match!r} never stops {server.name}, which has no gate."
            keys = "`gate`" if server.url else "`url` and a `gate`"
            remedy = f"Give it a {keys}, so that a request starts it again, or a rule of its own without `ttl`."
            yield Finding(f"server {server.name}", problem, remedy)


def _idle_rules(settings: Settings) -> Iterator[Finding]:
    """Finds the keys under `models` that do nothing, beside the rule's other keys or with these servers."""
    for rule in settings.models:
        servers = _servers_for(settings, rule.match)
        has_gate = any(server.gates for server in servers)
        if rule.warm and rule.ttl_s is not None:
            problem = f"The `ttl` of {rule.match!r} does nothing, because a warm model is kept loaded."
            yield Finding(SUBJECT, problem, "Remove `ttl` or `warm`.")
        if rule.warm and settings.servers and not any(map(_can_be_told_to_load, servers)):
            problem = f"`warm` does nothing for {rule.match!r}, because its server cannot be told to load a model."
            yield Finding(SUBJECT, problem, "ComfyUI never can, and a `command` server needs `restore`.")
        if not has_gate and (rule.max_wait_s is not None or rule.on_timeout != "refuse"):
            key = "on_timeout" if rule.max_wait_s is None else "max_wait"
            problem = f"The `{key}` of {rule.match!r} has no effect, because requests wait only at a gate."
            yield Finding(SUBJECT, problem, "Give the model's server a `gate`.")


def _servers_for(settings: Settings, match: str) -> Sequence[ServerSettings]:
    """Returns the servers whose models a rule may mean. A server with one model lends that model its name."""
    named = [each for each in settings.servers if KINDS[each.kind].abilities.one_model and each.name == match]
    return named or settings.servers


def _can_be_told_to_load(server: ServerSettings) -> bool:
    return bool(server.restore) if server.kind == "command" else KINDS[server.kind].abilities.loadable


def open_gates(settings: Settings) -> Iterator[Finding]:
    for server in settings.servers:
        if exposed := [address_text(gate) for gate in server.gates if not is_loopback(gate[0])]:
            yield Finding(
                f"server {server.name}",
                f"The gate of {server.name}, {' and '.join(exposed)}, is off loopback: whoever can reach it can "
                "use that server, and make vrammon evict other servers' models.",
                "Keep it behind a firewall, or give the server an API key.",
            )


def ignored_thresholds(settings: Settings) -> Iterator[Finding]:
    """Finds a critical level of the user's own that will evict nothing. Hooks and alerts still use it."""
    if settings.eviction.when != "running_out":
        return
    every = [settings.thresholds, *(gpu.thresholds for gpu in settings.gpus.values() if gpu.thresholds)]
    levels = (threshold for thresholds in every for threshold in thresholds.levels)
    if any(threshold.level == "critical" and threshold not in DEFAULTS for threshold in levels):
        problem = "With `when: running_out`, `thresholds.critical` sets the level but evicts nothing."
        yield Finding(SUBJECT, problem, "To evict by it, write `when: contended` under `eviction`.")
