"""Finds the servers whose gates cannot tell on which GPU a model will load, for `setup` and `doctor`."""

from collections.abc import Collection

from vrammon.servers import KINDS
from vrammon.values.hardware import Card

GATE_CANNOT_TELL = "Its gate cannot tell which GPU a new model will load on."


def needs_gpus_key(kind: str, cards: Collection[Card]) -> bool:
    """Whether a gate before this kind of server must be told its GPUs. Others choose by a rule that the gate knows."""
    given = [card for card in cards if not card.withheld]
    has_several = sum(not card.unified for card in given) > 1 or any(card.has_unmeasured_rival for card in given)
    return has_several and KINDS[kind].abilities.gpu_choice == "fixed"


def gpus_key_remedy(cards: Collection[Card]) -> str:
    present = [card.id for card in cards]
    return f"Add `gpus: [{present[0]}]` to its entry, with those that it uses of: {', '.join(present)}."
