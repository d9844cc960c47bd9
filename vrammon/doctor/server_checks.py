"""Findings about the servers: those that are configured, and those that should be."""

from collections.abc import Iterator

from vrammon.discovery.entries import block_text, entries_for, free_gate, ports_in
from vrammon.discovery.placement import GATE_CANNOT_TELL, gpus_key_remedy, needs_gpus_key
from vrammon.discovery.sightings import Sighting
from vrammon.doctor.calls import every_name
from vrammon.doctor.examination import Examination
from vrammon.doctor.finding import Finding
from vrammon.policy.models.rules import GPU_UNKNOWN
from vrammon.values.names import Patterns
from vrammon.values.notices import GATE_REMEDY, SHORT_LOAD_REMEDY, down_remedy, down_state, server_notices
from vrammon.values.text import size_text

OFFER_AS_SERVICE = (
    "Run it in a systemd unit or a container. `vrammon setup` then offers to make it a service, "
    "which vrammon stops when it is idle and starts on a request."
)


def servers_down(exam: Examination) -> Iterator[Finding]:
    keyless = {each.name for each in exam.settings.servers if each.api_key_file and not each.api_key_file.exists()}
    # The daemon may be permitted to look at a container that this user may not.
    services = {each.name for each in exam.settings.servers if each.kind == "service"}
    daemons_view = {server.name: server for server in exam.status.servers if server.name in services}
    for own_view in exam.view.status.servers:
        server = daemons_view.get(own_view.name, own_view)
        if server.up is False and server.name not in keyless:
            where = f" at {server.url}" if server.url else ""
            problem = f"It {down_state(server)}{where}: {server.cause}."
            yield Finding(f"server {server.name}", problem, down_remedy(server))
    for server in exam.status.servers:
        if server.gate_cause:
            state = "partly closed" if server.gate else "closed"
            yield Finding(f"server {server.name}", f"Its gate is {state}: {server.gate_cause}.", GATE_REMEDY)


def loads_gone_astray(exam: Examination) -> Iterator[Finding]:
    """Names the loads that went around a gate, that hang, or that took no GPU. Only a daemon has seen those."""
    for server in exam.status.servers:
        for notice in server_notices(server):
            if notice.kind in ("bypassed", "hanging", "no_gpu"):
                yield Finding(f"server {server.name}", notice.problem, notice.remedy)


def unknown_gpus(exam: Examination) -> Iterator[Finding]:
    present = [card.id for card in exam.view.cards]
    remedy = f"Use one of: {', '.join(present)}." if present else "Remove it."
    for server in exam.settings.servers:
        for gpu in sorted(set(server.gpus) - set(present)):
            yield Finding(f"server {server.name}", f"Its `gpus` names {gpu}, which is not here.", remedy)
    for gpu in sorted(exam.settings.gpus.keys() - present - {other.address for other in exam.facts.other_gpus}):
        yield Finding("configuration", f"`gpus` names {gpu}, which is not here.", remedy)
    untold = [server for server in exam.settings.servers if not server.gpus] if present else []
    open_ones = {model.server for model in exam.status.unplaced if model.reason == GPU_UNKNOWN.text}
    for server in untold:
        remedy = gpus_key_remedy(exam.view.cards)
        if server.name in open_ones:
            yield Finding(f"server {server.name}", "It is on an unknown GPU, so its models are never evicted.", remedy)
        elif server.gates and needs_gpus_key(server.kind, exam.view.cards):
            yield Finding(f"server {server.name}", GATE_CANNOT_TELL, remedy)


def models_that_cannot_go(exam: Examination) -> Iterator[Finding]:
    for server, model in exam.view.models:
        if model.obstacle:
            yield Finding(
                f"server {server}", f"{model.name} is never evicted: {model.obstacle}.", "Change that, and restart it."
            )


def loads_that_fell_short(exam: Examination) -> Iterator[Finding]:
    models = (*(model for gpu in exam.status.gpus for model in gpu.models), *exam.status.unplaced)
    problems = [
        (each.server, f"{each.name} spilled: {_part(each.on_cpu)} of it is on the CPU, where it is slow.")
        for each in models
        if each.spilled
    ]
    problems += [
        (server.name, f"{name} failed to load.") for server in exam.status.servers for name in server.failed_loads
    ]
    taken = ports_in(exam.settings)
    ungated = {server.name: server for server in exam.settings.servers if not server.gates}
    for name, problem in dict.fromkeys(problems):
        remedy = SHORT_LOAD_REMEDY  # A load that went around a gate has a finding of its own.
        if server := ungated.get(name):
            line = f'gate: "{free_gate(server.kind, taken)}"'
            remedy = f"A gate makes room before a load. Add `{line}` to its entry, and send its clients there."
        elif exam.status.dry_run:
            remedy = "In a dry run, no gate makes room. End the dry run, and send this server's clients to its gate."
        yield Finding(f"server {name}", problem, remedy)


def _part(on_cpu: int | None) -> str:
    return size_text(on_cpu) if on_cpu else "a part"


def rules_that_miss(exam: Examination) -> Iterator[Finding]:
    rules = exam.settings.models
    pins, explained = Patterns(rule.match for rule in rules if rule.pinned), set()
    for _, model in exam.view.models:
        if (untagged := model.name.partition(":")[0]) in pins.patterns and pins.first(
            (model.name, *model.aliases)
        ) is None:
            explained.add(untagged)
            problem = f"The pin on {untagged!r} does not cover {model.name!r}, which may be evicted."
            yield Finding("configuration", problem, f'To pin every tag, match "{untagged}:*".')
    names = every_name(exam.settings) if rules and exam.settings.servers and exam.is_live else None
    if names is not None:
        names += [name for _, model in exam.view.models for name in (model.name, *model.aliases)]
        for match in dict.fromkeys(rule.match for rule in rules if rule.match not in explained):
            if Patterns([match]).first(names) is None:
                problem = f"The rule for {match!r} under `models` matches no model that any server has."
                yield Finding(
                    "configuration", problem, 'Correct it, or remove it. A pattern such as "qwen*" covers every tag.'
                )


def unlisted_servers(exam: Examination) -> Iterator[Finding]:
    """They are not contacted, as only `setup` is asked to do that."""
    found: dict[str, Sighting] = {}
    for each in exam.unlisted:
        if each.is_one_model:
            problem = f"{each.kind} (pid {each.process.pid}) serves one model, which is never evicted."
            yield Finding("servers", problem, OFFER_AS_SERVICE)
        else:
            found.setdefault(each.likeliest_url, each)
    if not found:
        return
    entries = entries_for([{"kind": each.kind, "url": url} for url, each in found.items()], exam.settings, gates=True)
    heading, *lines = block_text(entries).splitlines()
    names = ", ".join(f"{each.kind} (pid {each.process.pid})" for each in found.values())
    guessed = ", ".join(each.kind for each in found.values() if each.is_guess)
    doubt = f", which confirms the port that is guessed for {guessed}" if guessed else ""
    where = "under `servers`" if exam.settings.servers else "to the configuration, in place of any empty `servers:`"
    yield Finding(
        "servers",
        f"The configuration lacks {names}, whose models are never evicted.",
        "\n".join(
            [f"Run `vrammon setup`{doubt}. Or add this {where}:", *[heading] * (not exam.settings.servers), *lines]
        ),
    )


CHECKS = (
    servers_down,
    unknown_gpus,
    models_that_cannot_go,
    loads_gone_astray,
    loads_that_fell_short,
    rules_that_miss,
    unlisted_servers,
)
