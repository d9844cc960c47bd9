"""Reads the machine again and again without ever blocking the loop."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from vrammon.machine import amd, nvidia, pci
from vrammon.machine.discovery import discover, fingerprint
from vrammon.machine.files import Files
from vrammon.machine.guarded import PATIENCE_S, GuardedReads
from vrammon.machine.meminfo import read_host
from vrammon.machine.nvidia import Answers, App
from vrammon.machine.nvidia_stream import DEADLINE_S, IDLE_BYTES, QuietGaps, Stream
from vrammon.machine.survey import Sample
from vrammon.plumbing import children
from vrammon.plumbing.threads import off_loop
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Reading

HOTPLUG_CHECK_S = 3.0
FIRST_DISCOVERY_S = 10.0  # a slow machine must not pass for one without a GPU
REDISCOVER_S = 120.0
WAKE_S = 15.0  # how long a card that was woken on purpose is watched, whatever sysfs says
STUCK = "reading its files does not return"
RESTING = "it is idle, and is not being asked so that it can fall asleep"


class Sampler:
    """`on_news` makes it stream from nvidia-smi; without it, each read asks once."""

    def __init__(self, files: Files, settings: Settings, on_news: Callable[[], None] | None) -> None:
        self._files, self._settings = files, settings
        self._reads, self._answers, self._gaps = GuardedReads(), Answers(), QuietGaps()
        self._stream = Stream(self._answers, settings.interval_s, on_news) if on_news else None
        self._cards: tuple[Card, ...] = ()
        self._discovered: tuple[Card, ...] = ()
        self._fingerprint: object = None
        self._next_check = self._next_discovery = self._woken_until = 0.0
        self._asked: frozenset[str] = frozenset()
        self._every: frozenset[str] = frozenset()

    def reconfigure(self, settings: Settings) -> None:
        self._settings, self._next_check, self._next_discovery = settings, 0.0, 0.0

    def expect_use(self, *, wake: bool = False) -> None:
        """End a quiet gap. With `wake`, also ask sleeping cards."""
        self._gaps.interrupt()
        if wake:
            self._woken_until = time.monotonic() + WAKE_S

    def awaits_nvidia(self, gpu: str) -> bool:
        """Its nvidia-smi has only just started, so silence is no fault yet."""
        return self._stream is not None and gpu in self._asked and not self._stream.answered.is_set()

    async def nvidia_answered(self, patience_s: float = DEADLINE_S) -> None:
        if self._stream and self._asked:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stream.answered.wait(), patience_s)

    async def close(self) -> None:
        if self._stream:
            await self._stream.close()

    async def read(self) -> Sample:
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + HOTPLUG_CHECK_S
            patience_s = FIRST_DISCOVERY_S if self._fingerprint is None else PATIENCE_S
            await self._reads.gather({"cards": self._discover}, patience_s)
        self._cards = self._discovered
        watched = [card for card in self._cards if not overrides_for(self._settings, card.id).ignore]
        reads: dict[str, Callable[[], Any]] = {
            card.id: partial(amd.read_counters if card.vendor == "amd" else _read_power, self._files, card)
            for card in watched
        }
        if any(card.unified is not False for card in watched):
            reads["host"] = partial(read_host, self._files)
        results = await self._reads.gather(reads)
        cards = await self._ask_nvidia(results)
        readings = tuple(
            results.get(card.id) or Reading(card=card, at=time.monotonic(), state="unreadable", cause=STUCK)
            for card in watched
        )
        if any(reading.cause and reading.card.vendor == "amd" for reading in readings):
            self._next_discovery = 0.0  # it may have been unplugged
        return Sample(cards, readings, results.get("host"))

    def _discover(self) -> None:
        """Keeps its result itself, because nobody may be waiting for it any more."""
        now, seen = time.monotonic(), fingerprint(self._files)
        if seen == self._fingerprint and now < self._next_discovery:
            return
        # A change is looked at twice, because the kernel adds board_info and KFD's node late in its probe.
        self._next_discovery = now + REDISCOVER_S if seen == self._fingerprint else 0.0
        self._discovered, self._fingerprint = discover(self._files, self._settings), seen

    async def _ask_nvidia(self, results: dict[str, Any]) -> tuple[Card, ...]:
        """Turns each NVIDIA card's power state in `results` into its reading."""
        cards = [card for card in self._cards if card.vendor == "nvidia"]
        if not cards and not self._every:
            return self._cards
        now = time.monotonic()
        power: dict[str, tuple[bool, bool]] = {card.id: results[card.id] for card in cards if card.id in results}
        awake = frozenset(gpu for gpu, (asleep, _) in power.items() if not asleep or now < self._woken_until)
        idle = all(power[gpu][1] and self._is_idle(gpu) for gpu in awake)
        resting = self._stream is not None and self._gaps.update(bool(awake), idle, now)
        self._asked, self._every = frozenset() if resting else awake, frozenset(card.id for card in cards)
        if self._stream:
            await self._stream.follow(self._asked, self._every)
        elif awake:
            await off_loop(self._answers.ask_once)(self._files, awake, self._every)
        described = {card.id: card for card in self._answers.cards(cards)}
        for gpu in power:
            if resting and gpu in awake:
                results[gpu] = Reading(card=described[gpu], at=now, cause=RESTING)
            else:
                results[gpu] = self._answers.reading(described[gpu], gpu not in awake)
        return tuple(described.get(card.id, card) for card in self._cards)

    def _is_idle(self, gpu: str) -> bool:
        row = self._answers.current(gpu)
        return bool(row and row.sizes and row.sizes[1] < IDLE_BYTES)

    async def nvidia_apps(self) -> list[App] | None:
        """The compute processes of the cards that answer, or None if nvidia-smi failed."""
        answering = {gpu for gpu in self._asked if self._answers.current(gpu)}
        if not answering:
            return []
        arguments = nvidia.query(nvidia.APPS_QUERY, answering, self._every)
        status: int | None
        if self._stream:
            try:
                status, output = await children.run(["nvidia-smi", *arguments], DEADLINE_S, capture="stdout")
            except children.ChildError:
                return None
        else:
            status, output, _ = await off_loop(self._files.nvidia_smi)(arguments)
        apps = nvidia.parse_apps(output)
        return apps if apps or status == 0 else None


def _read_power(files: Files, card: Card) -> tuple[bool, bool]:
    return pci.is_asleep(files, card.id), pci.may_sleep(files, card.id)
