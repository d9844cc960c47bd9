"""All that passes between the world and a policy. A driver learns nothing that a real daemon could not."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from tests.judgement.spec import Gpu, Server

State = Literal["absent", "loading", "ready", "leaving"]


class Counters(NamedTuple):
    free: float
    used: float  # by the GPU; on Strix Halo, the host takes from `free` too
    spilled: float  # into GTT, on a discrete AMD card


class Seen(NamedTuple):
    """A model, as its server and its process show it."""

    name: str
    server: Server
    state: State  # "leaving": off its server's list, but its process still holds memory
    held: float  # read when `now` is a multiple of SCAN_S, and when `state` changes
    on_cpu: float  # only Ollama tells
    estimate: float  # from its files: off by up to a tenth, and without what it grows by
    busy: bool | None  # Ollama and llama.cpp do not list it
    uses: int | None  # finished requests; llama.cpp does not list them
    pinned: bool
    priority: int = 0
    warm: bool = False


@dataclass(eq=False)
class Request:
    model: str
    arrived: float


class Machine(Protocol):
    gpu: Gpu
    now: float

    def counters(self) -> Counters: ...

    def models(self) -> list[Seen]: ...

    def ask_busy(self, name: str) -> bool | None:
        """Ollama cannot say."""

    def unload(self, name: str) -> None:
        """llama.cpp cuts its requests. The others finish them first."""

    def wake(self, name: str) -> None:
        """Loads a model without a request. A sleeping vLLM does not come back by itself."""

    def is_waking(self, name: str) -> bool:
        """Whether the call to `wake` is still unanswered."""

    def turn_away(self, request: Request) -> None:
        """A gate answers 503. Its client asks again at once."""


class Driver:
    """Does nothing. A daemon overrides `tick`, and only a gate may override the others."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def tick(self) -> None:
        """Called twice a second."""

    def admit(self, request: Request) -> bool:
        """Called before its server sees a request, and after each tick until it says yes. The oldest comes first."""
        return True

    def finished(self, request: Request) -> None:
        """An admitted request was answered, refused or cut."""

    def abandoned(self, request: Request) -> None:
        """A request's client has hung up before the request started. It may have been admitted."""
