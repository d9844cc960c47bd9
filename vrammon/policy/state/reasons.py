"""Why a model is not evicted, and which of those reasons a demand may overrule."""

from typing import NamedTuple


class Reason(NamedTuple):
    """Why a model stays, in the words that the user sees."""

    text: str
    setting: str | None = None  # The setting or command that would change it.
    passing: bool = False  # It ends by itself, so it is worth waiting for.


class Waivers(NamedTuple):
    """The rules that do not protect a model from one demand."""

    busy: bool = False
    min_idle: bool = False
    contention: bool = False
    doubling: bool = False


UNDER_FLOOR = Waivers(contention=True, doubling=True)
ASKED_FOR = Waivers(min_idle=True, contention=True, doubling=True)
EMERGENCY = Waivers(busy=True, min_idle=True, contention=True, doubling=True)
