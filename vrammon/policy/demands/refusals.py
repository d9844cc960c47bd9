"""Why a request for room was refused: how much is available, what limits it, and who holds the rest."""

from collections.abc import Mapping

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import holdings, rules
from vrammon.policy.room import ledger, victims
from vrammon.policy.room.placement import Offer, choose, runtime_total
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Device, Request
from vrammon.values.messages import unowned_name
from vrammon.values.text import LIMITS, size_text

MOST_NAMED = 4  # Of the holders, models or launches in one line.


def why_it_is_barred(state: State, gpu: GpuTracker) -> str | None:
    """Returns why no further process can use this GPU, whatever its memory."""
    sharing = gpu.measure.card.sharing
    if sharing == "prohibited":
        return "its compute mode is Prohibited"
    if sharing != "exclusive":
        return None
    is_reserved = any(gpu.id in reservation.bytes for reservation in state.reservations.values())
    is_used = any(gpu.id in process.held for process in state.processes or ())
    return "its compute mode lets in one process, and it has one" if is_reserved or is_used else None


def refusal(state: State, demand: Demand, request: Request, offers: Mapping[str, Offer]) -> tuple[str, ...]:
    if len(request.devices) < request.count:
        return (f"{request.count} devices were asked for, and {len(request.devices)} can be used from here.",)
    if request.wait_s and not request.everything and choose(request, offers):
        return ("There is room, but launches that wait are served oldest first. Without --wait it would start now.",)
    lines = [_headline(state, request)]
    if request.count > 1 and len({device.vendor for device in request.devices}) > 1:
        lines.append("Devices of different vendors cannot be used together.")
    for device in {device.gpu: device for device in request.devices}.values():
        lines += _device_lines(state, demand, request, device, offers.get(device.gpu))
    if request.evict:
        lines += map(on_no_gpu, state.unplaced()[:MOST_NAMED])
        down = (server for server in state.servers.values() if server.up is False)
        lines += [f"{server.traits.name} is down: {server.cause}" for server in down]
    return tuple(lines)


def on_no_gpu(model: ModelRecord) -> str:
    reason = rules.why_it_is_on_no_gpu(model)
    line = f"{model.name} stays: {reason.text}"
    return f"{line}; see {reason.setting}" if reason.setting else line


def what_it_waits_for(state: State, request: Request, gpus: list[GpuTracker]) -> str:
    """Describes a wait without figures that move, so that it is said once."""
    names = [each.who for each in state.reservations.values() if any(each.bytes.get(gpu.id) for gpu in gpus)]
    for gpu in gpus:
        holders, _ = state.ownership.holders_of(gpu.measure)
        names += [holder.name for holder in holders[:1]]
    wanted = "a device" if request.count == 1 else f"{request.count} devices"
    if request.need:
        wanted = size_text(request.need) if request.count == 1 else f"{size_text(request.need)} on each of {wanted}"
    if not names:
        return f"waiting for {wanted}"
    return f"waiting for {wanted}, held by {', '.join(list(dict.fromkeys(names))[:MOST_NAMED])}"


def _headline(state: State, request: Request) -> str:
    wanted = "a known amount of memory, and room for a process"
    if request.everything:
        wanted = "a known amount of memory that can be cleared"
    elif request.need:
        wanted = f"{size_text(request.need)} available"
    line = f"No device has {wanted}." if request.count == 1 else f"Fewer than {request.count} devices have {wanted}."
    devices = (device for device in request.devices if device.gpu in state.gpus)
    sizes = [runtime_total(state.gpus[device.gpu].measure, device) for device in devices]
    if sizes and all(sizes) and request.need > max(sizes):
        line += f" The largest holds {size_text(max(sizes))} in all."
    return line


def _device_lines(state: State, demand: Demand, request: Request, device: Device, offer: Offer | None) -> list[str]:
    gpu = state.gpus.get(device.gpu)
    if gpu is None:
        return [f"{device.gpu}: its memory is unknown: it is ignored, or has disappeared"]
    if gpu.free is None:
        return [f"{gpu.id}: its memory is unknown: {gpu.measure.cause}"]
    title = f"{gpu.id} ({gpu.measure.card.name})"
    if offer is None:
        return [f"{title}: {why_it_is_barred(state, gpu)}", *_holders(state, gpu)]
    limit = LIMITS[gpu.measure.limit or "vram"]
    lines = [f"{title}: {size_text(max(0, offer.available))} available, limited by {limit}"]
    if device.shares > 1:
        lines.append(f"  one partition holds {size_text(runtime_total(gpu.measure, device))}")
    lines += _holders(state, gpu)
    lines += _promises(state, gpu)
    if request.evict:
        lines += _models(state, demand, gpu, offer)
    elif offer.evictable:
        lines.append("  `vrammon exec` and `vrammon make-room` can evict idle models here")
    return lines


def _holders(state: State, gpu: GpuTracker) -> list[str]:
    holders, unowned = state.ownership.holders_of(gpu.measure)
    parts = []
    for holder in holders[:MOST_NAMED]:
        parts.append(f"{holder.name} {size_text(holder.bytes) if holder.bytes else '(size unknown)'}")
    if len(holders) > MOST_NAMED:
        parts.append(f"{len(holders) - MOST_NAMED} more")
    driver = min(unowned or 0, gpu.measure.driver_bytes)
    if driver:
        parts.append(f"driver {size_text(driver)}")
    if rest := (unowned or 0) - driver:
        parts.append(f"{unowned_name(holders)} {size_text(rest)}")
    return [f"  held by: {', '.join(parts)}"] if parts else []


def _promises(state: State, gpu: GpuTracker) -> list[str]:
    launches = ledger.ledger_of(state, gpu).launches
    parts = [f"{state.reservations[name].who} {size_text(size)}" for name, size in launches.items() if size]
    for model in holdings.models_on(state, gpu):
        if model.attempt and (size := model.attempt.promise.bytes.get(gpu.id)):
            parts.append(f"{model.name} {size_text(size)}")
    return [f"  reserved for: {', '.join(parts[:MOST_NAMED])}"] if parts else []


def _models(state: State, demand: Demand, gpu: GpuTracker, offer: Offer) -> list[str]:
    lines = []
    for model in state.models_in(gpu):
        if reason := victims.why_it_stays(state, demand, model):
            lines.append(f"  {model.name} stays: {reason.text}")
    lines = lines[: 2 * MOST_NAMED]
    if offer.evictable:
        return [*lines, f"  evicting every evictable model would free at most {size_text(offer.evictable)}"]
    hint = "" if state.servers else "; the configuration has no `servers`"
    return lines or [f"  there is no known model to evict{hint}"]
