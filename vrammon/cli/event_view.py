"""Events and receipts, for a terminal."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from vrammon.cli.screen import Screen
from vrammon.values.messages import NOTABLE_WAIT_S, receipt_headline
from vrammon.values.reports import Event, is_receipt
from vrammon.values.text import size_text

COLOURS = {"ok": "green", "warning": "yellow", "critical": "red", "emergency": "magenta", "unknown": "dim"}
EVENT_COLOURS = {"restored": "green", "server_up": "green", "daemon_started": "dim"}  # The other events are bad news.
RECEIPT_COLOURS = {"freed": "green", "no_effect": "yellow", "dry_run": "dim"}
LOAD_HEADLINES = {
    "whole": ("loaded", "green"),
    "spilled": ("loaded in part", "red"),
    "cpu": ("loaded on the CPU", "yellow"),
    "failed": ("not loaded", "red"),
    "unknown": ("load, result unknown", "dim"),
}


def local_time(time: str, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    with suppress(ValueError, OverflowError):
        return format(datetime.fromisoformat(time).astimezone(), form)
    return time


def headline(event: Event) -> tuple[str, str]:
    """Returns what came of it in a few words, and their colour."""
    if is_receipt(event):
        return receipt_headline(event), "yellow" if event.short else RECEIPT_COLOURS.get(event.outcome or "", "red")
    if event.event == "loaded":
        return LOAD_HEADLINES.get(event.outcome or "", LOAD_HEADLINES["unknown"])
    return event.event.replace("_", " "), (COLOURS | EVENT_COLOURS).get(event.event, "red")


def show_event(screen: Screen, event: Event) -> None:
    where = "".join(f"  {part}" for part in (event.gpu, event.server) if part)
    screen.line(local_time(event.time), (where, "dim"), right=headline(event))
    if event.outcome:
        verb = "take" if event.event == "loaded" else "free"
        expected = f" (expected to {verb} {size_text(event.expected_bytes)})" if event.expected_bytes else ""
        screen.paragraph(f"{event.model}{expected}", 2, "bold")
    screen.paragraph(event.message, 2)
    if event.event == "loaded" and (details := " ".join(_load_details(event))):
        screen.paragraph(details, 2, "dim")


def _load_details(load: Event) -> Iterator[str]:
    if load.demanded_by:
        client = f" from {load.client}" if load.client else ""
        yield f"Asked for by {load.demanded_by}{client}."
    if load.reason and (load.waited_s or 0) >= NOTABLE_WAIT_S:
        yield f"It was {load.reason[0].lower()}{load.reason[1:]}."
    if load.load_s is not None:
        yield f"The load took {load.load_s:.1f} s."
