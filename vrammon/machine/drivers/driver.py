"""What every driver's file declares. Whatever reads the machine may block, and takes an error for "unknown"."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from vrammon.machine.fdinfo import Client
from vrammon.machine.files import Files
from vrammon.machine.pci import Function
from vrammon.values.hardware import Card, Held, Measure, Reading, Vendor
from vrammon.values.launches import Device

Environment = Mapping[str, str]
Holdings = dict[int, dict[str, Held]]  # by pid and GPU


class Driver(ABC):
    vendor: ClassVar[Vendor]
    pci_vendor: ClassVar[int]
    module: ClassVar[str]  # the kernel's name for it
    masks: ClassVar[tuple[str, ...]]
    fdinfo_wakes_it: ClassVar[bool] = False

    def __init__(self, files: Files, on_news: Callable[[], None] | None, period_s: float) -> None:
        """`on_news` is for a reader that stays, and may be called from any thread."""
        self.files = files

    # Its cards

    @classmethod
    def claims(cls, function: Function) -> bool:
        return function.driver == cls.module and function.vendor == cls.pci_vendor

    @classmethod
    def is_discrete(cls, function: Function) -> bool:
        """Whether a function that it has not claimed may be one of its vendor's discrete cards."""
        return function.vendor == cls.pci_vendor

    @classmethod
    def why_unclaimed(cls, function: Function) -> tuple[str, str] | None:
        """A problem and its remedy, for one of its vendor's functions."""
        return f"It is bound to {function.driver or 'no driver'}.", f"Bind it to {cls.module}."

    @abstractmethod
    def cards(self, functions: Sequence[Function]) -> list[Card]: ...

    # Their memory

    @abstractmethod
    def read(self, card: Card) -> Reading: ...

    def complete(self, cards: list[Card], readings: dict[str, Reading]) -> list[Card]:
        """Adds what it knows without blocking, to the cards and to their readings."""
        return cards

    def wait_for_answers(self, patience_s: float) -> bool:
        """Blocks while it has asked and not yet heard. Returns whether it had to."""
        return False

    def expect_use(self, *, wake: bool) -> None:  # noqa: B027
        """A card is about to be used. With `wake`, a sleeping one may be woken."""

    def close(self) -> None:  # noqa: B027
        """Ends what it has started."""

    # Their holders

    @staticmethod
    def held_by(client: Client) -> Held | None:
        """What one of its DRM clients holds."""
        return None

    def add_holders(self, cards: Sequence[Card], holdings: Holdings) -> dict[int, str]:
        """Adds those that fdinfo did not show. Returns the names that it knows. Raises OSError if it cannot tell."""
        return {}

    # Its runtime

    @staticmethod
    @abstractmethod
    def visible(cards: Sequence[Card], environment: Environment) -> list[Device]:
        """The devices that a command started in this environment would see."""

    @staticmethod
    @abstractmethod
    def mask(devices: Sequence[Device], every_card: Sequence[Card], environment: Environment) -> dict[str, str]:
        """What to set so that it sees only these."""

    @staticmethod
    def remarks(cards: Sequence[Card], environment: Environment) -> list[str]:
        """Whatever makes its runtime's view differ from the cards that are there."""
        return []

    @staticmethod
    def doubt(cards: Sequence[Card], environment: Environment) -> str | None:
        """Why it cannot be told which cards the inherited mask means."""
        return None

    # For `doctor`

    @staticmethod
    @abstractmethod
    def explain(gpu: Measure) -> list[str]:
        """Why other tools show other numbers for it."""

    @staticmethod
    def remedy(gpu: Measure) -> str:
        """For one that cannot be measured."""
        return "Look in `dmesg` for the driver's errors."
