"""What the simulated world keeps of each demand and each load, for a test to judge."""

from dataclasses import dataclass, field

from vrammon.values.models import Use
from vrammon.values.saved import Command


@dataclass(eq=False)
class Ticket:
    """A demand or an order, as whoever made it sees it."""

    number: int
    made_at: float
    command: Command | None = None
    progress: list = field(default_factory=list)
    answer: object = None
    ended_at: float | None = None
    # The other fields are for a request to a server.
    server: object = None
    use: Use | None = None
    work_s: float = 0.0
    is_direct: bool = False  # It goes around the gate.
    is_warming: bool = False  # The daemon made it, to load a warm model.
    may_retry: bool = True
    forwarded_at: float | None = None
    # One of served, failed, cut, refused, abandoned (its client hung up) and dropped (the daemon stopped).
    # A render is queued until its job has ended.
    outcome: str | None = None

    @property
    def granted(self):
        return bool(self.answer and self.answer.grants)

    @property
    def refusal(self):
        return " ".join(self.answer.refusal) if self.answer else ""


@dataclass(eq=False)
class Attempt:
    """A load or a render, as its lifelike server really carried it out."""

    server: str
    model: str
    peak: dict  # The bytes that it holds on each GPU at the most.
    size_bytes: int  # What it takes when it is whole.
    began_at: float
    asked_at: float  # When the request that caused it was sent on to the server.
    outcome: str = "loading"  # It ends whole, spilled, failed or abandoned.
    ended_at: float | None = None
