"""`pick`, `make-room` and `exec` demand room on devices."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from msgspec import structs

from vrammon.policy.actions import Progress
from vrammon.policy.demands import plans, refusals
from vrammon.policy.demands.plans import DRY_RUN, Evict, Plan
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES
from vrammon.policy.gpus.tracker import FRUITLESS_LIMIT
from vrammon.policy.models import receipts, reservations
from vrammon.policy.room import ledger, placement, queue, victims
from vrammon.policy.room.ledger import Ledger
from vrammon.policy.room.placement import Offer
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Answer, Device, Grant, Request
from vrammon.values.saved import Reservation
from vrammon.values.text import size_text

Ledgers = Mapping[str, Ledger]  # By GPU.


def plan(state: State, demand: Demand, request: Request, waiting: Queue) -> Plan:
    if not demand.observation.count:
        return plans.observe(state, demand)
    ledgers = _ledgers_for(state, request, waiting)
    is_everything = request.everything
    if is_everything:
        request = _for_everything(state, demand, request, _open_to(state, request, ledgers, waiting))
    if request.evict and not request.launch:
        request = placement.without_fallback(request, _offers(state, demand, request, ledgers))
    devices = _choose(state, demand, request, _open_to(state, request, ledgers, waiting))
    if not devices:
        return _without_room(state, demand, request, ledgers, waiting)

    needs = placement.needs_by_gpu(devices, request.need)
    demand.bytes = dict(needs)
    chosen = _victims_for(state, demand, request, needs, ledgers) if request.evict and request.need else []
    is_short = any(need > max(0, _available(request, ledgers[gpu])) for gpu, need in needs.items())
    if chosen or is_short:
        demand.devices = devices  # What is freed here must not be wasted.
        result = _make_room(state, demand, request, chosen, [ledgers[gpu] for gpu in needs])
    else:
        result = _why_not_yet(state, demand, request, needs)
    if isinstance(result, Evict | Wait):
        waiting.claim(needs, chosen)
    if result is not None:
        return result
    reservation = None if request.dry_run else _reserve(state, demand, request, devices)
    return Answer(_grants(request, devices, ledgers), reservation=reservation)


def refusal(state: State, demand: Demand, request: Request, waiting: Queue) -> tuple[str, ...]:
    """Returns the lines that say why the request has no room."""
    ledgers = _ledgers_for(state, request, waiting)
    return refusals.refusal(state, demand, request, _offers(state, demand, request, ledgers))


def _ledgers_for(state: State, request: Request, waiting: Queue) -> dict[str, Ledger]:
    gpus = state.gpus_named(dict.fromkeys(device.gpu for device in request.devices))
    usable = (gpu for gpu in gpus if gpu.free is not None and not refusals.why_it_is_barred(state, gpu))
    return {gpu.id: waiting.ledger(gpu) for gpu in usable}


def _ahead_of(request: Request, ledgers: Ledgers, waiting: Queue) -> list[tuple[str, set[str]]]:
    """Returns the launches that wait for the same GPUs. A launch that does not wait does not queue."""
    if not request.wait_s:
        return []
    return [(who, gpus) for who, gpus in waiting.launches if gpus & ledgers.keys()]


def _open_to(state: State, request: Request, ledgers: Ledgers, waiting: Queue) -> Ledgers:
    closed = {gpu for _, gpus in _ahead_of(request, ledgers, waiting) for gpu in gpus}
    if request.everything and request.wait_s:
        closed |= {gpu for reservation in state.reservations.values() for gpu in reservation.bytes}
    return {gpu: books for gpu, books in ledgers.items() if gpu not in closed}


def _available(request: Request, books: Ledger) -> int:
    if request.evict:
        return books.grantable
    # `pick` does not wait, so it is told what the loads under way are expected to leave.
    return min(books.free, books.grantable + books.surplus)


def _is_rehearsal(state: State, request: Request) -> bool:
    return request.dry_run or state.settings.eviction.dry_run


def _candidates(state: State, demand: Demand, ledgers: Collection[Ledger], *, patiently: bool) -> list[ModelRecord]:
    """A launch waits only for work whose end vrammon can bring about or see coming. Idle models come first."""

    def is_worth_waiting_for(model: ModelRecord) -> bool:
        return model.eviction is not None or (patiently and (model.traits.gated or model.attempt is not None))

    models = victims.candidates(state, demand, ledgers, is_worth_waiting_for)
    return sorted(models, key=lambda model: victims.why_it_stays(state, demand, model) is not None)


def _offers(
    state: State, demand: Demand, request: Request, ledgers: Ledgers, *, patiently: bool = False
) -> dict[str, Offer]:
    offers = {}
    for name, books in ledgers.items():
        evictable = books.returning + books.freed_by(_candidates(state, demand, [books], patiently=patiently))
        unsized = reservations.unsized(state, books.gpu)
        offers[name] = Offer(books.gpu.measure, _available(request, books), evictable, unsized)
    return offers


def _choose(state: State, demand: Demand, request: Request, ledgers: Ledgers) -> tuple[Device, ...] | None:
    """Returns the devices for the launch, and prefers those on which no running work has to be waited for."""
    if demand.devices and not request.everything:
        request = request.on(demand.devices)
    users = partial(reservations.users, state)
    devices = placement.choose(request, _offers(state, demand, request, ledgers), users)
    if devices or _is_rehearsal(state, request):
        return devices
    return placement.choose(request, _offers(state, demand, request, ledgers, patiently=True), users)


def _for_everything(state: State, demand: Demand, request: Request, ledgers: Ledgers) -> Request:
    """Turns `--need all` into a request for all that can be had on the GPU that has the most."""
    offers = _offers(state, demand, request, ledgers, patiently=not _is_rehearsal(state, request))
    devices = [device for device in demand.devices or request.devices if device.gpu in offers]
    if not devices:
        return request

    def reachable(device: Device) -> int:
        offer = offers[device.gpu]
        return max(0, min(offer.available + offer.evictable, placement.runtime_total(offer.gpu, device)))

    best = max(devices, key=lambda device: (not offers[device.gpu].gpu.card.unified, reachable(device)))
    need = reachable(best)
    if request.launch and ledgers[best.gpu].launches:
        need = max(need, SIGNIFICANT_BYTES)  # It must not start on the crumbs of a GPU that another command has.
    return structs.replace(request, devices=(best,), need=need)


def _victims_for(
    state: State, demand: Demand, request: Request, needs: Mapping[str, int], ledgers: Ledgers
) -> list[ModelRecord]:
    own = [ledgers[gpu] for gpu in needs]

    def fits(models: Collection[ModelRecord], *, with_floor: bool) -> bool:
        for books in own:
            wanted = needs[books.gpu.id] + (books.floor if with_floor else 0)
            if books.grantable + books.returning + books.freed_by(models) < wanted:
                return False
        return True

    idle = _candidates(state, demand, own, patiently=False)
    every = _candidates(state, demand, own, patiently=not _is_rehearsal(state, request))
    if request.everything:
        return every
    # The floor of host RAM is kept if idle models can provide it, but it refuses no launch.
    chosen = victims.choose(idle, partial(fits, with_floor=True))
    if chosen is None:
        chosen = victims.choose(every, partial(fits, with_floor=False))
    return chosen or []


def _make_room(
    state: State, demand: Demand, request: Request, chosen: Sequence[ModelRecord], ledgers: Sequence[Ledger]
) -> Plan | None:
    """Returns the next step towards the room, or None once a `--dry-run` has said what it would evict."""
    gpus = [books.gpu for books in ledgers]
    if any(gpu.awaits_release for gpu in gpus):
        return Wait()
    if not chosen:
        return _wait_for_return(state, ledgers)
    if list(demand.outcomes.values()).count("no_effect") >= FRUITLESS_LIMIT and not request.everything:
        return Answer(refusal=("Stopped: two evictions freed nothing.",))
    wanted = "the whole GPU" if request.everything else size_text(request.need)
    demand.reason = f"{wanted if request.everything else f'room for {wanted}'} was asked for"
    demand.because = f"{request.who} asked for {wanted}"
    if _is_rehearsal(state, request):
        return _rehearse(state, demand, request, plans.evict_next(state, chosen, gpus))
    wait = plans.take_turns(state, demand, chosen, partial(_why_not_due, state))
    return wait or _quietly(plans.evict_next(state, chosen, gpus))


def _why_not_due(state: State, model: ModelRecord) -> str | None:
    """A launch waives `min_idle`, but a model that is at work has its turn."""
    if queue.is_idle_for(state, model, 0.0) or queue.has_had_turn(state, model) or model.copy.hangs:
        return None
    return plans.wait_for_work(model).reason


def _quietly(step: Evict | Wait) -> Evict | Wait:
    """The command has already printed that it is unloading a model, so a prompt unload needs no second line."""
    return Wait() if isinstance(step, Wait) and not step.is_for_others else step


def _wait_for_return(state: State, ledgers: Sequence[Ledger]) -> Evict | Wait:
    for books in ledgers:
        if leaving := plans.on_their_way(state, books.gpu, patiently=True):
            return _quietly(plans.wait_for_unload(leaving[0]))
    if loading := next(iter(state.loading.values()), None):
        return plans.wait_for_work(loading)
    return Wait("Waiting for an earlier request for room", is_for_others=True)


def _rehearse(state: State, demand: Demand, request: Request, step: Evict | Wait) -> Plan | None:
    if isinstance(step, Wait) or not plans.is_cleared(state, demand, [victim.model for victim in step.victims]):
        return step
    for model, gpu in step.victims:
        state.do(Progress(demand.ticket, f"Would unload {receipts.described(model, gpu)}"))
        if not request.dry_run:
            receipts.rehearse(state, model, gpu, demand)
    return None if request.dry_run else Answer(refusal=(DRY_RUN,))


def _why_not_yet(state: State, demand: Demand, request: Request, needs: Mapping[str, int]) -> Wait | None:
    """The room is there, but the launch waits for its receipts and for a fresh picture."""
    if state.now >= demand.deadline or not request.wants_room:
        return None
    for gpu in state.gpus_named(needs):
        if any(model.key in demand.outcomes for model in plans.on_their_way(state, gpu)):
            return Wait()
    return None if demand.observation.is_fresh else plans.observe(state, demand)


def _without_room(state: State, demand: Demand, request: Request, ledgers: Ledgers, waiting: Queue) -> Plan:
    may_evict = request.evict and not _is_rehearsal(state, request)
    if may_evict and any(books.gpu.awaits_release for books in ledgers.values()):
        return Wait()
    if demand.devices:
        demand.devices = ()  # The devices that it began to clear have been filled, so it chooses again.
        return Wait()
    gpus = state.gpus_named(dict.fromkeys(device.gpu for device in request.devices))
    large_enough = {gpu.id for gpu in gpus if request.need <= (gpu.measure.pool or request.need)}
    if request.wait_s and sum(device.gpu in large_enough for device in request.devices) >= request.count:
        ahead = _ahead_of(request, ledgers, waiting)
        waiting.launches.append((request.who, large_enough))
        demand.bytes = dict.fromkeys(sorted(large_enough), request.need or None)
        cause = refusals.what_it_waits_for(state, request, gpus)
        if ahead and placement.choose(request, _offers(state, demand, request, ledgers)):
            cause = f"behind {ahead[0][0]}"
        return Wait(f"Number {len(ahead) + 1} in the queue, {cause}", is_for_others=True)
    if request.evict and any(map(waiting.is_claimed, ledgers.keys() & large_enough)):
        return Wait("Waiting for an earlier request for room", is_for_others=True)
    if not demand.observation.is_fresh:
        return plans.observe(state, demand)
    return Answer(refusal=refusal(state, demand, request, waiting))


def _reserve(state: State, demand: Demand, request: Request, devices: tuple[Device, ...]) -> str | None:
    if not request.launch:
        if request.evict and request.wants_room:
            state.room_made_at = state.now
        return None
    needs = placement.needs_by_gpu(devices, request.need)
    unowned = {}
    for gpu in state.gpus_named(needs):
        ledger.prepare_grant(state, gpu)
        unowned[gpu.id] = reservations.unclaimed(state, gpu, ledger.unowned_bytes(state, gpu))
    draft = Reservation(
        id="",
        who=request.who,
        since=state.now,
        bytes=needs,
        commands=(demand.caller,) if demand.caller else (),
        devices=devices,
        hold=request.hold,
        starting_engine=request.engine == "vllm",
    )
    return reservations.add(state, draft, unowned)


def _grants(request: Request, devices: tuple[Device, ...], ledgers: Ledgers) -> tuple[Grant, ...]:
    grants = []
    for device in devices:
        books = ledgers[device.gpu]
        available = placement.device_available(Offer(books.gpu.measure, _available(request, books)), device)
        total = placement.runtime_total(books.gpu.measure, device)
        grants.append(Grant(device=device, available=available, total=total))
    return tuple(grants)
