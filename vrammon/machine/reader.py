"""The one reader of the machine. `read` blocks; the daemon runs the same steps itself, each under a guard."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from msgspec import structs

from vrammon.machine import pci
from vrammon.machine.drivers import DRIVERS, kfd
from vrammon.machine.drivers.nvidia_streams import SLOW_START_S
from vrammon.machine.files import Files
from vrammon.machine.meminfo import read_host
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Reading, Sample

REDISCOVER_S = 120.0
ANSWER_PATIENCE_S = SLOW_START_S + 2
STUCK = "reading its files does not return"
HOST = "host"


class Reader:
    def __init__(self, files: Files, settings: Settings, on_news: Callable[[], None] | None = None) -> None:
        """`on_news` is for a reader that stays. It is called, from any thread, when a reading would now differ."""
        self.files, self._settings = files, settings
        period_s = settings.interval_s if on_news else 0.0
        self.drivers = {vendor: driver(files, on_news, period_s) for vendor, driver in DRIVERS.items()}
        self.cards: tuple[Card, ...] = ()  # in PCI order, ignored ones too, because the runtimes still count them
        self.only_vendor: str | None = None  # the others' cards are not read, and so not woken
        self._fingerprint: object = None
        self._vendors_seen: frozenset[str] = frozenset()  # a driver must also hear that its last card has gone
        self._next_discovery, self._has_read = 0.0, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> Sample:
        self.discover()
        self._has_read = True
        sample = self.assemble({name: read() for name, read in self.reads().items()})
        if self.wait_for_answers():
            sample = self.assemble({name: read() for name, read in self.reads().items()})
        return sample

    def read_without_asking(self) -> Sample:
        """Only what is in files, so that no program is started."""
        self.discover()
        readings = tuple(self.drivers[card.vendor].read(card) for card in self._watched())
        return Sample(self.cards, readings, read_host(self.files))

    def wait_until_ready(self) -> None:
        """So that the next reading is whole."""
        if not self._has_read:
            self.read()

    def reconfigure(self, settings: Settings) -> None:
        self._settings, self._next_discovery = settings, 0.0

    def discover(self) -> None:
        """It costs little while no GPU has come, gone or been rebound."""
        folders = (pci.DEVICES, kfd.NODES, *(f"sys/bus/pci/drivers/{driver.module}" for driver in DRIVERS.values()))
        now, seen = time.monotonic(), [self.files.listing(folder) for folder in folders]
        if seen == self._fingerprint and now < self._next_discovery:
            return
        # A change is looked at twice, because the kernel adds board_info and KFD's node late in its probe.
        self._next_discovery = now + REDISCOVER_S if seen == self._fingerprint else 0.0
        functions, cards = pci.display_functions(self.files), dict[str, Card]()
        for driver in self.drivers.values():
            if claimed := list(filter(driver.claims, functions)):
                cards |= {card.id: self._overridden(card) for card in driver.cards(claimed)}
        self._vendors_seen = self._vendors_seen | {card.vendor for card in cards.values()}
        unclaimed = [function for function in functions if function.address not in cards]
        in_order = (cards[function.address] for function in functions if function.address in cards)
        self.cards = tuple(_with_rivals(card, unclaimed) for card in in_order)
        self._fingerprint = seen

    def reads(self) -> dict[str, Callable[[], Any]]:
        """By name. Any of them may never return."""
        watched = self._watched()
        reads: dict[str, Callable[[], Any]] = {
            card.id: partial(self.drivers[card.vendor].read, card) for card in watched
        }
        if any(card.unified is not False for card in watched):
            reads[HOST] = partial(read_host, self.files)
        return reads

    def assemble(self, results: Mapping[str, Any]) -> Sample:
        """From the results of those that did return. This does not block."""
        readings: dict[str, Reading] = {
            card.id: results.get(card.id) or Reading(card=card, at=time.monotonic(), state="unreadable", cause=STUCK)
            for card in self._watched()
        }
        if any(reading.cause and not reading.expected_gap for reading in readings.values()):
            self._next_discovery = 0.0  # it may have been unplugged
        cards = {card.id: card for card in self.cards}
        for vendor in self._vendors_seen:
            own = [card for card in cards.values() if card.vendor == vendor]
            cards |= {card.id: card for card in self.drivers[vendor].complete(own, readings)}
        return Sample(tuple(cards.values()), tuple(readings.values()), results.get(HOST))

    def wait_for_answers(self, patience_s: float = ANSWER_PATIENCE_S) -> bool:
        """Some drivers are asked, and answer later. Returns whether any was."""
        return sum(driver.wait_for_answers(patience_s) for driver in self.drivers.values()) > 0

    def expect_use(self, vendors_to_wake: frozenset[str] = frozenset()) -> None:
        for vendor, driver in self.drivers.items():
            driver.expect_use(wake=vendor in vendors_to_wake)

    def close(self) -> None:
        for driver in self.drivers.values():
            driver.close()

    def _watched(self) -> list[Card]:
        cards = (card for card in self.cards if self.only_vendor in (None, card.vendor))
        return [card for card in cards if not overrides_for(self._settings, card.id).ignore]

    def _overridden(self, card: Card) -> Card:
        unified = overrides_for(self._settings, card.id).unified
        return card if unified is None else structs.replace(card, unified=unified, evidence="the configuration says so")


def _with_rivals(card: Card, unclaimed: list[pci.Function]) -> Card:
    """Marks a card beside which there is a discrete one that may hold models and cannot be measured."""
    rival_drivers = {
        function.driver
        for function in unclaimed
        if function.driver and any(driver.is_discrete(function) for driver in DRIVERS.values())
    }
    if not card.unified:
        rival_drivers.discard("vfio-pci")  # Beside a card of its own, a host's servers do not need a guest's.
    return structs.replace(card, has_unmeasured_rival=bool(rival_drivers))
