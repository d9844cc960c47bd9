"""Confirms each server that was sighted, by the same harmless requests that watching makes."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from vrammon.discovery.sightings import Sighting
from vrammon.plumbing.errors import CallError
from vrammon.servers import KINDS, vllm
from vrammon.servers.http_adapter import NeedsKey
from vrammon.servers.llamacpp.adapter import NOT_A_ROUTER
from vrammon.values.models import ServerSettings

ONE_MODEL = "it serves one model, whose memory is freed only if it is stopped"


class Confirmation(NamedTuple):
    sighting: Sighting
    url: str
    needs_key: bool = False
    problem: str | None = None  # why it is left out
    obstacle: str | None = None  # why its models cannot go, although it is what it seems

    @property
    def must_be_stopped(self) -> bool:
        """Whether only a stop would free its memory."""
        return self.problem == ONE_MODEL or self.obstacle in (vllm.NO_SLEEP_MODE, vllm.UNSAFE_VERSION)


def confirm(sightings: Sequence[Sighting]) -> list[Confirmation]:
    """Two guesses may lead to one server, which goes to the first."""

    async def confirm_all() -> list[Confirmation]:
        results: list[Confirmation] = []
        for sighting in sightings:
            taken = {each.url for each in results if not each.problem}
            if urls := {port: url for port, url in sighting.urls.items() if url not in taken}:
                results.append(await _confirm(sighting._replace(urls=urls)))
        return results

    return asyncio.run(confirm_all())


async def _confirm(sighting: Sighting) -> Confirmation:
    if sighting.is_one_model:
        return Confirmation(sighting, sighting.likeliest_url, problem=ONE_MODEL)
    failures = []
    for port, url in sighting.urls.items():
        adapter = KINDS[sighting.kind](ServerSettings(kind=sighting.kind, name=sighting.kind, url=url))
        try:
            obstacles = [model.obstacle for model in await adapter.models()]
            return Confirmation(sighting, url, obstacle=next(filter(None, obstacles), None))
        except CallError as error:
            # Anything may answer 401, so that counts only at a port which is known to be its own or usual.
            needs_key = isinstance(error, NeedsKey) and (not sighting.is_guess or port == adapter.port)
            failures.append(Confirmation(sighting, url, needs_key, None if needs_key else str(error)))
        finally:
            await adapter.close()
    for failure in failures:
        if failure.problem == NOT_A_ROUTER:  # Its model was given by -hf, for example, or in a variable.
            return failure._replace(problem=ONE_MODEL)
    return max(failures, key=lambda failure: (failure.needs_key, failure.url == sighting.likeliest_url))
