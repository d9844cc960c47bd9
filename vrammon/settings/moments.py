"""A moment in the past, as people type it."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from vrammon.settings import units

DAY = r"(?P<day>today|yesterday|[0-9]{4}-[0-9]{2}-[0-9]{2})"
CLOCK = r"(?P<hour>[0-9]{1,2})(?:[:.](?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}))?)? ?(?:(?P<half>[ap])(?:\.?m\.?)?)?"
DAY_AND_CLOCK = re.compile(rf"(?:{DAY}(?: at | |$))?(?:{CLOCK})?")
SHORTEST_DATE = len("20260314")


def moment(text: str, now: datetime | None = None) -> datetime:
    """In local time, unless it says otherwise. A time of day is the latest that has passed."""
    typed, now = " ".join(text.lower().split()), now or datetime.now()
    typed = typed.replace("midnight", "12am").replace("noon", "12pm")
    if typed.isdecimal() and len(typed) < SHORTEST_DATE:
        raise ValueError(f"{text!r} is ambiguous; write {typed}h for so many hours ago, or a time such as 3am or 15:00")
    with suppress(ValueError, OverflowError):
        if typed and (found := DAY_AND_CLOCK.fullmatch(typed)):
            return _on_the_clock(now, found).astimezone()
        if re.fullmatch(r"[0-9.].*[a-y]", typed):  # counted in real hours, whatever the clocks did meanwhile
            return (now.astimezone() - timedelta(seconds=units.duration(typed.removesuffix(" ago")))).astimezone()
        return datetime.fromisoformat(typed.upper()).astimezone()
    raise ValueError(f"{text!r} is not a time; write it like 3am, 15:30, 2h, yesterday or 2026-03-14")


def _on_the_clock(now: datetime, found: re.Match[str]) -> datetime:
    hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    if found["half"] and not 1 <= hour <= 12:
        raise ValueError
    clock = time(hour % 12 + 12 * (found["half"] == "p") if found["half"] else hour, minute, second)
    day = found["day"] or ("today" if clock <= now.time() else "yesterday")
    named = {"today": now.date(), "yesterday": now.date() - timedelta(days=1)}
    return datetime.combine(named.get(day) or date.fromisoformat(day), clock)
