"""The policy's knowledge as frozen records, for whoever reports."""

from collections.abc import Iterator

from msgspec import Struct

from vrammon.policy import contention, notifications
from vrammon.policy.demands import pressure, restore
from vrammon.policy.gpus.levels import threshold_ratios
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import rules
from vrammon.policy.room import ledger, queue
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest
from vrammon.values.hardware import Card, Measure, Process
from vrammon.values.models import Listed
from vrammon.values.reports import Gpu, Loading, Pin, ServerState, Status, Verdict, Waiter

BYPASS_SHOWN_S = 86400.0  # A client that goes around a gate may load a model only once a day.
HANGS = "its load seems to hang; `vrammon unload` clears it"


class View(Struct, frozen=True):
    status: Status
    cards: tuple[Card, ...]  # Ignored ones too.
    measures: tuple[Measure, ...]
    processes: tuple[Process, ...]
    models: tuple[tuple[str, Listed], ...]  # Each with its server's name.


def view_of(state: State) -> View:
    gpus = _in_device_order(state)
    unplaced = [_verdict(model, model.place.size, rules.why_it_is_on_no_gpu(model).text) for model in state.unplaced()]
    status = Status(
        gpus=tuple(_gpu(state, gpu) for gpu in gpus),
        servers=tuple(_server(state, server) for server in state.servers.values()),
        unplaced=(*unplaced, *_stopped(state)),
        loading=tuple(_loads(state)),
        dry_run=state.settings.eviction.dry_run,
        paused_until=_time_or_none(state, state.paused_until if state.is_paused else None),
        pins=tuple(Pin(name, _time_or_none(state, until)) for name, until in state.pins.items()),
    )
    models = tuple((model.traits.name, model.listed) for model in state.models() if model.listed and model.server.up)
    return View(status, tuple(state.cards.values()), tuple(gpu.measure for gpu in gpus), state.processes or (), models)


def _time_or_none(state: State, moment: float | None) -> str | None:
    return None if moment is None else notifications.time_of(state, moment)


def _in_device_order(state: State) -> list[GpuTracker]:
    vendors = list(dict.fromkeys(card.vendor for card in state.cards.values()))

    def order(gpu: GpuTracker) -> tuple[int, float]:
        card = gpu.measure.card
        ordinal = card.partitions[0].ordinal if card.partitions else float("inf")
        return vendors.index(card.vendor), ordinal

    return sorted(state.gpus.values(), key=order)


def _gpu(state: State, gpu: GpuTracker) -> Gpu:
    measure = gpu.measure
    card = measure.card
    decision = pressure.Decision(None, [], [])
    if state.ownership.in_memory_of(measure):
        decision = pressure.decide(state, gpu)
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
        reserved=_reserved(state, gpu),
        waiting=tuple(_waiter(state, demand, gpu) for demand in queue.in_order(state) if gpu.id in demand.bytes),
        lost=gpu.is_gone or card.lost,
    )


def _reserved(state: State, gpu: GpuTracker) -> int:
    """Returns the bytes that are free, but promised to launches and loads."""
    if gpu.free is None or not (state.reservations or state.loading):
        return 0
    books = ledger.ledger_of(state, gpu)
    return books.free - max(0, books.grantable)


def _waiter(state: State, demand: Demand, gpu: GpuTracker) -> Waiter:
    server = state.servers.get(demand.kind.server) if isinstance(demand.kind, GateRequest) else None
    rule = queue.rule_of(state, demand)
    ends_at = demand.deadline
    if rule.max_wait_s is not None and state.now < demand.made_at + rule.max_wait_s:
        ends_at = demand.made_at + rule.max_wait_s
    return Waiter(
        who=notifications.confirmed_name(state, demand),
        bytes=demand.bytes[gpu.id],
        since=notifications.time_of(state, demand.since),
        reason=demand.waiting_for,
        server=server.traits.name if server else None,
        until=notifications.time_of(state, ends_at),
        priority=rule.priority,
    )


def _loads(state: State) -> Iterator[Loading]:
    for model in state.loading.values():
        attempt = model.attempt
        if attempt and attempt.is_granted and (not model.traits.queues_jobs or not model.listed):
            yield Loading(
                server=model.traits.name,
                model=model.name,
                bytes=attempt.need.bytes,
                gpus=tuple(attempt.promise.lasting or attempt.promise.bytes),
                since=notifications.time_of(state, attempt.began_at),
                is_start=model.traits.is_service,
            )


def _verdicts(decision: pressure.Decision, gpu: GpuTracker) -> Iterator[Verdict]:
    for index, model in enumerate(decision.queue):
        if decision.reason:
            reason = decision.reason.text
        elif index:
            reason = f"{decision.queue[0].name} is evicted first"
        else:
            reason = "its server is being asked once more"
        yield _verdict(model, model.place.bytes_on(gpu.id), reason, is_next=index == 0)
    for model, why in decision.staying:
        yield _verdict(model, model.place.bytes_on(gpu.id), why.text)


def _verdict(model: ModelRecord, size: int | None, reason: str, *, is_next: bool = False) -> Verdict:
    return Verdict(
        server=model.traits.name,
        name=model.name,
        bytes=size,
        next=is_next,
        reason=HANGS if model.copy.hangs and model.phase == "loading" else reason,
        state="resident" if model.phase == "gone" else model.phase,
        on_cpu=model.listed.on_cpu if model.listed else None,
        spilled=model.copy.has_spilled and model.listed is not None,
    )


def _stopped(state: State) -> Iterator[Verdict]:
    for model in state.models():
        if model.stopped and model.phase == "stopped":
            size = sum(model.stopped.bytes.values()) or None
            yield _verdict(model, size, restore.why_it_waits(state, model, model.stopped))
    for server in state.servers.values():
        if server.traits.is_service and server.up and all(model.phase == "gone" for model in server.models.values()):
            yield _idle_service(server)
    for stopped in state.unclaimed:
        size = sum(stopped.bytes.values()) or None
        reason = "unloaded, and its server is no longer configured"
        yield Verdict(server=stopped.server, name=stopped.model, bytes=size, reason=reason, state="stopped")


def _idle_service(server: ServerRecord) -> Verdict:
    """Describes a service that is not running, although vrammon has not stopped it."""
    name = server.traits.name
    starter = "a request at its gate" if server.traits.gated else "`vrammon load`"
    return Verdict(server=name, name=name, bytes=None, reason=f"not running until {starter} starts it", state="stopped")


def _server(state: State, server: ServerRecord) -> ServerState:
    failed = (name for name, at in server.failed_loads.items() if state.now - at < notifications.FAILURE_SHOWN_S)
    hanging = (model.name for model in server.models.values() if model.copy.hangs and model.phase == "loading")
    was_bypassed = server.traits.gated and state.now - server.bypassed_at < BYPASS_SHOWN_S
    return ServerState(
        name=server.traits.name,
        kind=server.traits.kind,
        up=server.up,
        cause=server.cause,
        url=server.traits.url,
        failed_loads=tuple(failed),
        hanging_loads=tuple(hanging),
        takes_no_gpu=server.takes_no_gpu,
        bypassed=_time_or_none(state, server.bypassed_at if was_bypassed else None),
    )
