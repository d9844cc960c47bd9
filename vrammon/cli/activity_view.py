"""What is under way and what has just happened, in the words that `status` and `top` share."""

import time
from datetime import datetime

from vrammon.cli.event_view import local_time
from vrammon.values.notices import notices_of
from vrammon.values.reports import Event, Loading, Records, Status, Waiter
from vrammon.values.text import span_text

OUTAGE_EVENTS = ("server_down", "server_up")


def notices(status: Status) -> list[str]:
    """Returns a line for each thing that is amiss or unusual, beside the GPUs' memory."""
    lines = []
    if status.paused_until:
        lines.append(f"Paused until {clock_text(status.paused_until)}; `vrammon resume` ends it.")
    for pin in status.pins:
        lines.append(f"{pin.name} is pinned {f'until {clock_text(pin.until)}' if pin.until else 'by hand'}.")
    lines += [f"{notice.problem} {notice.remedy}" for notice in notices_of(status)]
    if status.dry_run:
        lines.append("This is a dry run: evictions are reported, but nothing is unloaded.")
    if status.gpus and not status.servers and status.daemon:
        lines.append("No servers are configured, so vrammon only watches. `vrammon setup` finds them.")
    return lines


def wait_text(waiter: Waiter) -> str:
    """Returns how long it has waited, at which gate, and how much longer it may wait."""
    text = age_text(waiter.since)
    if waiter.server:
        text += f" at the gate of {waiter.server}"
    if waiter.until:
        text += f", {span_text(max(0, _unix_time(waiter.until) - time.time()))} left"
    if waiter.priority:
        text += f", priority {waiter.priority}"
    return text


def loading_text(load: Loading) -> str:
    doing = "starting" if load.is_start else f"loading on {load.server}"
    return f"{doing} for {age_text(load.since)}"


def latest_events(records: Records) -> list[Event]:
    """Returns the receipts and other events, newest first. A server that flaps has only its last outage or recovery."""
    events = [event for event in records.events if event.event not in OUTAGE_EVENTS]
    by_server = {event.server: event for event in records.events if event.event in OUTAGE_EVENTS}
    return sorted([*records.receipts, *events, *by_server.values()], key=lambda event: event.time, reverse=True)


def age_text(since: str) -> str:
    return span_text(max(0, time.time() - _unix_time(since)))


def clock_text(moment: str) -> str:
    is_today = local_time(moment, "%F") == f"{datetime.now():%F}"
    return local_time(moment, "%H:%M" if is_today else "%Y-%m-%d %H:%M")


def _unix_time(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()
