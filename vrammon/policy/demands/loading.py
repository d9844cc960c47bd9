"""Makes room for the model that a request at a gate would load."""

from collections.abc import Sequence

from vrammon.policy.demands import plans, running, swapping, waits
from vrammon.policy.demands.plans import Evict, Plan, Victim
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.models import holdings, receipts, sizes
from vrammon.policy.room import fitting, ledger, queue, victims
from vrammon.policy.room.fitting import Fit
from vrammon.policy.room.ledger import Ledger
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.loads import Promise
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.launches import Answer
from vrammon.values.models import Load
from vrammon.values.text import size_text

UNREADABLE_S = 5.0  # A GPU that has just become unreadable is waited for this long, since one reading may fail.


def plan(state: State, demand: Demand, model: ModelRecord, load: Load, waiting: Queue) -> Plan:
    """Chooses the models that must give way to the load, and returns the next step towards its room."""
    if model.attempt and not model.traits.queues_jobs:
        return Wait(f"Waiting for {model.name} to load with other options", is_for_others=True)
    fit = assess(state, demand, model, load, waiting)
    if fit is None:
        if _has_just_become_unreadable(state, model, load) and not _is_passive(state, model):
            return Wait("Waiting for the GPU's memory to be readable again")
        return _admit_without_room(state, demand, model, load)
    _describe(demand, fit)
    swap = swapping.expect(state, demand, fit)
    in_order = _candidates(state, demand, fit, swap.outgoing)
    # The most room that can be made. If even that seems too little, a load that is not proved too large is tried.
    most = sum(fit.room([*swap.outgoing, *in_order], later=True).values())
    fit.need = sizes.after_failures(state, model, load, fit.need, most)

    chosen = _choose(fit, swap.outgoing, in_order)
    is_enough = chosen is not None
    if chosen is None:
        if not _is_passive(state, model) and (wait := waits.why_more_may_come(state, demand, fit, waiting)):
            return wait
        is_enough = fit.need.least <= most
        chosen = in_order if _deserves_everything(state, fit, most) else []
    if model.server.takes_no_gpu and chosen:
        chosen = []
        is_enough = False
    if not is_enough and must_have_room(model):
        return Wait(f"Waiting for room, which is held by {waits.users_of(state, fit)}", is_for_others=True)
    if swapping.is_left_to_server(state, fit, [*swap.outgoing, *chosen], waiting):
        swap = swapping.Swap([*swap.outgoing, *chosen], [], is_unattended=True)
    else:
        swap = swap._replace(evicted=[*swap.evicted, *chosen])
    if _is_passive(state, model):
        return _rehearse(state, demand, fit, swap.evicted)
    return _make_room(state, demand, fit, swap, waiting, is_enough=is_enough)


def plan_reload(state: State, demand: Demand, model: ModelRecord, waiting: Queue) -> Evict | None:
    """Unloads an idle model that is partly on the CPU, if its request could now load it with more room."""
    load = model.copy.load
    short_room = model.copy.short_room
    settings = state.settings.eviction
    if load is None or short_room is None or not settings.heal_spills or settings.dry_run or state.is_paused:
        return None
    fit = assess(state, demand, model, load, waiting)
    if fit is None or demand.retry or victims.why_it_stays(state, demand, model):
        return None
    idle = [other for other in _candidates(state, demand, fit, ()) if _is_ready(state, demand, other)]
    has_more_room = sum(fit.room(idle, later=False).values()) >= short_room + SIGNIFICANT_BYTES // 2
    if not has_more_room or (fit.need.bytes is not None and not fit.fits_now(idle)):
        return None
    demand.reason = "it seemed to be partly on the CPU, and is loaded again with more room"
    demand.because = demand.reason
    return Evict([Victim(model, plans.main_gpu(model, [each.gpu for each in fit.ledgers]))])


def assess(state: State, demand: Demand, model: ModelRecord, load: Load, waiting: Queue) -> Fit | None:
    """Returns the load with the ledgers of its GPUs, or None if those GPUs or their memory are not known."""
    need = sizes.need_of(state, model, load)
    gpus = fitting.gpus_for(state, model, load, need)
    if not gpus or any(gpu.free is None for gpu in gpus):
        return None
    if any(gpu.measure.card.sharing == "exclusive" for gpu in gpus):
        need = need._replace(bytes=None)
    ledgers = [waiting.ledger(gpu) for gpu in gpus]
    for each in ledgers:
        _borrow(state, demand, each)
    return Fit(model, load, need, ledgers)


def is_overdrawn(state: State, model: ModelRecord) -> bool:
    """Whether the model is in memory that it borrowed from a job, and that the job still needs."""
    if not model.copy.is_borrowed:
        return False
    gpus = (gpu for gpu in state.gpus.values() if gpu.free is not None and model in holdings.models_on(state, gpu))
    return any(ledger.ledger_of(state, gpu).grantable < -STEP_BYTES for gpu in gpus)


def is_past_own_limit(state: State, demand: Demand) -> bool:
    limit_s = queue.rule_of(state, demand).max_wait_s
    return limit_s is not None and state.now >= demand.made_at + limit_s


def _has_just_become_unreadable(state: State, model: ModelRecord, load: Load) -> bool:
    gpus = fitting.gpus_for(state, model, load, sizes.need_of(state, model, load))
    return any(gpu.free is None and state.now - gpu.known_at < UNREADABLE_S for gpu in gpus)


def _borrow(state: State, demand: Demand, books: Ledger) -> None:
    """Lets a job's own call use what was promised to the job and is not yet taken, since the job waits for it."""
    if job := queue.lending_job(state, demand):
        commitment = books.commitments.pop(job, 0)
        books.grantable += max(0, commitment - holdings.held_by(job, books.gpu))
    if reservation := queue.lending_launch(state, demand):
        books.grantable += books.launches.pop(reservation, 0)


def _describe(demand: Demand, fit: Fit) -> None:
    size = fit.need.bytes
    share = None if size is None else size // len(fit.ledgers)
    demand.bytes = {each.gpu.id: share for each in fit.ledgers}
    sized = f" ({size_text(size)})" if size else ""
    demand.reason = f"room for {demand.who}{sized} was asked for"
    server = fit.model.traits.name
    gate = "its gate" if demand.who == server else f"the gate of {server}"
    demand.because = f"{demand.who} was asked for at {gate}"


def _candidates(state: State, demand: Demand, fit: Fit, outgoing: Sequence[ModelRecord]) -> list[ModelRecord]:
    """Returns the models that may give way. Those that can do so at once come first."""
    spared = {*outgoing, *map(fit.model.server.find, fit.load.companions)}
    models = victims.candidates(state, demand, fit.ledgers, is_worth_waiting_for=lambda _: True)

    def rank(model: ModelRecord) -> tuple[bool, bool, bool]:
        # A server that swaps by groups may drop its own models anyway, so they are the cheapest victims.
        may_go_anyway = model.server is fit.model.server and model.traits.drops == "groups"
        return model.eviction is not None, not _is_ready(state, demand, model), not may_go_anyway

    return sorted((model for model in models if model not in spared), key=rank)


def _choose(fit: Fit, outgoing: Sequence[ModelRecord], in_order: Sequence[ModelRecord]) -> list[ModelRecord] | None:
    if fit.fits_now(outgoing):
        return []
    return victims.choose(in_order, lambda chosen: fit.fits_later([*outgoing, *chosen]))


def _is_ready(state: State, demand: Demand, model: ModelRecord) -> bool:
    return not victims.why_it_stays(state, demand, model) and not _why_not_due(state, demand, model)


def _why_not_due(state: State, demand: Demand, model: ModelRecord) -> str | None:
    # A server that swaps its own models does so as soon as they are idle, and its gate must not be slower.
    is_swap = swapping.is_own(demand, model)
    lingers = not is_swap and not is_past_own_limit(state, demand)
    return queue.why_not_due(state, demand, model, lingers=lingers)


def _is_passive(state: State, model: ModelRecord) -> bool:
    """Whether the gate only watches, as during a pause or a dry run."""
    return _may_not_evict(state) and not must_have_room(model)


def _may_not_evict(state: State) -> bool:
    return state.is_paused or state.settings.eviction.dry_run


def must_have_room(model: ModelRecord) -> bool:
    """A sleeping server may crash if it is woken without room, and would hang a request if it were left asleep."""
    return model.traits.needs_restore and not model.traits.is_service and not model.listed


def _deserves_everything(state: State, fit: Fit, most: int) -> bool:
    """Whether a load that is not known to fit should get all the room that can be made."""
    # A service has a pause after each failed start instead, and its fault may have been mended since.
    if sizes.has_failed_with(state, fit.model, fit.load, most) and not fit.model.traits.is_service:
        return False
    return fit.need.least <= most or sizes.spills(fit.model, fit.load)


def _make_room(state: State, demand: Demand, fit: Fit, swap: swapping.Swap, waiting: Queue, *, is_enough: bool) -> Plan:
    """Waits for the models in the way, evicts those that their server will not drop, and then lets the load begin."""
    model = fit.model
    gpus = [books.gpu for books in fit.ledgers]
    is_short = bool(swap.evicted) or not fit.fits_now(swap.dropped)
    if swap.is_unattended:
        is_short = not fit.fits_later(swap.dropped)
    if is_short and _may_not_evict(state) and swap.evicted:
        mode = "pause" if state.is_paused else "dry run"
        return Wait(f"Waiting for room, which is not made during a {mode}", is_for_others=True)
    result = _wait_or_evict(state, demand, fit, swap, is_short=is_short)
    # A listed model that has gone since would be counted twice: as free memory, and as memory that the load takes over.
    may_have_gone = any(holdings.has_fallen_since_list(own, gpus) for own in (model, *swap.dropped) if own.listed)
    if result is None and (may_have_gone or not demand.observation.is_fresh):
        result = plans.observe(state, demand)
    if result is not None:
        if not swap.is_unattended:  # Its server keeps its own queue.
            waiting.claim(fit.wanted(swap.outgoing, later=True), [*swap.outgoing, model])
        return result

    promise = fit.promise(swap.dropped, is_enough=is_enough, later=swap.is_unattended)
    promise.is_borrowed = bool(queue.lending_job(state, demand) or queue.lending_launch(state, demand))
    if not _is_worth_sending(demand, promise):
        return Answer()
    if is_short and fit.need.bytes is not None:
        room = size_text(sum(promise.bytes.values()))
        cause = f"it seems to need {size_text(fit.need.bytes)} and its server's reserve, and {room} can be granted"
        running.tell_of_no_room(state, demand, model.server, f"{cause}; set models[].needs if that size is wrong")
    for gpu in gpus:
        ledger.prepare_grant(state, gpu)
    return running.admit(state, demand, model, fit.need, promise)


def _wait_or_evict(
    state: State, demand: Demand, fit: Fit, swap: swapping.Swap, *, is_short: bool
) -> Wait | Evict | None:
    """Returns the next step towards the room, or None if no more room is to come."""
    model = fit.model
    gpus = [books.gpu for books in fit.ledgers]
    if swap.is_unattended:
        if rival := swapping.rival_load(fit, swap.dropped):
            return plans.wait_for_work(rival)._replace(is_for_own_server=True)
        return _wait_for_own_answers(demand, model)
    if is_short and any(gpu.awaits_release for gpu in gpus):
        return waits.for_release()
    if wait := plans.take_turns(state, demand, swap.outgoing, lambda other: _why_not_due(state, demand, other)):
        is_for_own_server = all(swapping.is_own(demand, other) for other in swap.outgoing)
        return wait._replace(is_for_own_server=is_for_own_server)
    if wait := _wait_for_own_answers(demand, model):
        return wait
    if swap.evicted:
        return plans.evict_next(state, swap.evicted, gpus)
    if is_short and any(books.returning for books in fit.ledgers):
        return waits.for_return(state, fit)
    return None


def _wait_for_own_answers(demand: Demand, model: ModelRecord) -> Wait | None:
    """A reload begins when the old copy is idle, so that the grant covers that load and no other."""
    if not model.listed or not model.usage.requests or model.traits.queues_jobs:
        return None
    demand.closes |= {model.key}
    reason = f"Waiting for {model.name} to finish its answer, so that it can load with other options"
    return Wait(reason, is_for_others=True, is_for_own_server=True)


def _is_worth_sending(demand: Demand, promise: Promise) -> bool:
    """After a failed load, the request is sent again only if more room has been made, or has come."""
    if demand.retry is None or demand.retry.failed_room is None or demand.outcomes:
        return True
    return promise.room is not None and promise.room >= demand.retry.failed_room + SIGNIFICANT_BYTES


def _rehearse(state: State, demand: Demand, fit: Fit, evicted: Sequence[ModelRecord]) -> Plan:
    """Forwards the request as it is. A dry run first records which models it would have evicted."""
    if state.settings.eviction.dry_run and not state.is_paused:
        gpus = [books.gpu for books in fit.ledgers]
        for model in evicted:
            receipts.rehearse(state, model, plans.main_gpu(model, gpus), demand)
    return _admit_without_room(state, demand, fit.model, fit.load)


def _admit_without_room(state: State, demand: Demand, model: ModelRecord, load: Load) -> Plan:
    if demand.retry:
        return Answer()
    return running.admit(state, demand, model, sizes.need_of(state, model, load), Promise())
