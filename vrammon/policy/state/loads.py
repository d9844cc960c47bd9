"""The record of one load, from the grant of its room to the check of how it ended."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vrammon.values.models import Key, Load, OwnCall
from vrammon.values.reports import LoadOutcome, SizeSource


class Need(NamedTuple):
    """How much a model is expected to take. Its server's reserve comes on top."""

    bytes: int | None = None  # None: unknown, so it gets the GPU to itself.
    source: SizeSource = "unknown"
    least: int = 0  # It is proved to need this much. An estimate proves nothing.
    split: tuple[tuple[str, int], ...] = ()  # How it was last divided between GPUs.
    room: int = 0  # The free memory that an earlier spill showed it to need, reserves included.


class Measurement(NamedTuple):
    """What a load took."""

    bytes: dict[str, int]  # By GPU. Empty if the model took none.
    source: Literal["process", "counters"]

    @property
    def total(self) -> int:
        return sum(self.bytes.values())


class Requester(NamedTuple):
    """Who caused a load, for its event."""

    who: str
    client: str | None = None
    waited_s: float = 0.0
    waited_for: str | None = None
    evicted: tuple[str, ...] = ()


@dataclass
class Promise:
    """The room that a load was granted."""

    bytes: dict[str, int] = field(default_factory=dict)  # By GPU, including what the model already holds.
    lasting: dict[str, int] = field(default_factory=dict)  # The part that the model is expected to keep.
    displaces: frozenset[Key] = frozenset()  # The models that its server is expected to drop for it.
    room: int | None = None  # All that was free for it. None if that was known to be too little.
    free: dict[str, int] = field(default_factory=dict)  # What its server will have seen free, by GPU.
    is_borrowed: bool = False  # The room had been promised to the job that called for the model.


@dataclass
class Tally:
    """Follows the counters during a load, to tell what the load took."""

    start: dict[str, int]  # By GPU, the bytes that no listed model held when the load began.
    neighbours: frozenset[Key]  # The models that spoil the count if they leave.
    held_before: int  # What the model itself held when the load began.
    unsure: dict[str, int] = field(default_factory=dict)  # By GPU, what it may have held beyond that.
    peak: dict[str, int] = field(default_factory=dict)  # The largest growth since, by GPU.
    least_free: dict[str, int] = field(default_factory=dict)
    process_peak: dict[str, int] = field(default_factory=dict)  # The most that its own processes held.
    is_clean: bool = True  # Nothing else is known to have moved the counters.


@dataclass(eq=False)
class LoadAttempt:
    """A load that is under way. For a server that queues jobs, it lasts until the queue is empty."""

    began_at: float
    progressed_at: float
    load: Load | None  # None if nobody said what is loading.
    need: Need
    promise: Promise
    tally: Tally
    requester: Requester | None  # None for a load that came around the gate.
    queued_until: float = 0.0  # Until when its server kept it waiting for other models.
    is_granted: bool = False  # False if it was only noticed.
    is_news: bool = True  # False for a model that was there when vrammon started.
    is_use: bool = True  # False if vrammon loads the model without a request to serve.
    has_work: bool = False  # It has served a request that makes a service take all of its memory.
    is_filling: bool = False  # The service runs already, and its request may make it take the rest of its memory.
    variants: set[str] = field(default_factory=set)  # Those of all the jobs that it has covered.
    earlier_variant: str | None = None  # That of the job before, whose memory its server may still hold.
    calls: frozenset[OwnCall] = frozenset()  # Those of its workflows.
    was_disturbed: bool = False  # Another model was loaded around a gate meanwhile.
    outcome: LoadOutcome | None = None
