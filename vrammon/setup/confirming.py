"""Confirms each server that was sighted, by the same harmless requests that watching makes."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from vrammon.discovery.sightings import Sighting
from vrammon.plumbing.errors import CallError
from vrammon.servers import KINDS
from vrammon.servers.http_adapter import NeedsKey
from vrammon.settings import Settings, units
from vrammon.values.models import ServerSettings


class Confirmation(NamedTuple):
    sighting: Sighting
    url: str
    needs_key: bool = False
    problem: str | None = None


def confirm(sightings: Sequence[Sighting], settings: Settings) -> list[Confirmation]:
    """Two processes may lead to one server, and one whose ports are guessed must not take another's."""

    async def confirm_all() -> list[Confirmation]:
        taken, results = {units.url_address(server.url)[1] for server in settings.servers if server.url}, []
        for sighting in sorted(sightings, key=lambda each: each.is_guess):
            if urls := [url for url in sighting.urls if units.url_address(url)[1] not in taken]:
                results.append(result := await _confirm(sighting, urls))
                taken |= set() if result.problem else {units.url_address(result.url)[1]}
        return results

    return asyncio.run(confirm_all())


async def _confirm(sighting: Sighting, urls: list[str]) -> Confirmation:
    if sighting.is_one_model:
        return Confirmation(sighting, urls[0], problem="it serves one model, which can go only if it is stopped")
    failures = []
    for url in urls:
        adapter = KINDS[sighting.kind](ServerSettings(kind=sighting.kind, name=sighting.kind, url=url))
        try:
            await adapter.models()
            return Confirmation(sighting, url)
        except CallError as error:
            # Anything may answer 401, so that counts only at a port which is known to be its own or usual.
            is_its_port = not sighting.is_guess or units.url_address(url)[1] == adapter.port
            needs_key = isinstance(error, NeedsKey) and is_its_port
            failures.append(Confirmation(sighting, url, needs_key, None if needs_key else str(error)))
        finally:
            await adapter.close()
    return max(failures, key=lambda failure: failure.needs_key)
