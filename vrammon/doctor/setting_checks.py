"""Findings about settings that are valid, but will not do what they say."""

import shutil
from collections.abc import Iterator

from vrammon.doctor.finding import Finding
from vrammon.policy.usage import rule_for
from vrammon.settings import Settings
from vrammon.values.models import Listed

SUBJECT = "configuration"


def idle_settings(settings: Settings) -> Iterator[Finding]:
    for server in settings.servers:
        if server.kind == "command" and not server.busy and not server.interrupt:
            yield Finding(
                f"server {server.name}",
                f"{server.name} cannot show whether it is busy, so it is never evicted.",
                "Give it a `busy` command, or add `interrupt: true` if a request may be cut.",
            )
    for rule in settings.models:
        if rule.pinned and not (first := rule_for(Listed(rule.match), settings.models)).pinned:
            problem = f"The pin on {rule.match!r} never counts, because {first.match!r} matches first."
            yield Finding(SUBJECT, problem, "Move the pin above it.")
    commands = [hook.command for hook in settings.hooks]
    commands += [argv for each in settings.servers for argv in (each.test, each.unload, each.restore, each.busy)]
    for program in dict.fromkeys(argv[0] for argv in commands if argv):
        if not shutil.which(program):
            remedy = "Give an executable's path, with each argument as an item of its own."
            yield Finding(SUBJECT, f"The program {program!r} cannot be run from here.", remedy)
