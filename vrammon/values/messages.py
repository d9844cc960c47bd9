"""The sentences of events that are not written where they happen."""

from collections.abc import Iterable

from vrammon.values.hardware import Level
from vrammon.values.reports import Event, Holder
from vrammon.values.text import size_text

SERVER_DOWN_REMEDY = "Start it, or correct its entry under `servers`. Until then none of its models can be evicted."
VERBS = {"freed": "Unloaded", "no_effect": "Unloaded", "failed": "Could not unload", "dry_run": "Would have unloaded"}


def gpu_title(name: str, address: str, every_name: Iterable[str]) -> str:
    """A message may be read alone, as on a phone."""
    return f"{name} at {address}" if list(every_name).count(name) > 1 else name


def level_message(name: str, level: Level, pressure: float | None, available: int | None, cause: str | None) -> str:
    if pressure is None:
        return f"The memory of the {name} is unknown: {cause}"
    standing = "is back to ok" if level == "ok" else f"is at {level}"
    return f"The {name} {standing}: {pressure:.0%} full, with {size_text(available)} available"


def unowned_name(holders: Iterable[Holder]) -> str:
    return "those of unknown size, or " * any(each.bytes is None for each in holders) + "no known process"


def stored_message(receipt: Event) -> str:
    """For a receipt that was stored without one."""
    size = f" ({size_text(receipt.freed_bytes)})" if receipt.freed_bytes is not None else ""
    return f"{VERBS.get(receipt.outcome or '', 'Unloaded')} {receipt.model}{size}: {receipt.reason}"
