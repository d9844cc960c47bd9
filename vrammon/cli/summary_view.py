"""The summary of the history, for a terminal."""

from collections.abc import Iterator, Mapping

from vrammon.cli.event_view import local_time
from vrammon.cli.screen import Screen
from vrammon.history.summary import Summary, Waits
from vrammon.values.text import size_text, span_text

MINUTE = "%Y-%m-%d %H:%M"
LOAD_OUTCOMES = {
    "whole": "whole on the GPU",
    "spilled": "partly on the CPU",
    "cpu": "on the CPU",
    "failed": "failed",
    "unknown": "with an unknown result",
}
EVICTION_OUTCOMES = {"freed": "freed memory", "no_effect": "showed no effect", "failed": "failed"}


def show_summary(screen: Screen, summary: Summary) -> None:
    if summary.since:
        screen.line((f"Since {local_time(summary.since, MINUTE)}", "bold"))
    sections = {
        "Loads": list(_loads(summary)),
        "Waits": list(_waits(summary.waits)),
        "Evictions": list(_evictions(summary)),
        "Swapped most": [f"{' and '.join(swap.models)}: {_counted(swap.count, 'time')}" for swap in summary.swaps],
        "Records": [_reach("load", summary.loads_from), _reach("eviction", summary.receipts_from)],
    }
    for title, lines in sections.items():
        if lines:
            screen.line((title, "bold"))
        for line in lines:
            screen.paragraph(line, 2)


def _loads(summary: Summary) -> Iterator[str]:
    total = sum(summary.loads.values())
    if not total:
        yield "None was recorded."
        return
    yield f"{_counted(total, 'load')}: {_breakdown(summary.loads, LOAD_OUTCOMES)}."
    yield f"{summary.gated} came through a gate, and {total - summary.gated} did not."
    if helped := sum(summary.room_made.values()):
        yield f"vrammon made room for {helped}: {_breakdown(summary.room_made, LOAD_OUTCOMES)}."
    else:
        yield "vrammon made room for none of them."


def _waits(waits: Waits) -> Iterator[str]:
    if waits.median_s is not None and waits.longest_s is not None:
        figures = f"The median was {span_text(waits.median_s)}, and the longest {span_text(waits.longest_s)}."
        yield f"{_counted(waits.count, 'load')} waited for a second or more. {figures}"
    if waits.expired:
        yield f"{_counted(waits.expired, 'wait')} ran out of time."


def _evictions(summary: Summary) -> Iterator[str]:
    if total := sum(summary.evictions[outcome] for outcome in EVICTION_OUTCOMES):
        yield f"{_counted(total, 'eviction')}: {_breakdown(summary.evictions, EVICTION_OUTCOMES)}."
    else:
        yield "None was recorded."
    if summary.freed_bytes:
        yield f"{size_text(summary.freed_bytes)} was freed in all."
    if rehearsed := summary.evictions["dry_run"]:
        yield f"A dry run would have made {_counted(rehearsed, 'eviction')}, but unloaded nothing."


def _reach(noun: str, oldest: str | None) -> str:
    if oldest is None:
        return f"No {noun} is on record."
    return f"The oldest {noun} on record is from {local_time(oldest, MINUTE)}."


def _breakdown(counts: Mapping[str, int], words: Mapping[str, str]) -> str:
    return ", ".join(f"{counts[outcome]} {text}" for outcome, text in words.items() if counts[outcome])


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
