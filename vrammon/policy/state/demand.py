"""The record of a demand: a request for room, or for a model to be unloaded, from its arrival to its answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vrammon.policy.state.reasons import Waivers
from vrammon.values.demands import DemandKind
from vrammon.values.launches import Device
from vrammon.values.models import Key, Load
from vrammon.values.saved import Command

NEVER = float("-inf")


@dataclass
class Observation:
    """How fresh a demand's picture of the machine is."""

    began_at: float | None = None  # None before the first.
    is_running: bool = False
    is_fresh: bool = False  # The demand has neither waited nor evicted since the last one ended.
    count: int = 0  # How many have ended.


@dataclass
class Examination:
    """What the server said that a request at its gate would load."""

    asked_at: float
    is_running: bool = True
    load: Load | None = None  # None: the server would refuse the request, or did not say.
    error: str | None = None  # Why it did not say.


COUNTDOWN = " for another "  # In a reason, these words introduce the time that is left.


class Wait(NamedTuple):
    """The plan of a demand that cannot go on yet."""

    reason: str = ""  # Empty if the wait is over in a moment.
    is_for_others: bool = False  # It waits for others to finish, and not only for vrammon's own work.
    is_for_own_server: bool = False  # Its server would make it wait for the same models.


class Retry(NamedTuple):
    """Marks a request whose load failed, and which may be sent once more."""

    failed_room: int | None  # The room that was not enough. None if the failure says nothing about the room.


@dataclass(eq=False)
class Demand:
    ticket: int  # Below zero for the daemon's own demands.
    kind: DemandKind
    who: str | None
    since: float  # Decides its place in the queue. A client that retries keeps that of its first try.
    deadline: float
    waivers: Waivers
    made_at: float
    caller: Command | None = None
    observation: Observation = field(default_factory=Observation)

    reason: str = ""  # Why it evicts, for its receipts.
    because: str = ""  # The same, as the end of a sentence.
    bytes: dict[str, int | None] = field(default_factory=dict)  # What it waits for on each GPU, for the status.
    waiting_for: str = ""
    waited_for: str | None = None  # The last reason for which it waited for others.
    closes: frozenset[Key] = frozenset()  # The models that take no new request, because it is about to evict them.
    outcomes: dict[Key, str | None] = field(default_factory=dict)  # It evicts each model at most once.
    evicted: list[str] = field(default_factory=list)  # The names of those models.

    devices: tuple[Device, ...] = ()  # The devices that a launch has begun to clear.
    targets: list[Key] = field(default_factory=list)  # The models that an `UnloadDemand` names.
    examination: Examination | None = None
    doubted_at: float | None = None  # When its load first seemed not to fit on a GPU whose counters were moving.
    retry: Retry | None = None
    awaits_restore: bool = False

    @property
    def load(self) -> Load | None:
        return self.examination.load if self.examination else None


class KeptPlace(NamedTuple):
    """What a request leaves in the queue when its client hangs up, in case the client retries."""

    since: float
    until: float
    who: str
    closes: frozenset[Key]
