"""A moment in the past, as people type it."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from vrammon.settings import units

CLOCK = re.compile(r"(today|yesterday)? ?(?:([0-9]{1,2})(?:[:.]([0-9]{2}))?(?::([0-9]{2}))? ?([ap])?\.?(?:m\.?)?)?")


def moment(text: str, now: datetime | None = None) -> datetime:
    """In local time, unless it says otherwise. A time of day is the latest that has passed."""
    typed, now = " ".join(text.lower().split()), now or datetime.now()
    if typed.isdecimal() and len(typed) < 8:
        raise ValueError(f"{text!r} is ambiguous; write {typed}h for so many hours ago, or a time such as 3am or 15:00")
    with suppress(ValueError, OverflowError):
        return _checked(datetime.fromisoformat(text.strip()))
    with suppress(ValueError, OverflowError):
        return _checked(now - timedelta(seconds=units.duration(typed.removesuffix(" ago"))))
    with suppress(ValueError):
        if typed and (clock := CLOCK.fullmatch(typed)):
            return _on_the_clock(now, *clock.groups())
    raise ValueError(f"{text!r} is not a time; write it like 3am, 15:30, 2h, yesterday or 2026-03-14")


def _checked(when: datetime) -> datetime:
    when.timestamp()
    return when


def _on_the_clock(now: datetime, day: str | None, *clock: str | None) -> datetime:
    *numbers, half = clock
    hour, minute, second = (int(number or 0) for number in numbers)
    if half and not 1 <= hour <= 12:
        raise ValueError
    hour = hour % 12 + 12 * (half == "p") if half else hour
    when = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
    return when - timedelta(days=1) if day == "yesterday" or (day is None and when > now) else when
