"""What `setup` says of the servers and the file: before it asks, and when it has finished."""

import shlex
from collections.abc import Iterator

from vrammon.discovery.entries import flow_text, free_gate, name_of, ports_in
from vrammon.discovery.placement import GATE_CANNOT_TELL, gpus_key_remedy, needs_gpus_key
from vrammon.machine.files import Files
from vrammon.machine.reader import Reader
from vrammon.servers import KINDS
from vrammon.settings import places, units
from vrammon.setup.editing import others_may_read
from vrammon.setup.moving import how_to_swap_ports
from vrammon.setup.offers import Offer
from vrammon.setup.proposal import Proposal
from vrammon.values.addresses import address_text


def findings(proposal: Proposal, *, gates: bool) -> Iterator[str]:
    survey = proposal.survey
    taken = ports_in(proposal.settings)
    for server in survey.settings.servers:
        urls = " and ".join(f"http://{address_text(address)}" for address in server.gates)
        gate = f"its gate at {urls}" if urls else "no gate"
        yield f"Already configured: {server.name}" + f" at {server.url}, with {gate}" * bool(server.url)
        if server.url and not server.gates and gates:
            address = free_gate(server.kind, taken, units.url_address(server.url)[1])
            yield f'  To make room before its loads, add `gate: "{address}"` to its entry.'
    offered = {offer.process.pid for offer in survey.offers}
    for each in survey.found:
        server_at = f"{each.sighting.kind} (pid {each.sighting.process.pid}) at {each.url}"
        if not each.problem:
            yield f"Found {server_at}" + ", which needs a key" * each.needs_key
        elif each.sighting.process.pid not in offered:
            yield f"Left out {server_at}: {each.problem}."
        if each.obstacle:
            yield f"  Its models cannot be unloaded yet: {each.obstacle}."
    for offer in survey.offers:
        yield from _about_offer(offer)
    if not (proposal.entries or survey.settings.servers or any(offer.entry for offer in survey.offers)):
        kinds = ", ".join(kind for kind, adapter in KINDS.items() if adapter.port)
        yield f"No {'other ' * bool(survey.found)}running server was found, so vrammon will only watch."
        yield "Start yours, and run `vrammon setup` again."
        yield f"It knows {kinds}."
    elif not (survey.found or survey.offers):
        yield "No new server was found."


def _about_offer(offer: Offer) -> Iterator[str]:
    program = f"{offer.process.kind or offer.process.name} (pid {offer.process.pid})"
    if offer.entry:
        place = "unit" if "unit" in offer.entry else "container"
        yield f"Found {program} at {offer.entry['url']}, in the {place} {offer.runs_in}"
        yield "  Its memory is freed only if it is stopped, so it can be a service."
    elif offer.process.kind == "vllm":  # It is added as itself.
        yield f"{program} cannot be a service: {offer.problem}."
    else:
        yield f"Left out {program}, whose memory is freed only if it is stopped: {offer.problem}."


def question(offer: Offer) -> str:
    return f"May vrammon stop {offer.runs_in} when it is idle, and start it on a request?"


def how_to_add(offer: Offer) -> str:
    return f"{offer.runs_in} was not added. To add it: vrammon setup --service {shlex.quote(offer.runs_in)}"


def gates_without_gpus(proposal: Proposal, files: Files) -> Iterator[str]:
    """Names each server, old or new, whose gate needs a `gpus` key that it lacks."""
    with Reader(files, proposal.settings) as reader:
        reader.discover()
    for server in proposal.settings.servers:
        if server.gates and not server.gpus and needs_gpus_key(server.kind, reader.cards):
            yield f"{server.name}: {GATE_CANNOT_TELL}"
            yield f"  {gpus_key_remedy(reader.cards)}"


def changes(proposal: Proposal) -> Iterator[str]:
    path = proposal.survey.path
    is_new = proposal.survey.before is None
    before = proposal.survey.settings.eviction
    after = proposal.settings.eviction
    if proposal.entries:
        yield f"This is added to {path}, under `servers`:"
        yield from (f"  - {flow_text(entry)}" for entry in proposal.entries)
    elif is_new:
        yield f"{path} will be made, with no servers."
    if after.when != before.when:
        yield f"It gets `when: {after.when}`, so another program causes an eviction only when memory is running out."
    if after.dry_run != before.dry_run:
        yield f"{path} gets `dry_run: true` under `eviction`."
    if others_may_read(path):
        yield f"{path} will no longer be readable by other users."
    if is_new and path == places.user_config() and places.system_config().exists():
        yield f"For this user, it takes the place of {places.system_config()}."


def next_steps(proposal: Proposal, *, for_the_daemon: bool) -> Iterator[str]:
    for entry in proposal.entries:
        if "api_key_file" in entry:
            file, access = proposal.survey.path.parent / str(entry["api_key_file"]), "root:vrammon, mode 640"
            yield ""
            yield f"{name_of(entry)} needs its API key. Put that, alone, in this file:"
            yield f"  {file} ({access if for_the_daemon else 'mode 600'})"
    gated = [entry for entry in proposal.entries if "gate" in entry]
    for entry in gated:
        name = name_of(entry)
        yield ""
        if entry["kind"] == "service":
            yield f"Point all of {name}'s clients at http://{entry['gate']}"
            yield "  A request that bypasses the gate does not start the service, and a stop can interrupt it."
        else:
            yield f"Point {name}'s clients at http://{entry['gate']}"
        yield from how_to_swap_ports(name, entry, proposal.survey)
    if gated:
        yield ""
        yield "A gate makes room before a model loads. Whoever can reach a gate can make vrammon evict"
        yield "other servers' models. A gate is down while vrammon is stopped."
    if proposal.settings.eviction.dry_run:
        yield ""
        yield "This is a dry run, so nothing is evicted. `vrammon history` shows what would have been evicted."
        yield "To end it, write `dry_run: false` in the configuration, and reload the daemon."
