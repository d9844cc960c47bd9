"""Events and receipts, for a terminal."""

from contextlib import suppress
from datetime import datetime

from vrammon.cli.screen import Screen
from vrammon.values.reports import Event
from vrammon.values.text import size_text

COLOURS = {"ok": "green", "warning": "yellow", "critical": "red", "emergency": "magenta", "unknown": "dim"}


def local_time(time: str, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    with suppress(ValueError, OverflowError):
        return format(datetime.fromisoformat(time).astimezone(), form)
    return time


def headline(event: Event) -> tuple[str, str]:
    """What came of it, and its colour."""
    return {
        "freed": (f"freed {size_text(event.freed_bytes)}" if event.freed_bytes else "unloaded", "green"),
        "no_effect": ("effect unknown" if event.freed_bytes is None else "freed nothing", "yellow"),
        "dry_run": ("dry run", "dim"),
        "failed": ("failed", "red"),
        "restored": ("restored", "green"),
    }.get(event.outcome or event.event, (event.event.replace("_", " "), COLOURS.get(event.event, "red")))


def show_event(screen: Screen, event: Event) -> None:
    where = "".join(f"  {part}" for part in (event.gpu, event.server) if part)
    screen.line(local_time(event.time), (where, "dim"), right=headline(event))
    if event.outcome:
        expected = f" ({size_text(event.expected_bytes)} expected)" if event.expected_bytes else ""
        screen.paragraph(f"{event.model}{expected}", 2, "bold")
    screen.paragraph(event.message, 2)
