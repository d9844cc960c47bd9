"""How a GPU was classified, and why other tools show other numbers for it."""

from msgspec import Struct

from vrammon.machine.drivers import DRIVERS
from vrammon.values.hardware import Measure


class Explanation(Struct, frozen=True):
    id: str
    name: str
    unified: bool | None
    evidence: str
    notes: list[str]


def explain(gpu: Measure) -> Explanation:
    card = gpu.card
    notes = [f"Its memory is unknown: {gpu.cause}."] if gpu.pressure is None else DRIVERS[card.vendor].explain(gpu)
    return Explanation(card.id, card.name, card.unified, card.evidence, notes)
