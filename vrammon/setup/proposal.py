"""What `setup` found, and what it would write."""

from pathlib import Path
from typing import NamedTuple

from vrammon.discovery.entries import block_text, entries_for
from vrammon.discovery.sightings import sightings
from vrammon.machine.files import Files
from vrammon.settings import ConfigError, Settings
from vrammon.settings.document import read_document
from vrammon.setup.confirming import Confirmation, confirm
from vrammon.setup.editing import HEADING, content_of, with_servers


class Proposal(NamedTuple):
    path: Path
    before: bytes | None  # None if there is no such file
    settings: Settings  # as they are before
    found: list[Confirmation]
    entries: list[dict[str, object]]
    after: bytes


def propose(files: Files, path: Path, *, gates: bool) -> Proposal:
    """Raises OSError, or ConfigError if the file is wrong or cannot be edited."""
    before = content_of(path)
    settings = Settings() if before is None else Settings.load(path)
    found = confirm(sightings(files, settings))
    usable = [each for each in found if not each.problem]
    still_starting = {port for each in found if each.problem for port in each.sighting.urls}
    entries = entries_for([(each.sighting, each.url) for each in usable], settings, gates=gates, avoid=still_starting)
    for entry, each in zip(entries, usable, strict=True):
        entry |= {"api_key_file": f"{name_of(entry)}.key"} if each.needs_key else {}
    try:
        after = with_servers(HEADING if before is None else before, entries)
        Settings.from_dict(read_document(after) or {})  # type: ignore[arg-type]
    except ValueError as error:
        raise ConfigError(f"{path} cannot be edited: {error}. These were to be added:\n{block_text(entries)}") from None
    return Proposal(path, before, settings, found, entries, after)


def name_of(entry: dict[str, object]) -> str:
    return str(entry.get("name", entry["kind"]))
