"""The sentences of events that are not written where they happen."""

from collections.abc import Iterable

from vrammon.values.hardware import Level
from vrammon.values.reports import Event, Holder
from vrammon.values.text import size_text, span_text

SERVER_DOWN_REMEDY = "Start it, or correct its entry under `servers`. Until then none of its models can be evicted."
VERBS = {"freed": "Unloaded", "no_effect": "Unloaded", "failed": "Could not unload", "dry_run": "Would have unloaded"}
NOTABLE_WAIT_S = 1.0  # A shorter wait is mostly the gate's own look at the GPU.
LOAD_SENTENCES = {
    "whole": "{server} loaded {model}",
    "spilled": "{server} loaded {model} partly on the CPU",
    "cpu": "{server} loaded {model} on the CPU",
    "failed": "{server} failed to load {model}",
    "unknown": "{server} was to load {model}, with an unknown result",
}
# A service is one model, which has the server's name.
SERVICE_SENTENCES = {
    "whole": "{model} has loaded",
    "spilled": "{model} has loaded partly on the CPU",
    "cpu": "{model} has loaded on the CPU",
    "failed": "{model} failed to load",
    "unknown": "{model} was to load, with an unknown result",
}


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


def receipt_headline(receipt: Event) -> str:
    """Returns what came of an eviction, in a few words."""
    if receipt.outcome == "no_effect":
        return "effect unknown" if receipt.freed_bytes is None else "freed nothing"
    if receipt.outcome != "freed":
        return "dry run" if receipt.outcome == "dry_run" else "failed"
    if receipt.short:
        return f"freed {size_text(receipt.freed_bytes)} of {size_text(receipt.expected_bytes)}"
    return f"freed {size_text(receipt.freed_bytes)}" if receipt.freed_bytes else "unloaded"


def load_message(load: Event, *, has_gate: bool, is_loaded: bool = False) -> str:
    """Returns the sentence of a `loaded` event."""
    took = f" ({size_text(load.took_bytes)})" if load.took_bytes else ""
    sentences = SERVICE_SENTENCES if load.model == load.server else LOAD_SENTENCES
    sentence = sentences[load.outcome or "unknown"]
    if load.outcome == "unknown" and is_loaded and sentences is LOAD_SENTENCES:
        sentence = "{server} loaded {model}, perhaps not all on the GPU"
    parts = [sentence.format(server=load.server, model=f"{load.model}{took}")]
    if load.waited_s and load.waited_s >= NOTABLE_WAIT_S:
        parts.append(f"after a wait of {span_text(load.waited_s)}")
    if gave_way := [*(load.evicted or ()), *(load.dropped or ())]:
        parts.append(f"in place of {', '.join(gave_way)}")
    if has_gate and not load.gated:
        parts.append("bypassing its gate")
    return ", ".join(parts)
