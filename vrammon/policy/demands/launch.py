"""`pick`, `make-room` and `exec` demand room on devices."""

from functools import partial

from vrammon.policy.actions import Progress
from vrammon.policy.demands import refusals
from vrammon.policy.demands.plans import (
    Evict,
    Plan,
    Queue,
    Victims,
    Wait,
    is_cleared,
    leaving_from,
    look,
    needed,
    on_their_way,
    waiting_for,
)
from vrammon.policy.gpus.tracker import FRUITLESS_LIMIT, GpuTracker
from vrammon.policy.models import receipts, reservations, rules
from vrammon.policy.room.placement import Offer, choose, device_available, needs_by_gpu, runtime_total, without_fallback
from vrammon.policy.state.records import Demand, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Answer, Device, Grant, Request
from vrammon.values.text import size_text

DRY_RUN = "Nothing was evicted, because this is a dry run; see eviction.dry_run, and `run --dry-run`."


def plan(state: State, demand: Demand, request: Request, queue: Queue) -> Plan:
    if demand.looked_at is None or (demand.looking and not demand.reason):  # later looks must not cost it its place
        return Wait() if demand.looking else look(state, demand)
    offers = offers_for(state, demand, request, queue)
    if request.evict and not request.launch:
        request = without_fallback(request, offers)
    ahead = [(who, gpus) for who, gpus in queue.queued_on if gpus & offers.keys()] if request.wait_s else []
    open_to_it = {gpu: offer for gpu, offer in offers.items() if not any(gpu in gpus for _, gpus in ahead)}
    choose_from = partial(
        choose, request.on(demand.devices or request.devices), users=partial(reservations.users, state)
    )
    chosen = choose_from(open_to_it)
    if not chosen:
        blocker = ahead[0][0] if ahead and choose_from(offers) else None
        wait = _for_what_is_ending(state, demand, request, open_to_it, queue)
        return wait or _without_room(state, demand, request, offers, queue, len(ahead), blocker)
    needs = needs_by_gpu(chosen, request.need)
    short = {gpu: need - offers[gpu].available for gpu, need in needs.items() if need > max(0, offers[gpu].available)}
    demand.bytes = dict(needs)
    queue.claimed.update(needs if short or demand.outcomes else {})
    if not short:
        unwritten = (model for gpu in needs for model in on_their_way(state, state.gpus[gpu]))
        awaits_receipt = state.now < demand.deadline and any(model.key in demand.outcomes for model in unwritten)
        return Wait() if awaits_receipt else _grant(state, demand, request, chosen, offers)
    if any(state.gpus[gpu].awaits_release for gpu in short):
        return Wait()
    demand.devices = chosen  # what is freed here must not be wasted
    plan = _make_room(state, demand, request, short, _granted(chosen, offers))
    if isinstance(plan, Evict) and not (request.dry_run or state.settings.eviction.dry_run):
        queue.closed |= {model.key: request.who for model, _ in plan.victims}
    return plan


def offers_for(state: State, demand: Demand, request: Request, queue: Queue) -> dict[str, Offer]:
    offers = {}
    for gpu in filter(None, map(state.gpus.get, dict.fromkeys(device.gpu for device in request.devices))):
        if gpu.free is not None and not refusals.why_it_is_barred(state, gpu):
            available = gpu.free - sum(reservations.outstanding(state, gpu).values()) - queue.claimed[gpu.id]
            movable = [] if queue.claimed[gpu.id] else [*_candidates(state, demand, gpu), *leaving_from(state, gpu)]
            offers[gpu.id] = Offer(
                gpu.measure, available, state.most_held(movable, gpu), reservations.unsized(state, gpu)
            )
    return offers


def _candidates(state: State, demand: Demand, gpu: GpuTracker) -> list[ModelRecord]:
    untried = (model for model in state.models_in(gpu) if model.key not in demand.outcomes)
    may_go = (model for model in untried if not rules.why_it_stays(state, model, demand.waivers))
    return sorted(may_go, key=lambda model: rules.eviction_order(model, gpu))


def _for_what_is_ending(
    state: State, demand: Demand, request: Request, offers: dict[str, Offer], queue: Queue
) -> Wait | None:
    """Memory that is on its way back, or a model that answers through a gate and so can be made to take turns."""
    if not request.evict or request.dry_run or state.settings.eviction.dry_run:
        return None
    if any(state.gpus[gpu].awaits_release for gpu in offers):
        return Wait()
    answering, later = dict[str, list[ModelRecord]](), {}
    for name, offer in offers.items():
        untried = (model for model in state.models_in(state.gpus[name]) if model.key not in demand.outcomes)
        reasons = ((model, rules.why_it_stays(state, model, demand.waivers)) for model in untried if model.requests)
        answering[name] = [model for model, reason in reasons if reason is rules.BUSY and not queue.claimed[name]]
        later[name] = offer._replace(evictable=offer.evictable + state.most_held(answering[name], state.gpus[name]))
    needs = needs_by_gpu(choose(request, later) or (), request.need)
    awaited = [
        model
        for name, need in needs.items()
        for model in needed(
            {each: state.most_held([each], state.gpus[name]) for each in answering[name]},
            need - offers[name].available - offers[name].evictable,
        )
    ]
    if not awaited:
        return None
    demand.devices, demand.bytes, turn_s = (), dict(needs), state.settings.eviction.turn_s
    queue.closed |= {model.key: request.who for model in awaited if state.now - model.turn_from >= turn_s}
    return Wait(f"Waiting for {awaited[0].name} to finish its answer and go")


def _make_room(state: State, demand: Demand, request: Request, short: dict[str, int], granted: Answer) -> Plan:
    victims: Victims = []
    waits = []
    for name, missing in short.items():
        gpu = state.gpus[name]
        candidates = _candidates(state, demand, gpu)
        # Short of enough without it, one that has not gone in its time is waited for too.
        awaited = on_their_way(state, gpu, patiently=True) or leaving_from(state, gpu) * (
            state.most_held(candidates, gpu) < missing
        )
        waits += [waiting_for(model) for model in awaited]
        victims += [
            (model, gpu) for model in needed({each: state.most_held([each], gpu) for each in candidates}, missing)
        ]
    if waits or not victims:
        return max(waits, default=Wait())
    if list(demand.outcomes.values()).count("no_effect") >= FRUITLESS_LIMIT:
        return Answer(refusal=("Stopped: two evictions freed nothing.",))
    demand.reason = f"room for {size_text(request.need)} was asked for"
    demand.because = f"{request.who} asked for {size_text(request.need)}"
    if not (request.dry_run or state.settings.eviction.dry_run) or not is_cleared(state, demand, victims):
        return Evict(victims)
    for model, on in dict(victims).items():
        state.do(Progress(demand.ticket, f"Would unload {receipts.described(model, on)}"))
        if not request.dry_run:
            receipts.rehearse(state, model, on, demand)
    return granted if request.dry_run else Answer(refusal=(DRY_RUN,))


def _without_room(
    state: State,
    demand: Demand,
    request: Request,
    offers: dict[str, Offer],
    queue: Queue,
    ahead: int,
    blocker: str | None,
) -> Plan:
    demand.devices, gpus = (), [state.gpus[device.gpu] for device in request.devices if device.gpu in state.gpus]
    large_enough = {gpu.id for gpu in gpus if request.need <= (gpu.measure.pool or request.need)}
    if request.wait_s and sum(device.gpu in large_enough for device in request.devices) >= request.count:
        queue.queued_on.append((request.who, large_enough))
        demand.bytes = dict.fromkeys(sorted(large_enough), request.need)
        cause = f"behind {blocker}" if blocker else refusals.what_it_waits_for(state, request, gpus)
        return Wait(f"Number {ahead + 1} in the queue, {cause}")
    if request.evict and any(queue.claimed[gpu] for gpu in offers):
        return Wait("Waiting for an earlier request for room")
    return Answer(refusal=refusals.refusal(state, demand, request, offers))


def _grant(
    state: State, demand: Demand, request: Request, devices: tuple[Device, ...], offers: dict[str, Offer]
) -> Plan:
    reservation = None
    if request.launch:
        reservation = reservations.reserve(
            state,
            request.who,
            needs_by_gpu(devices, request.need),
            commands=(demand.caller,) if demand.caller else (),
            devices=devices,
            hold=request.hold,
            starting_engine=request.engine == "vllm",
        )
    return Answer(_granted(devices, offers).grants, reservation=reservation)


def _granted(devices: tuple[Device, ...], offers: dict[str, Offer]) -> Answer:
    def grant(device: Device) -> Grant:
        offer = offers[device.gpu]
        return Grant(device=device, available=device_available(offer, device), total=runtime_total(offer.gpu, device))

    return Answer(tuple(map(grant, devices)))
