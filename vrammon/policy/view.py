"""The policy's knowledge as frozen records, for whoever reports."""

from collections.abc import Iterator

from msgspec import Struct

from vrammon.policy import contention, notifications
from vrammon.policy.demands import pressure, restore
from vrammon.policy.gpus.levels import threshold_ratios
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import reservations, rules
from vrammon.policy.state.records import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.hardware import Card, Measure, Process
from vrammon.values.models import Listed
from vrammon.values.reports import Gpu, Pin, ServerState, Status, Verdict, Waiter


class View(Struct, frozen=True):
    status: Status
    cards: tuple[Card, ...]  # ignored ones too
    measures: tuple[Measure, ...]
    processes: tuple[Process, ...]
    models: tuple[tuple[str, Listed], ...]  # each with its server's name


def view_of(state: State) -> View:
    vendors = list(dict.fromkeys(card.vendor for card in state.cards.values()))

    def device_order(gpu: GpuTracker) -> tuple[int, float]:
        card = gpu.measure.card
        return vendors.index(card.vendor), card.partitions[0].ordinal if card.partitions else float("inf")

    gpus = sorted(state.gpus.values(), key=device_order)
    unplaced = (_verdict(model, model.place.size, rules.why_it_is_on_no_gpu(model).text) for model in state.unplaced())
    status = Status(
        gpus=tuple(_gpu(state, gpu) for gpu in gpus),
        servers=tuple(_servers(state)),
        unplaced=(*unplaced, *_stopped(state)),
        dry_run=state.settings.eviction.dry_run,
        paused_until=notifications.time_of(state, state.paused_until or 0) if state.is_paused else None,
        pins=tuple(
            Pin(name, None if until is None else notifications.time_of(state, until))
            for name, until in state.pins.items()
        ),
    )
    models = tuple((model.traits.name, model.listed) for model in state.models() if model.listed and model.server.up)
    return View(status, tuple(state.cards.values()), tuple(gpu.measure for gpu in gpus), state.processes or (), models)


def _gpu(state: State, gpu: GpuTracker) -> Gpu:
    measure, card = gpu.measure, gpu.measure.card
    decision = pressure.decide(state, gpu) if state.ownership.in_memory_of(measure) else pressure.Decision(None, [], [])
    holders, unowned = state.ownership.holders_of(measure)
    return Gpu(
        id=card.id,
        vendor=card.vendor,
        name=card.name,
        gfx=card.gfx,
        unified=card.unified,
        state=measure.state,
        ordinals=None if card.partitions is None else tuple(partition.ordinal for partition in card.partitions),
        vram=measure.vram,
        gtt=measure.gtt,
        combined=measure.combined,
        pressure=measure.pressure,
        available=measure.available,
        limit=measure.limit,
        level=gpu.level,
        contended=contention.is_contended(state, gpu),
        cause=measure.cause,
        thresholds=threshold_ratios(gpu.thresholds, measure),
        holders=holders,
        unowned=unowned,
        evictable=None if measure.pressure is None else state.most_held(decision.queue, gpu),
        models=tuple(_verdicts(decision, gpu)),
        driver=min(measure.driver_bytes, unowned or 0),
        reserved=sum(reservations.outstanding(state, gpu).values()) if state.reservations else 0,
        waiting=tuple(
            Waiter(
                who=each.who or "",
                bytes=each.bytes[gpu.id],
                since=notifications.time_of(state, each.since),
                reason=each.waiting_for,
            )
            for each in state.demands.values()
            if gpu.id in each.bytes
        ),
        lost=gpu.is_gone or card.lost,
    )


def _verdicts(decision: pressure.Decision, gpu: GpuTracker) -> Iterator[Verdict]:
    for place, model in enumerate(decision.queue):
        in_line = f"{decision.queue[0].name} goes first" if place else "its server is being asked once more"
        yield _verdict(
            model, model.place.bytes_on(gpu.id), decision.reason.text if decision.reason else in_line, not place
        )
    for model, reason in decision.staying:
        yield _verdict(model, model.place.bytes_on(gpu.id), reason.text)


def _verdict(model: ModelRecord, size: int | None, reason: str, goes_next: bool = False) -> Verdict:
    return Verdict(
        server=model.traits.name,
        name=model.name,
        bytes=size,
        next=goes_next,
        reason=reason,
        state="resident" if model.phase == "gone" else model.phase,
        on_cpu=model.listed.on_cpu if model.listed else None,
        spilled=bool(model.spilled),
    )


def _stopped(state: State) -> Iterator[Verdict]:
    for model in state.models():
        if model.stopped and model.phase == "stopped":
            yield _verdict(model, sum(model.stopped.bytes.values()) or None, restore.why_it_waits(state, model.stopped))
    for each in state.unclaimed:
        reason = "unloaded, and its server is no longer configured"
        yield Verdict(
            server=each.server, name=each.model, bytes=sum(each.bytes.values()) or None, reason=reason, state="stopped"
        )


def _servers(state: State) -> Iterator[ServerState]:
    for server in state.servers.values():
        failed = (name for name, at in server.failed_loads.items() if state.now - at < notifications.FAILURE_SHOWN_S)
        traits = server.traits
        yield ServerState(
            name=traits.name,
            kind=traits.kind,
            up=server.up,
            cause=server.cause,
            url=traits.url,
            failed_loads=tuple(failed),
        )
