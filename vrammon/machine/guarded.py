"""Blocking reads that may never return."""

import asyncio
import threading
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
        while waiting := [name for name in reads if name not in results and name not in self._in_flight]:
            abandoned = threading.Event()
            try:
                async with asyncio.timeout(patience_s):
                    await self._hop({name: reads[name] for name in waiting}, results, abandoned)
            except TimeoutError:
                continue
            finally:
                abandoned.set()
        return dict(results)

    def _run(self, reads: dict[str, Callable[[], Any]], results: dict[str, Any], abandoned: threading.Event) -> None:
        for name, read in reads.items():
            if abandoned.is_set():
                return
            self._in_flight.add(name)
            try:
                results[name] = read()
            finally:
                self._in_flight.discard(name)
