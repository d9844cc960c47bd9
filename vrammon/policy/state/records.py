"""One record for each server, each model and each demand. life.py has the transitions of a model's."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vrammon.policy.state.accounts import Account
from vrammon.policy.state.ownership import Place
from vrammon.settings.entries import ModelRule
from vrammon.values.demands import DemandKind
from vrammon.values.hardware import Measure
from vrammon.values.launches import Device
from vrammon.values.models import Key, Listed, Listing, Load, Traits
from vrammon.values.names import folded
from vrammon.values.reports import Event
from vrammon.values.saved import Baseline, Command, Stopped

NEVER = float("-inf")
NO_RULE = ModelRule("*")

Phase = Literal["loading", "resident", "leaving", "gone", "stopped"]


class Reason(NamedTuple):
    """Why a model stays, in the words that the user sees."""

    text: str
    setting: str | None = None  # what would change it
    passing: bool = False  # it ends by itself


class Waivers(NamedTuple):
    busy: bool = False
    min_idle: bool = False
    contention: bool = False
    doubling: bool = False


UNDER_FLOOR = Waivers(contention=True, doubling=True)
ASKED_FOR = Waivers(min_idle=True, contention=True, doubling=True)
EMERGENCY = Waivers(busy=True, min_idle=True, contention=True, doubling=True)


@dataclass(eq=False)
class ServerRecord:
    traits: Traits
    models: dict[Key, "ModelRecord"] = field(default_factory=dict)
    up: bool | None = None
    cause: str | None = None
    listing: Listing | None = None  # its last answer
    answered_at: float = NEVER  # when that was asked for
    measures: dict[str, Measure] = field(default_factory=dict)  # of the GPUs, then
    previous_answer_at: float = NEVER
    failed_at: float = NEVER
    told_down: bool = False
    asked_at: float = NEVER
    asking: bool = False
    asked_for_processes: bool = False
    requests: int = 0  # in flight through its gate, for a model that could not be told
    told_of_no_room: tuple[str | None, str] | None = None
    runners: dict[int, float] = field(default_factory=dict)  # new processes that may be loading, and since when
    failed_loads: dict[str, float] = field(default_factory=dict)  # by model, with the time


@dataclass(eq=False)
class Demand:
    ticket: int  # below zero for the daemon's own
    kind: DemandKind
    who: str | None
    since: float
    deadline: float
    waivers: Waivers
    caller: Command | None = None
    reason: str = ""  # for its receipts
    because: str = ""  # the same, to end a sentence
    bytes: dict[str, int | None] = field(default_factory=dict)  # by GPU
    waiting_for: str = ""
    looking: bool = False
    looked_at: float | None = None  # when its last look began; None if it must look before it goes on
    fresh: bool = False  # it has not waited or evicted since
    outcomes: dict[Key, str | None] = field(default_factory=dict)  # of its evictions, each of which is the only one
    devices: tuple[Device, ...] = ()  # that a launch has begun to clear
    targets: list[Key] = field(default_factory=list)  # of a removal
    examined: bool | None = None  # at a gate; False while that is being done
    examined_at: float = NEVER
    load: Load | None = None
    doubt: str | None = None  # why it is not known whether there is one
    model: "ModelRecord | None" = None  # that it was forwarded to
    server: ServerRecord | None = None  # if that model could not be told
    forwarded_at: float | None = None  # if that model had yet to load
    retrying: bool = False
    woke_it: bool = False


@dataclass(eq=False)
class Eviction:
    demand: Demand
    receipt: Event  # all but its outcome
    because: str
    began_at: float
    gpus: set[str]  # that it may relieve
    account: Account | None  # None for a model on no GPU here
    before: Listed
    answered_at: float | None = None
    due_from: float | None = None  # `settle` counts from then
    busy_at: float = NEVER
    delisted_at: float | None = None
    overdue: bool = False
    pooled: int = 0


@dataclass(eq=False)
class ModelRecord:
    server: ServerRecord
    key: Key
    name: str
    place: Place  # the last that was known
    phase: Phase = "gone"
    listed: Listed | None = None
    rule: ModelRule = NO_RULE
    last_used: float = NEVER
    use_seen: bool = False  # False until then, for a model that was there before vrammon
    loading_since: float | None = None
    loaded_at: float = NEVER  # its last load or job
    turn_from: float = NEVER  # the load that began its stay
    baselines_taken: set[str] = field(default_factory=set)  # the GPUs that have noted that
    least_others: dict[str, tuple[str, int]] = field(default_factory=dict)  # by GPU: what others held, since then
    spilled: bool | None = False  # None until a reading after its load has told
    fits_since: float | None = None

    eviction: Eviction | None = None
    evicted_at: float = NEVER
    evicted_under: dict[str, Baseline] = field(default_factory=dict)
    returns: int = 0  # in a row, each soon after an eviction
    failures: int = 0
    left_alone: tuple[float, Reason] | None = None  # until when, and why
    obstacle: str | None = None  # that an eviction has proved
    rehearsed_at: float = NEVER
    asking_busy: bool = False
    idle_at: float = NEVER  # when it last said so

    stopped: Stopped | None = None
    roomy_since: float | None = None
    restoring: bool = False
    restore_error: str | None = None
    restore_tries: int = 0
    restore_not_before: float = NEVER

    requests: int = 0  # in flight through its gate
    request_ended_at: float = NEVER
    options: str | None = None  # that it was loaded with
    variant: str | None = None
    reservation: str | None = None
    displaces: list[Key] = field(default_factory=list)  # what its server is to swap out for this load
    given: int | None = None  # the room that it was forwarded with, if that was thought to be enough
    failed_with: int | None = None  # the most room that was not enough, until a load succeeds

    @property
    def traits(self) -> Traits:
        return self.server.traits

    @property
    def is_busy(self) -> bool:
        return self.requests + self.server.requests > 0 or bool(self.listed and self.listed.busy)

    def is_called(self, name: str) -> bool:
        """Whether a user who types this name means this model. A server's name means all of its models."""
        names = self.traits.name, self.name, *(self.listed.aliases if self.listed else ())
        return folded(name) in map(folded, names)

    def account_on(self, gpu: str) -> Account | None:
        return self.eviction.account if self.eviction and self.eviction.receipt.gpu == gpu else None

    @property
    def mark(self) -> str:
        """Its entry in a GPU's holdings. A measured size and a reported one cannot be compared."""
        return f"{self.key[0]} {self.key[1]} {'measured' if self.place.pids else 'reported'}"
