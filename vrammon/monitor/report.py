"""The planner's knowledge as the records that users see."""

import time
from collections.abc import Iterator

from msgspec import structs

from vrammon.monitor.observer import Observer
from vrammon.policy.levels import threshold_ratios
from vrammon.policy.ownership import Resident
from vrammon.policy.planner import Decision, Planner
from vrammon.values.reports import Gpu, Status, Verdict
from vrammon.values.text import span_text

STALLED = "vrammon's loop has stalled"


def status(observer: Observer) -> Status:
    planner = observer.planner
    gpus = tuple(gpu_report(planner, gpu) for gpu in planner.watches)
    return Status(
        gpus=tuple(map(_without_figures, gpus)) if observer.watching and observer.is_stalled else gpus,
        servers=observer.fleet.states(),
        unplaced=(
            *(_verdict(resident, resident.size, hold.reason) for resident, hold in planner.unplaced()),
            *_sleepers(planner),
        ),
        daemon=observer.watching,
        dry_run=planner.settings.eviction.dry_run,
    )


def gpu_report(planner: Planner, gpu_id: str) -> Gpu:
    watch = planner.watches[gpu_id]
    gpu, card, decision = watch.gpu, watch.gpu.card, planner.decide(gpu_id, time.monotonic())
    holders, unowned = planner.ownership.holders_of(gpu)
    return Gpu(
        id=card.id,
        vendor=card.vendor,
        name=card.name,
        gfx=card.gfx,
        unified=card.unified,
        state=gpu.state,
        ordinals=None if card.partitions is None else tuple(partition.ordinal for partition in card.partitions),
        vram=gpu.vram,
        gtt=gpu.gtt,
        combined=gpu.combined,
        pressure=gpu.pressure,
        available=gpu.available,
        limit=gpu.limit,
        level=watch.level,
        contended=planner.is_contended(watch),
        cause=gpu.cause,
        thresholds=threshold_ratios(watch.thresholds, gpu),
        holders=holders,
        unowned=unowned,
        evictable=None if gpu.pressure is None else planner.ownership.bytes_of(decision.queue, gpu, unowned),
        models=_verdicts(decision, gpu_id),
    )


def _verdicts(decision: Decision, gpu: str) -> tuple[Verdict, ...]:
    def reason(place: int) -> str:
        if decision.hold:
            return decision.hold.reason
        return f"{decision.queue[0].name} goes first" if place else "its server is being asked once more"

    return (
        *(_verdict(model, model.bytes_on(gpu), reason(place), not place) for place, model in enumerate(decision.queue)),
        *(_verdict(model, model.bytes_on(gpu), hold.reason) for model, hold in decision.staying),
    )


def _sleepers(planner: Planner) -> Iterator[Verdict]:
    wait = span_text(planner.settings.eviction.restore_after_s)
    reason = f"unloaded until its memory has been available for {wait}"
    if planner.promises:
        reason += ", and commands started by `exec` have ended"
    for sleeper in planner.sleepers.all():
        if (sleeper.server, sleeper.model) not in planner.ownership.residents:
            yield Verdict(server=sleeper.server, name=sleeper.model, bytes=sum(sleeper.bytes.values()), reason=reason)


def _verdict(resident: Resident, size: int | None, reason: str, goes_next: bool = False) -> Verdict:
    return Verdict(server=resident.server.name, name=resident.name, bytes=size, next=goes_next, reason=reason)


def _without_figures(gpu: Gpu) -> Gpu:
    figures = ("vram", "gtt", "combined", "pressure", "available", "limit", "contended", "unowned", "evictable")
    return structs.replace(
        gpu, state="unreadable", level="unknown", cause=STALLED, holders=(), models=(), **dict.fromkeys(figures)
    )
