"""What `setup` found, and what it would write."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vrammon.discovery.entries import block_text, entries_for, name_of
from vrammon.discovery.sightings import sightings
from vrammon.machine.files import Files
from vrammon.settings import ConfigError, Settings
from vrammon.settings.document import read_document
from vrammon.setup.confirming import Confirmation, confirm
from vrammon.setup.editing import HEADING, content_of, with_dry_run, with_servers
from vrammon.setup.offers import Offer, offers_for

# The configuration that `make install` and the Debian package leave has this line, and counts as new while it does.
WHEN_UNDECIDED = b"  # when: contended # `vrammon setup` chooses this when it adds the first server\n"
WHEN_WITH_GATES = b"""\
  # The gates make room for each load, so otherwise a model is evicted only when the GPU is about to run out.
  # To evict by `thresholds` instead, which keeps more memory free, write `when: contended`.
  when: running_out
"""


class Survey(NamedTuple):
    """The configuration as it is, and what runs here that it lacks."""

    path: Path
    before: bytes | None  # This is None if there is no such file.
    settings: Settings
    found: list[Confirmation]
    offers: list[Offer]


class Proposal(NamedTuple):
    survey: Survey
    entries: list[dict[str, object]]
    after: bytes
    settings: Settings  # These are the settings that `after` holds.


def survey_of(files: Files, path: Path, *, services: bool) -> Survey:
    """Looks for servers and, if asked to, for services. Raises OSError, or ConfigError if the file is wrong."""
    before = content_of(path)
    settings = Settings() if before is None else Settings.load(path)
    found = confirm(sightings(files, settings))
    stoppable = [each.sighting.process for each in found if each.must_be_stopped]
    offers = offers_for(files, settings, stoppable) if services else []
    return Survey(path, before, settings, found, offers)


def propose(survey: Survey, services: Sequence[Offer], *, gates: bool, dry_run: bool) -> Proposal:
    """Adds the servers that were found, and these services. Raises OSError, or ConfigError if that cannot be done."""
    entries = _entries(survey, services, gates=gates)
    start = _starting_text(survey, has_gates=gates and bool(entries))
    try:
        after = with_servers(with_dry_run(start) if dry_run else start, entries)
        settings = Settings.from_dict(read_document(after) or {})  # type: ignore[arg-type]
    except ValueError as error:
        additions = f" These were to be added:\n{block_text(entries)}" if entries else ""
        raise ConfigError(f"{survey.path} cannot be edited: {error}.{additions}") from None
    return Proposal(survey, entries, after, settings)


def _starting_text(survey: Survey, *, has_gates: bool) -> bytes:
    """Returns the configuration before its servers are added. A new one with gates evicts only when running out."""
    if survey.before is None:
        return HEADING + b"eviction:\n" + WHEN_WITH_GATES if has_gates else HEADING
    is_new = not survey.settings.servers and not re.search(rb"^\s*when:", survey.before, re.MULTILINE)
    return survey.before.replace(WHEN_UNDECIDED, WHEN_WITH_GATES) if is_new and has_gates else survey.before


def _entries(survey: Survey, services: Sequence[Offer], *, gates: bool) -> list[dict[str, object]]:
    # A vLLM that becomes a service is not also added as itself.
    replaced = {offer.process.pid for offer in services}
    usable = [each for each in survey.found if not each.problem and each.sighting.process.pid not in replaced]
    drafts = [{"kind": each.sighting.kind, "url": each.url} for each in usable]
    still_starting = {port for each in survey.found if each.problem for port in each.sighting.urls}
    service_drafts = [offer.entry for offer in services if offer.entry]
    entries = entries_for([*drafts, *service_drafts], survey.settings, gates=gates, avoid=still_starting)
    for entry, each in zip(entries, usable, strict=False):
        if each.needs_key:
            entry["api_key_file"] = f"{name_of(entry)}.key"
    return entries
