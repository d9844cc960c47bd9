"""The records of servers and their models. `phases` has the states of a model and the transitions between them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vrammon.policy.state.accounts import Account
from vrammon.policy.state.demand import NEVER, Demand
from vrammon.policy.state.loads import LoadAttempt
from vrammon.policy.state.ownership import Place
from vrammon.policy.state.phases import TRANSITIONS, Phase, Trigger
from vrammon.policy.state.reasons import Reason
from vrammon.settings.entries import ModelRule
from vrammon.values.hardware import Measure
from vrammon.values.models import Key, Listed, Listing, Load, Traits
from vrammon.values.names import folded
from vrammon.values.reports import Event, LoadOutcome
from vrammon.values.saved import Baseline, Stopped

NO_RULE = ModelRule("*")


@dataclass
class Warming:
    """The tries to load one name that a `warm` rule matches."""

    model: str | None = None  # The name under which its server lists it, once that is known.
    options: str | None = None  # Those of the last copy that this daemon saw loaded.
    tried_at: float = NEVER
    setbacks: int = 0  # Tries in a row that failed, or that were undone before the model was used.
    refused_room: int | None = None  # The room that was not enough at the last try.
    told: str | None = None  # Why it stays unloaded, as last logged.


@dataclass(eq=False)
class ServerRecord:
    traits: Traits
    models: dict[Key, "ModelRecord"] = field(default_factory=dict)

    up: bool | None = None  # None before its first answer.
    cause: str | None = None  # Why it is down.
    listing: Listing | None = None  # Its last answer.
    answered_at: float = NEVER  # When that answer was asked for.
    previous_answer_at: float = NEVER
    measures: dict[str, Measure] = field(default_factory=dict)  # The GPUs at the time of that answer.
    failed_at: float = NEVER
    asked_at: float = NEVER
    asking: bool = False
    asked_for_processes: bool = False
    catalogue: tuple[str, ...] = ()  # The names of all its models, loaded or not.
    catalogue_asked_at: float = NEVER

    requests: int = 0  # Running requests whose model is not known.
    request_ended_at: float = NEVER  # When the last of those ended.
    runners: dict[int, float] = field(default_factory=dict)  # New processes that may be loading, and since when.
    departed_at: float = NEVER  # When a model or a load of its last gave memory back by itself.
    dropped_at: dict[str, float] = field(default_factory=dict)  # Models that it unloaded before they expired.
    warming: dict[str, Warming] = field(default_factory=dict)

    # What its loads have shown.
    failed_loads: dict[str, float] = field(default_factory=dict)  # When each model last failed to load.
    bypassed_at: float = NEVER  # When a model was last loaded around its gate.
    takes_no_gpu: bool = False  # Its last load had all the room that it needed, and took none.
    swapped: set[frozenset[Key]] = field(default_factory=set)  # Pairs of which it dropped one to load the other.
    keeps_models: bool = False  # It did not drop its own models when it was expected to.

    # What has been logged, so that it is logged once.
    told_down: bool = False
    told_of_no_room: tuple[str | None, str] | None = None

    def find(self, name: str) -> "ModelRecord | None":
        """Returns the model that answers to this name, and prefers one that is loaded."""
        model = self.models.get(self.traits.key(name))
        if model and model.phase != "gone":
            return model
        for other in self.models.values():
            if other.listed and name in other.listed.aliases:
                return other
        return model


@dataclass
class Usage:
    """When a model was used, and by how many requests."""

    last_used: float = NEVER
    was_seen: bool = False  # False for a model that was loaded before vrammon started, until it is used.
    requests: int = 0  # Running through its gate.
    request_ended_at: float = NEVER
    turn_from: float | None = None  # When its turn on the GPU began. A reload does not begin a new one.
    keep_alive_s: float | None = None  # How long the last request that said so asked its server to keep it.
    asking_busy: bool = False
    idle_at: float = NEVER  # When its server last answered that it is idle.


@dataclass
class LoadedCopy:
    """What is known of the copy of a model that is loaded now. Each load begins a new record."""

    load: Load | None = None  # What its gate expected. None if it was loaded around the gate.
    options: set[str] = field(default_factory=set)  # The `Use.options` that it is known to serve without a reload.
    outcome: LoadOutcome | None = None  # None until the load has been checked.
    counted: dict[str, int] = field(default_factory=dict)  # What the counters showed it to take, by GPU.
    unlisted: dict[str, int] = field(default_factory=dict)  # Failing that, what it may hold beyond its listed size.
    gpus: tuple[str, ...] = ()  # Where it landed, as far as its load showed.
    load_s: float | None = None
    has_spilled: bool = False  # It is partly on the CPU for want of room, and not by choice.
    short_room: int | None = None  # The room that it had, if it may be partly on the CPU for want of more.
    fits_since: float | None = None  # Since when there has been room for the part that is on the CPU.
    is_borrowed: bool = False  # It is in memory that was promised to the job that called it.
    has_worked: bool = False  # A request that is more than a fetch of a page has had room made for it.
    is_empty: bool = False  # It is a service that has had no work, and has taken no memory yet.
    hangs: bool = False  # Its load has stopped making progress.


@dataclass
class LastLoad:
    """When a model's memory last settled, for the rule that others' growth is counted from then."""

    at: float = NEVER  # The end of its last load or job.
    noted_on: set[str] = field(default_factory=set)  # The GPUs that have taken a baseline for that load.
    least_others: dict[str, tuple[str, int]] = field(default_factory=dict)  # By GPU, the least that others held since.


@dataclass(eq=False)
class Eviction:
    """An unload that is under way."""

    demand: Demand
    receipt: Event  # Complete but for its outcome.
    because: str
    began_at: float
    gpus: set[str]  # The GPUs that it may relieve.
    account: Account | None  # None for a model that is on no GPU here.
    before: Listed
    answered_at: float | None = None
    due_from: float | None = None  # `settle` counts from then.
    changed_at: float | None = None  # Since when the model has been listed as idle, and as used since the unload.
    delisted_at: float | None = None
    overdue: bool = False
    pooled: int = 0


class Failure(NamedTuple):
    """A load that failed."""

    room: int
    at: float


class Pause(NamedTuple):
    """A time during which a model is not evicted."""

    until: float
    reason: Reason


class GaveWay(NamedTuple):
    """The last time that a model was unloaded for a request at a gate."""

    to: Key
    at: float


@dataclass
class EvictionHistory:
    """What earlier evictions of a model have taught."""

    evicted_at: float = NEVER
    was_displaced: bool = False  # It gave way to a program, which may still want the memory.
    gave_way: GaveWay | None = None
    baselines: dict[str, Baseline] = field(default_factory=dict)  # Those that it was displaced under.
    spare: dict[str, int] = field(default_factory=dict)  # What was free beside it before that program came.
    returns: int = 0  # How often in a row it came back soon after it was displaced.
    refusals: int = 0
    pause: Pause | None = None
    obstacle: str | None = None  # Why it cannot be unloaded, as an eviction has proved.
    rehearsed_at: float = NEVER


@dataclass
class Restoration:
    """The tries to bring back a model that does not come back by itself."""

    is_running: bool = False
    error: str | None = None
    tries: int = 0
    answered_at: float = NEVER
    roomy_since: float | None = None


@dataclass(eq=False)
class ModelRecord:
    server: ServerRecord
    key: Key
    name: str
    place: Place  # The last that was known.
    phase: Phase = "gone"
    listed: Listed | None = None
    rule: ModelRule = NO_RULE

    usage: Usage = field(default_factory=Usage)
    copy: LoadedCopy = field(default_factory=LoadedCopy)
    last_load: LastLoad = field(default_factory=LastLoad)
    loading_since: float | None = None
    attempt: LoadAttempt | None = None
    attempt_ended_at: float = NEVER
    failures: dict[str, Failure] = field(default_factory=dict)  # By variant, the one that had the most room.
    eviction: Eviction | None = None
    history: EvictionHistory = field(default_factory=EvictionHistory)
    stopped: Stopped | None = None
    restoration: Restoration = field(default_factory=Restoration)

    def advance(self, trigger: Trigger) -> None:
        """Moves to the next phase. A model that vrammon must bring back is stopped, not gone."""
        self.phase = TRANSITIONS[self.phase][trigger]
        if self.phase == "gone" and self.stopped:
            self.phase = TRANSITIONS[self.phase]["restore_owed"]

    @property
    def traits(self) -> Traits:
        return self.server.traits

    @property
    def is_busy(self) -> bool:
        has_requests = self.usage.requests + self.server.requests > 0
        return has_requests or bool(self.listed and self.listed.busy)

    @property
    def expires_at(self) -> float | None:
        """When its server will unload it if no request comes, as far as that is known."""
        usage = self.usage
        if self.listed and self.server.answered_at > usage.request_ended_at and self.listed.expires_at is not None:
            return self.listed.expires_at
        if usage.keep_alive_s is not None:
            return usage.request_ended_at + usage.keep_alive_s
        return None

    @property
    def mark(self) -> str:
        """Its entry in a GPU's holdings. A measured size and a reported one cannot be compared."""
        source = "measured" if self.place.pids else "reported"
        return f"{self.key[0]} {self.key[1]} {source}"

    def is_called(self, name: str) -> bool:
        """Whether a user who types this name means this model. A server's name means all of its models."""
        aliases = self.listed.aliases if self.listed else ()
        return folded(name) in map(folded, (self.traits.name, self.name, *aliases))


class RunningRequest(NamedTuple):
    """A request that a gate has forwarded."""

    demand: Demand
    server: ServerRecord | None  # Set if it may be for any model of that server.
    models: tuple[ModelRecord, ...]  # The model that it asked for, and then that model's companions.
    attempt: LoadAttempt | None  # The load that it began or joined.
