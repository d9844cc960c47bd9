"""Remembers the other names of a server's loaded models, so that not every list has to ask for them."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec import structs

from vrammon.plumbing.errors import CallError
from vrammon.values.models import Listed, Wanted

FRESH_S = 60.0  # An alias can be moved while its model stays loaded, but that is rare.

AliasesByModel = Mapping[str, Sequence[str]]


class AliasCache:
    def __init__(self, fetch: Callable[[frozenset[str]], Awaitable[AliasesByModel]]) -> None:
        """`fetch` asks the server for the aliases of the models that it is given."""
        self._fetch = fetch
        self._aliases: AliasesByModel = {}
        self._fetched_for: frozenset[str] = frozenset()
        self._fetched_at = 0.0
        self._problem: str | None = None

    async def add_to(self, models: Sequence[Listed], wanted: Wanted) -> list[Listed]:
        """Returns the models with their aliases, or with the reason why those are not known."""
        names = frozenset(model.name for model in models)
        is_stale = self._problem or time.monotonic() - self._fetched_at > FRESH_S
        if names and (is_stale or names - self._fetched_for or (wanted.anew and wanted.pins)):
            await self._refresh(names)
        self._fetched_for = names
        return [
            structs.replace(model, aliases=tuple(self._aliases.get(model.name, ())), aliases_unknown=self._problem)
            for model in models
        ]

    async def _refresh(self, names: frozenset[str]) -> None:
        self._fetched_at = time.monotonic()
        try:
            self._aliases = await self._fetch(names)
            self._problem = None
        except CallError as error:
            self._problem = str(error)
