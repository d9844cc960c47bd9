"""Why a request for room was refused: how much is available, what limits it, and who holds the rest."""

import time

from vrammon.policy.placement import Room, runtime_total
from vrammon.policy.planner import Planner
from vrammon.values.launches import Request
from vrammon.values.text import LIMITS, size_text

MOST_NAMED = 4


def refusal(request: Request, rooms: dict[str, Room], planner: Planner) -> tuple[str, ...]:
    wanted = "No device has" if request.count == 1 else f"No {request.count} devices of one vendor each have"
    lines = [
        f"{wanted} {size_text(request.need)} available." if request.need else f"{wanted} a known amount of memory."
    ]
    if len(request.devices) < request.count:
        return (f"{request.count} devices were asked for, and {len(request.devices)} can be used from here.",)
    for gpu, device in {device.gpu: device for device in request.devices}.items():
        watch, room = planner.watches.get(gpu), rooms.get(gpu)
        if watch is None or room is None:
            lines.append(f"{gpu}: its memory is unknown: {watch.gpu.cause if watch else 'it is ignored, or gone'}")
            continue
        limit = LIMITS[room.gpu.limit or "vram"]
        lines.append(f"{gpu} ({room.gpu.card.name}): {size_text(max(0, room.available))} available, limited by {limit}")
        if device.shares > 1:
            lines.append(f"  one partition holds {size_text(runtime_total(room.gpu, device))}")
        lines += _holders(gpu, planner)
        if request.evict:
            lines += _models(gpu, room, planner)
        elif planner.decide(gpu, time.monotonic(), making_room=True).queue:
            lines.append("  `vrammon exec` and `vrammon make-room` can evict idle models here")
    if request.evict:
        lines += [f"{model.name} stays: {hold.reason}" for model, hold in planner.unplaced()[:MOST_NAMED]]
    return tuple(lines)


def _amount(size: int | None) -> str:
    return "(size unknown)" if size is None else size_text(size)


def _holders(gpu: str, planner: Planner) -> list[str]:
    holders, unowned = planner.ownership.holders_of(planner.watches[gpu].gpu)
    parts = [f"{holder.name} {_amount(holder.bytes)}" for holder in holders[:MOST_NAMED]]
    if others := holders[MOST_NAMED:]:
        parts.append(f"{len(others)} more {size_text(sum(holder.bytes or 0 for holder in others))}")
    if unowned:
        parts.append(f"no known process {size_text(unowned)}")
    lines = [f"  held by: {', '.join(parts)}"] if parts else []
    if promised := planner.promises.outstanding(gpu, time.monotonic()):
        lines.append(f"  promised to launches that are starting: {size_text(promised)}")
    return lines


def _models(gpu: str, room: Room, planner: Planner) -> list[str]:
    decision = planner.decide(gpu, time.monotonic(), making_room=True)
    lines = [f"  {model.name} stays: {hold.reason}" for model, hold in decision.staying[: 2 * MOST_NAMED]]
    if decision.queue and decision.hold:
        return [*lines, f"  nothing may be evicted: {decision.hold.reason}"]
    if decision.queue:
        return [*lines, f"  evicting all that may go would free at most {size_text(room.evictable)}"]
    return lines or ["  no listed model is known to be in this memory; see `servers` in the configuration"]
