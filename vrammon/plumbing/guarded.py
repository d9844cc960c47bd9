"""Blocking reads that may never return."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from vrammon.plumbing.threads import off_loop

PATIENCE_S = 1.0


class GuardedReads:
    """Runs named reads in one thread hop. One that sticks is left out until it returns, and the rest go on."""

    def __init__(self) -> None:
        self._in_flight: set[str] = set()
        self._hop = off_loop(self._run)

    async def gather(self, reads: Mapping[str, Callable[[], Any]], patience_s: float = PATIENCE_S) -> dict[str, Any]:
        """The results by name. A stuck read has none."""
        results: dict[str, Any] = {}
        while batch := [read for read in reads.items() if read[0] not in results and read[0] not in self._in_flight]:
            try:
                async with asyncio.timeout(patience_s):
                    await self._hop(batch, results)
            except TimeoutError:
                continue
            finally:
                batch.clear()  # a thread that was stuck must not go on with the rest
        return dict(results)

    def _run(self, batch: list[tuple[str, Callable[[], Any]]], results: dict[str, Any]) -> None:
        for name, read in batch:
            self._in_flight.add(name)
            try:
                results[name] = read()
            finally:
                self._in_flight.discard(name)
