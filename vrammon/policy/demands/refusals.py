"""Why a request for room was refused: how much is available, what limits it, and who holds the rest."""

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations, rules
from vrammon.policy.room.placement import Offer, choose, runtime_total
from vrammon.policy.state.records import Demand, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Request
from vrammon.values.messages import unowned_name
from vrammon.values.text import LIMITS, size_text

MOST_NAMED = 4


def why_it_is_barred(state: State, gpu: GpuTracker) -> str | None:
    sharing, is_reserved = gpu.measure.card.sharing, any(gpu.id in each.bytes for each in state.reservations.values())
    if sharing == "exclusive" and (is_reserved or any(gpu.id in process.held for process in state.processes or ())):
        return "its compute mode lets in one process, and it has one"
    return "its compute mode is Prohibited" if sharing == "prohibited" else None


def refusal(state: State, demand: Demand, request: Request, offers: dict[str, Offer]) -> tuple[str, ...]:
    if len(request.devices) < request.count:
        return (f"{request.count} devices were asked for, and {len(request.devices)} can be used from here.",)
    wanted = (
        f"{size_text(request.need)} available" if request.need else "a known amount of memory, and room for a process"
    )
    if request.wait_s and choose(request, offers):
        return ("There is room, but launches that wait are served oldest first. Without --wait it would start now.",)
    sizes = [runtime_total(gpu.measure, each) for each in request.devices if (gpu := state.gpus.get(each.gpu))]
    lines = [f"No device has {wanted}." if request.count == 1 else f"Fewer than {request.count} devices have {wanted}."]
    if sizes and all(sizes) and request.need > max(sizes):
        lines[0] += f" The largest holds {size_text(max(sizes))} in all."
    if request.count > 1 and len({device.vendor for device in request.devices}) > 1:
        lines.append("Devices of different vendors cannot be used together.")
    for name, device in {device.gpu: device for device in request.devices}.items():
        gpu, offer = state.gpus.get(name), offers.get(name)
        if gpu is None or gpu.free is None:
            lines.append(f"{name}: its memory is unknown: {gpu.measure.cause if gpu else 'it is ignored, or gone'}")
            continue
        title = f"{name} ({gpu.measure.card.name})"
        if offer is None:
            lines += [f"{title}: {why_it_is_barred(state, gpu)}", *_holders(state, gpu)]
            continue
        limit = LIMITS[gpu.measure.limit or "vram"]
        lines.append(f"{title}: {size_text(max(0, offer.available))} available, limited by {limit}")
        if device.shares > 1:
            lines.append(f"  one partition holds {size_text(runtime_total(gpu.measure, device))}")
        lines += _holders(state, gpu)
        if request.evict:
            lines += _models(state, demand, gpu, offer)
        elif offer.evictable:
            lines.append("  `vrammon exec` and `vrammon make-room` can evict idle models here")
    if request.evict:
        unplaced = state.unplaced()[:MOST_NAMED]
        lines += map(on_no_gpu, unplaced)
        lines += [f"{each.traits.name} is down: {each.cause}" for each in state.servers.values() if each.up is False]
    return tuple(lines)


def on_no_gpu(model: ModelRecord) -> str:
    reason = rules.why_it_is_on_no_gpu(model)
    return f"{model.name} stays: {reason.text}" + f"; see {reason.setting}" * bool(reason.setting)


def what_it_waits_for(state: State, request: Request, gpus: list[GpuTracker]) -> str:
    """Without figures that move, so that it is said once."""
    holders = (holder.name for gpu in gpus for holder in state.ownership.holders_of(gpu.measure)[0][:1])
    reserved = (each.who for each in state.reservations.values() if any(each.bytes.get(gpu.id) for gpu in gpus))
    names = ", ".join(list(dict.fromkeys([*reserved, *holders]))[:MOST_NAMED])
    devices = "a device" if request.count == 1 else f"{request.count} devices"
    wanted = f"{size_text(request.need)}{f' on each of {devices}' * (request.count > 1)}" if request.need else devices
    return f"waiting for {wanted}" + f", held by {names}" * bool(names)


def _holders(state: State, gpu: GpuTracker) -> list[str]:
    holders, unowned = state.ownership.holders_of(gpu.measure)
    driver = min(unowned or 0, gpu.measure.driver_bytes)
    parts = [
        f"{each.name} {size_text(each.bytes) if each.bytes else '(size unknown)'}" for each in holders[:MOST_NAMED]
    ]
    parts += [f"{len(holders) - MOST_NAMED} more"] * (len(holders) > MOST_NAMED)
    rest = ("driver", driver), (unowned_name(holders), (unowned or 0) - driver)
    parts += [f"{name} {size_text(size)}" for name, size in rest if size]
    lines = [f"  held by: {', '.join(parts)}"] if parts else []
    sizes = reservations.outstanding(state, gpu).items()
    if reserved := [f"{state.reservations[name].who} {size_text(size)}" for name, size in sizes if size]:
        lines.append(f"  reserved, as promised to launches and loads: {', '.join(reserved[:MOST_NAMED])}")
    return lines


def _models(state: State, demand: Demand, gpu: GpuTracker, offer: Offer) -> list[str]:
    lines = []
    for model in state.models_in(gpu):
        reason = rules.why_it_stays(state, model, demand.waivers)
        if reason or model.key in demand.outcomes:
            lines.append(f"  {model.name} stays: {reason.text if reason else 'it went once, and came back'}")
    lines = lines[: 2 * MOST_NAMED]
    if offer.evictable:
        return [*lines, f"  evicting all that may go would free at most {size_text(offer.evictable)}"]
    return lines or ["  no listed model is known to be in this memory; see `servers` in the configuration"]
