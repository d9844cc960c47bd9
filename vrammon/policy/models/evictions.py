"""Follows a model from the request to unload it until its one receipt.

An eviction ends only on evidence: the model has gone, it has come back, its server has refused, or it has stayed for
ten minutes.
"""

from msgspec import structs

from vrammon.policy.actions import Unload
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, for_return_of
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import attempts, receipts
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import Eviction, ModelRecord, Pause
from vrammon.policy.state.reasons import Reason
from vrammon.policy.state.store import State
from vrammon.values.demands import PressureDemand, UnloadDemand
from vrammon.values.launches import Request
from vrammon.values.models import Listed
from vrammon.values.reports import Event
from vrammon.values.saved import Stopped
from vrammon.values.text import span_text

LONGEST_STAY_S = 600.0
MOST_RETURNS = 16  # Each return doubles the model's `min_idle`.
BACK_AFTER_S = 1.0  # A model that has just ended an answer or a job is given this long to go after all.
FIRST_RETRY_S = 30.0  # A model whose unload was refused is left alone for this long, and twice as long each time.
LAST_RETRY_S = 1800.0
UNLOAD_FAILED = Reason("its last unload failed")


def begin(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> None:
    attempts.end(state, model)
    model.eviction = receipts.open_eviction(state, model, gpu, demand)
    model.advance("unload_asked")
    state.leaving[model.key] = model

    history = model.history
    history.evicted_at = state.now
    # A model that gave up its turn, or that was unloaded on purpose, returns like any other load.
    history.was_displaced = isinstance(demand.kind, PressureDemand) or (
        isinstance(demand.kind, Request) and not model.traits.gated
    )
    history.baselines = {}
    for each in state.gpus_named(model.eviction.gpus):
        if history.was_displaced and each.baselines.current:
            history.baselines[each.id] = for_return_of(model.mark, each.baselines.current)
    sizes = _sizes_on_gpus(state, model, gpu)
    spare = {name: _spare_beside(state.gpus[name], gpu, demand) for name in sizes}
    history.spare = spare if isinstance(demand.kind, PressureDemand) else {}
    if model.traits.needs_restore:
        on_request = model.traits.gated and (model.traits.is_service or isinstance(demand.kind, UnloadDemand))
        model.stopped = Stopped(model.traits.name, model.name, sizes, model.traits.address, spare, on_request)
    state.do(Unload(model.key, model.name))


def see_answer(state: State, model: ModelRecord, error: str | None, *, timed_out: bool) -> None:
    """Takes in the server's answer to the unload. A timeout is no refusal."""
    eviction = model.eviction
    if eviction is None:
        return
    eviction.answered_at = state.now
    eviction.due_from = eviction.began_at if timed_out else state.now
    if error and not timed_out and eviction.delisted_at is None:
        _stay(state, model, eviction, error)


def see_listed(state: State, model: ModelRecord, eviction: Eviction, listed: Listed) -> bool:
    """Takes in a list that has the model. Returns whether the model is still leaving."""
    if _has_come_back(state, model, eviction, listed):
        _leave(state, model, eviction, came_back=listed)
        return False
    model.listed = listed
    return True


def pass_time(state: State) -> None:
    settle_s = state.settings.eviction.settle_s
    for model in list(state.leaving.values()):
        eviction = model.eviction
        if eviction is None or eviction.answered_at is None or eviction.due_from is None:
            continue
        if eviction.delisted_at is not None:
            has_settled = state.now >= max(eviction.answered_at, eviction.delisted_at) + settle_s
            if has_settled or receipts.is_complete(state, eviction):
                _leave(state, model, eviction)
        elif state.now >= eviction.began_at + LONGEST_STAY_S:
            _stay(state, model, eviction, f"it was still loaded after {span_text(LONGEST_STAY_S)}")
        elif not eviction.overdue and state.now >= eviction.due_from + settle_s:
            eviction.overdue = True
            if not model.is_busy:
                receipts.count(state, eviction, fruitful=False)


def abandon(state: State, model: ModelRecord, why: str) -> None:
    """Writes the receipt of an eviction that nobody will be watching any more."""
    eviction = model.eviction
    if eviction is None:
        return
    if eviction.delisted_at is not None and eviction.account and eviction.account.had_effect:
        _leave(state, model, eviction)
        return
    if eviction.overdue and model.listed and not model.is_busy:
        _stay(state, model, eviction, f"it was still loaded after {span_text(state.now - eviction.began_at)}")
        return
    receipts.record_unconfirmed(state, eviction.receipt, why)
    eviction.demand.outcomes[model.key] = "no_effect"
    _close(state, model)
    model.advance("unload_undone" if model.listed else "unload_done")


def count_return(model: ModelRecord) -> None:
    model.history.returns = min(model.history.returns + 1, MOST_RETURNS)


def _has_come_back(state: State, model: ModelRecord, eviction: Eviction, listed: Listed) -> bool:
    """It may have gone and been loaded again between two lists, or a request may have called its unload off."""
    if eviction.delisted_at is not None:
        return True
    listed_at = model.server.answered_at
    if eviction.answered_at is None or listed_at < eviction.answered_at:
        return False
    if _is_another_copy(eviction.before, listed):
        return True
    was_used = listed.activity != eviction.before.activity or listed.loads > eviction.before.loads
    was_freed = eviction.account is not None and eviction.account.was_let_go
    if listed.busy or not (was_used or was_freed):
        eviction.changed_at = None
        return False
    # The end of its last answer looks like a new use, in the moment before the model goes.
    if eviction.changed_at is None:
        eviction.changed_at = state.now
    return listed_at >= eviction.changed_at + BACK_AFTER_S


def _is_another_copy(before: Listed, listed: Listed) -> bool:
    has_begun_loading = listed.loading and not before.loading
    return has_begun_loading or listed.port != before.port or listed.pid != before.pid


def _leave(state: State, model: ModelRecord, eviction: Eviction, *, came_back: Listed | None = None) -> None:
    receipt = receipts.close_eviction(state, model, eviction, came_back=came_back is not None)
    _close(state, model)
    model.history.refusals = 0
    model.history.pause = None
    was_reloaded = came_back is not None and _is_another_copy(eviction.before, came_back)
    if came_back and not was_reloaded and eviction.delisted_at is None and receipt.outcome != "freed":
        _resume_stay(state, model)
        return
    model.listed = None
    model.usage.turn_from = None
    model.copy.counted = {}
    model.advance("unload_done")
    if model.stopped and not came_back:
        _learn_from_stop(state, model, eviction, receipt)


def _resume_stay(state: State, model: ModelRecord) -> None:
    """Takes back a model whose unload a request has called off. There was no load, so no baseline is taken."""
    model.stopped = None
    model.advance("unload_undone")
    count_return(model)
    model.usage.last_used = state.now
    model.last_load.at = state.now
    model.last_load.noted_on.update(state.gpus)


def _learn_from_stop(state: State, model: ModelRecord, eviction: Eviction, receipt: Event) -> None:
    assert model.stopped
    if receipt.gpu and receipt.freed_bytes:
        model.stopped = structs.replace(model.stopped, bytes=model.stopped.bytes | {receipt.gpu: receipt.freed_bytes})
    if receipt.outcome == "no_effect" and receipt.freed_bytes is not None:
        model.history.obstacle = eviction.before.if_nothing_is_freed
        if cause := model.history.obstacle:
            state.log("warning", "it freed nothing, and is woken again", server=model.traits.name, cause=cause)


def _stay(state: State, model: ModelRecord, eviction: Eviction, problem: str) -> None:
    receipts.close_eviction(state, model, eviction, problem=problem)
    _close(state, model)
    history = model.history
    retry_s = min(FIRST_RETRY_S * 2 ** min(history.refusals, 8), LAST_RETRY_S)
    history.pause = Pause(state.now + retry_s, UNLOAD_FAILED)
    history.refusals += 1
    history.baselines = {}
    model.last_load.at = max(model.last_load.at, history.evicted_at)
    model.last_load.noted_on.update(state.gpus)
    model.advance("unload_undone" if model.listed else "unload_done")


def _close(state: State, model: ModelRecord) -> None:
    model.eviction = None
    del state.leaving[model.key]


def _sizes_on_gpus(state: State, model: ModelRecord, gpu: GpuTracker | None) -> dict[str, int]:
    gpus = state.gpus_named(model.place.gpus)
    if gpu:
        gpus.append(gpu)
    return {each.id: model.place.bytes_on(each.id) or 0 for each in gpus}


def _spare_beside(gpu: GpuTracker, short_gpu: GpuTracker | None, demand: Demand) -> int:
    """Returns what was free beside the model before whatever it gives way to, less a desktop's wandering."""
    available = gpu.measure.available or 0
    taken = 0
    if isinstance(demand.kind, PressureDemand) and gpu is short_gpu:
        taken = max(0, gpu.baselines.taken(gpu.measure))
    if not taken:
        return available - SIGNIFICANT_BYTES
    return available + taken - min(taken // 2, SIGNIFICANT_BYTES)
