"""Adds up the stored records, for `history --summary`. It counts only what they say, and infers nothing."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import get_args

from msgspec import Struct

from vrammon.values.messages import NOTABLE_WAIT_S
from vrammon.values.reports import Event, LoadOutcome, Outcome, Records

MOST_PAIRS = 5


class Waits(Struct, frozen=True, kw_only=True):
    count: int  # Loads that waited for a second or more.
    median_s: float | None
    longest_s: float | None
    expired: int  # Requests and commands whose wait ran out.


class Swap(Struct, frozen=True):
    models: tuple[str, str]
    count: int  # How often one of them was loaded in place of the other.


class Summary(Struct, frozen=True, kw_only=True):
    since: str | None
    # The oldest record of each log, whatever `since` is. The logs are cut apart, so the two may differ.
    loads_from: str | None
    receipts_from: str | None
    loads: dict[str, int]  # By outcome.
    gated: int
    room_made: dict[str, int]  # The loads for which vrammon unloaded a model, by outcome.
    waits: Waits
    evictions: dict[str, int]  # By outcome.
    freed_bytes: int
    swaps: list[Swap]


def summarise(stored: Records, since: str | None) -> Summary:
    receipts, events, loads = stored.since(since)
    return Summary(
        since=since,
        loads_from=min((load.time for load in stored.loads), default=None),
        receipts_from=min((receipt.time for receipt in stored.receipts), default=None),
        loads=_by_outcome(loads, get_args(LoadOutcome)),
        gated=sum(bool(load.gated) for load in loads),
        room_made=_by_outcome([load for load in loads if load.evicted], get_args(LoadOutcome)),
        waits=_waits(loads, events),
        evictions=_by_outcome(receipts, get_args(Outcome)),
        freed_bytes=sum(receipt.freed_bytes or 0 for receipt in receipts if receipt.outcome == "freed"),
        swaps=_swaps(loads),
    )


def _by_outcome(events: Sequence[Event], outcomes: Sequence[str]) -> dict[str, int]:
    return {outcome: sum(event.outcome == outcome for event in events) for outcome in outcomes}


def _waits(loads: Sequence[Event], events: Sequence[Event]) -> Waits:
    waits = [load.waited_s for load in loads if load.waited_s and load.waited_s >= NOTABLE_WAIT_S]
    return Waits(
        count=len(waits),
        median_s=round(median(waits), 2) if waits else None,
        longest_s=max(waits, default=None),
        expired=sum(event.event == "wait_expired" for event in events),
    )


def _swaps(loads: Sequence[Event]) -> list[Swap]:
    counts: Counter[tuple[str, str]] = Counter()
    for load in loads:
        model = load.model or ""
        # A model that gave way to itself was reloaded, which is no swap.
        for other in sorted({*(load.evicted or ()), *(load.dropped or ())} - {model}):
            counts[min(model, other), max(model, other)] += 1
    return [Swap(pair, count) for pair, count in counts.most_common(MOST_PAIRS)]
