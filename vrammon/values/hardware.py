"""What is read from the machine, and what is computed from it."""

from typing import Literal

from msgspec import Struct, field

Vendor = Literal["amd", "nvidia", "intel"]
State = Literal["active", "asleep", "unreadable"]
Limit = Literal["vram", "gtt", "host"]
Level = Literal["ok", "warning", "critical", "emergency", "unknown"]
Sharing = Literal["shared", "exclusive", "prohibited"]  # whether a runtime lets many processes in, one, or none


class Pool(Struct, frozen=True):
    used: int | None
    size: int | None


class Partition(Struct, frozen=True):
    """One device as its runtime sees it. Most cards have one."""

    ordinal: int
    uuid: str | None = None
    shares: int = 1  # how many such partitions divide the card
    size: int | None = None
    permitted: bool = True  # this user may open its device nodes
    by_address: int | None = None  # its ordinal in PCI order, for a runtime that can be told to use that


class Card(Struct, frozen=True, kw_only=True):
    """A PCI function that one of the drivers has claimed."""

    id: str
    vendor: Vendor
    name: str
    device: int = 0  # its PCI id, which cards of one model share
    gfx: str | None = None
    unified: bool | None = None
    evidence: str = ""  # how `unified` was settled
    partitions: tuple[Partition, ...] | None = None  # None: there is no KFD to ask
    kfd_ids: tuple[int, ...] = ()
    offered: int | None = None  # the size of the pool that its runtime is given
    sharing: Sharing = "shared"
    has_drm_clients: bool = False  # every holder is in some process's fdinfo
    mig: bool = False
    lost: bool = False
    withheld: bool = False  # this container was not given it
    has_unmeasured_rival: bool = False  # A model may be on a discrete card that no driver here has claimed.


class Host(Struct, frozen=True, kw_only=True):
    total: int
    available: int
    gpu_reclaim: int | None = None  # None on kernels that do not show the driver's page pool
    cma_total: int = 0
    cma_free: int = 0


class Reading(Struct, frozen=True, kw_only=True):
    card: Card
    at: float  # monotonic
    state: State = "active"
    vram: Pool | None = None
    gtt: Pool | None = None
    driver_bytes: int = 0  # what the driver keeps from the runtime
    cause: str | None = None  # why figures are missing
    expected_gap: bool = False  # they are missing for a reason that is no fault


class Sample(Struct, frozen=True):
    cards: tuple[Card, ...]  # ignored ones too
    readings: tuple[Reading, ...]
    host: Host | None


class Measure(Reading, frozen=True, kw_only=True):
    """A reading with its pressure."""

    combined: float | None = None
    pressure: float | None = None
    available: int | None = None
    available_on_waking: int | None = None
    limit: Limit | None = None
    pool: int = 0  # size of the pool that the GPU works in
    span: int = 0  # how much of it can be had now: used plus available
    used: int | None = None  # the bytes that holders share
    hidden_page_pool: bool = False  # freed GTT may stay out of MemAvailable


class Held(Struct, frozen=True):
    """One process's memory on one GPU."""

    vram: int | None
    gtt: int = 0


class Process(Struct, frozen=True, kw_only=True):
    pid: int
    name: str
    held: dict[str, Held] = field(default_factory=dict)  # by GPU id
    user: str | None = None
    started: float | None = None  # Unix time
    unit: str | None = None
    container: str | None = None
    pod: str | None = None
    ancestors: tuple[int, ...] = ()
    ports: frozenset[int] = frozenset()  # that it or an ancestor serves
    kind: str | None = None  # the inference server that it is, or is part of
    kind_ports: frozenset[int] = frozenset()  # that this server's main process serves
    weights: str | None = None  # the file name given to --model
