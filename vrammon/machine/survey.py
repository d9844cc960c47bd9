"""One blocking look at the whole machine, for commands that need no loop."""

from typing import NamedTuple

from vrammon.machine import amd, pci
from vrammon.machine.discovery import discover
from vrammon.machine.files import Files
from vrammon.machine.meminfo import read_host
from vrammon.machine.nvidia import Answers
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Host, Reading


class Sample(NamedTuple):
    cards: tuple[Card, ...]  # ignored ones too
    readings: tuple[Reading, ...]
    host: Host | None


def survey(files: Files, settings: Settings, *, nvidia: bool = True, wake: bool = False) -> Sample:
    cards = discover(files, settings)
    watched = {card.id for card in cards if not overrides_for(settings, card.id).ignore}
    nvidia_cards = [card for card in cards if card.vendor == "nvidia"]
    every = {card.id for card in nvidia_cards}
    asleep = {gpu for gpu in every if not wake and pci.is_asleep(files, gpu)}
    answers = Answers()
    if nvidia and (asked := every & watched - asleep):
        answers.ask_once(files, asked, every)
    described = {card.id: card for card in answers.cards(nvidia_cards)}
    cards = tuple(described.get(card.id, card) for card in cards)
    readings = tuple(
        amd.read_counters(files, card) if card.vendor == "amd" else answers.reading(card, card.id in asleep)
        for card in cards
        if card.id in watched
    )
    return Sample(cards, readings, read_host(files))
