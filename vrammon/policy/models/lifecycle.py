"""A model's life: loading, resident, leaving, and then gone or stopped. Every transition is in this file.

- It is *loading* from when a gate forwards to it or its server shows that, and *resident* once it is listed as loaded.
  The end of a load gives its GPUs a new baseline.
- It is *leaving* from the request to unload it. That ends only on evidence: it has gone, it has come back, its server
  refused, or it has stayed for ten minutes. Each of those writes the one receipt.
- It is *gone* once it is not listed, or *stopped* if vrammon must bring it back. A gone model's record lasts for ten
  minutes, so that a return within them is known as one.
- A server that does not answer still holds its models, until their memory is seen to come back.
"""

from msgspec import structs

from vrammon.policy.actions import Unload
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, for_return_of
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import receipts, reservations
from vrammon.policy.state.ownership import held_bytes
from vrammon.policy.state.records import NEVER, Demand, Eviction, ModelRecord, Reason, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import PressureDemand, UnloadDemand
from vrammon.values.models import Listed, Listing
from vrammon.values.saved import Stopped
from vrammon.values.text import GIB, span_text

RETURN_WINDOW_S = LONGEST_STAY_S = 600.0
MOST_RETURNS = 16
MOST_GONE = 50  # records for each server; every step looks through them
BACK_AFTER_S = 1.0  # a model that has answered or ended a job is given this long to go after all
NEVER_LEFT_S = 90.0  # one that is still listed and idle this long after its unload needs no restore
FIRST_ROUND_S = 4.0  # models found at the start are equally idle, whichever server answers first
ORDER_STEP_S = 1e-6  # uses seen in one listing keep their order
PLACING_S = 30.0  # how long after a load a scan may still find it on another GPU
LONGEST_FILL_S = 300.0
FIRST_RETRY_S, LAST_RETRY_S = 30.0, 1800.0
CONTEXT_BYTES = GIB  # a process that has freed its models keeps up to this much


def see_listing(state: State, server: ServerRecord, listing: Listing, asked_at: float) -> None:
    is_first, present = server.listing is None, [each for each in listing.models if _holds_memory(state, server, each)]
    server.listing, server.previous_answer_at, server.answered_at = listing, server.answered_at, asked_at
    newest_first = sorted({listed.activity for listed in present if listed.activity is not None}, reverse=True)
    lag = {activity: place * ORDER_STEP_S for place, activity in enumerate(newest_first)}
    seen_at = state.started_at if is_first and state.now - state.started_at < FIRST_ROUND_S else state.now
    before = {key: model.listed for key, model in server.models.items() if model.listed}
    for listed in present:
        _see(state, state.record_for(server, listed.name), listed, seen_at - lag.get(listed.activity or 0, 0), is_first)
    for key in server.models.keys() - {server.traits.key(listed.name) for listed in present}:
        _miss(state, server.models[key])
    server.measures = {gpu.id: gpu.measure for gpu in state.gpus.values()}
    after = {key: model.listed for key, model in server.models.items() if model.listed}
    if after.keys() != before.keys():
        arrived = sorted(listed.name for key, listed in after.items() if key not in before)
        left = sorted(listed.name for key, listed in before.items() if key not in after)
        state.log("info", "models changed", server=server.traits.name, loaded=arrived, gone=left)
    if after != before or not server.up:
        server.up = True
        rejoin(state)


def rejoin(state: State) -> None:
    """A load is noted on each GPU that its model may be on, as that becomes known."""
    state.join()
    for model in state.models():
        if model.listed and model.server.up and state.now - model.loaded_at < PLACING_S:
            for gpu in _possible_gpus(state, model):
                if gpu.id not in model.baselines_taken:
                    gpu.baselines.load_finished(state.now, model.evicted_under.get(gpu.id))
                    gpu.forget_growth()
                    model.baselines_taken.add(gpu.id)
            if model.place.on_cpu:  # it counts whenever the limit turns to host, which is no new load
                model.baselines_taken.update(state.gpus)


def expect_load(state: State, model: ModelRecord) -> None:
    if model.phase != "resident":
        model.phase, model.loading_since = "loading", state.now


def resume_stopped(state: State, model: ModelRecord, stopped: Stopped) -> None:
    model.stopped, model.evicted_at = stopped, state.now
    model.phase = model.phase if model.listed else "stopped"


def end_load(state: State, model: ModelRecord) -> None:
    reservations.release_load(state, model)
    if model.phase == "loading" and not model.listed:
        model.phase = "stopped" if model.stopped else "gone"


def evict(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> None:
    model.eviction = receipts.open_eviction(state, model, gpu, demand)
    model.phase, model.evicted_at, state.leaving[model.key] = "leaving", state.now, model
    baselines = ((name, state.gpus[name].baselines.current) for name in model.eviction.gpus)
    model.evicted_under = {name: for_return_of(model.mark, baseline) for name, baseline in baselines if baseline}
    if model.traits.needs_restore:
        model.stopped = _to_restore(state, model, gpu, demand)
    reservations.release_load(state, model)
    state.do(Unload(model.key, model.name))


def unload_answered(state: State, model: ModelRecord, error: str | None, *, timed_out: bool) -> None:
    if eviction := model.eviction:
        eviction.answered_at, eviction.due_from = state.now, eviction.began_at if timed_out else state.now
        if error and not timed_out and eviction.delisted_at is None:
            _stay(state, model, eviction, error)


def pass_time(state: State) -> None:
    settle_s = state.settings.eviction.settle_s
    for model in list(state.leaving.values()):
        eviction = model.eviction
        if eviction is None or eviction.answered_at is None or eviction.due_from is None:
            continue
        if eviction.delisted_at is not None:
            if (
                receipts.is_complete(state, eviction)
                or state.now >= max(eviction.answered_at, eviction.delisted_at) + settle_s
            ):
                _leave(state, model, eviction)
        elif state.now >= eviction.began_at + LONGEST_STAY_S:
            _stay(state, model, eviction, f"it was still loaded after {span_text(LONGEST_STAY_S)}")
        elif not eviction.overdue and state.now >= eviction.due_from + settle_s:
            eviction.overdue = True
            if not model.is_busy:
                receipts.count(state, eviction, fruitful=False)


def forget_the_gone(state: State) -> None:
    for server in list(state.servers.values()):
        gpus = {gpu for model in server.models.values() if model.listed for gpu in model.place.gpus} & state.gpus.keys()
        if server.up is False and any(state.gpus[gpu].baselines.risen_at > server.answered_at for gpu in gpus):
            for model in server.models.values():
                _miss(state, model)
        gone = [model for model in server.models.values() if model.phase == "gone" and not model.requests]
        for newer, model in enumerate(sorted(gone, key=_last_heard_of, reverse=True)):
            if newer >= MOST_GONE or state.now - _last_heard_of(model) > RETURN_WINDOW_S:
                del server.models[model.key]


def _last_heard_of(model: ModelRecord) -> float:
    return max(model.evicted_at, model.request_ended_at)


def abandon(state: State, model: ModelRecord, why: str) -> None:
    """Nobody will be looking any more."""
    if (eviction := model.eviction) and eviction.delisted_at is not None and eviction.answered_at is not None:
        _leave(state, model, eviction)
    elif eviction:
        _stay(state, model, eviction, why)
    reservations.release_load(state, model)


def _see(state: State, model: ModelRecord, listed: Listed, seen_at: float, is_first: bool) -> None:
    if eviction := model.eviction:
        if not _has_come_back(state, model, eviction, listed):
            model.listed = listed
            return
        _leave(state, model, eviction, came_back=True)
    before, listed = model.listed, _loading_until_filled(state, model, listed, is_first)
    has_failed = model.server.listing is not None and listed.name in model.server.listing.failed
    has_loaded = listed.loads > before.loads if before else listed.loads > 0 or not (listed.busy or has_failed)
    if before is None or listed.aliases != before.aliases or listed.name != before.name:
        model.name, model.rule = listed.name, state.rule_for((listed.name, *listed.aliases))
    if before is None:
        model.last_used, model.use_seen = seen_at, not is_first
        if listed.last_used is not None and not model.reservation:
            model.last_used, model.use_seen = min(listed.last_used, state.now), True
        if not model.reservation:
            model.options, model.variant = None, listed.variant
    elif listed.activity != before.activity or has_loaded:
        # A gate has seen the very moment.
        seen_by_gate = model.request_ended_at >= model.server.previous_answer_at and not has_loaded
        model.last_used, model.use_seen = model.last_used if seen_by_gate else seen_at, True
    if listed.busy or listed.loading:
        model.last_used, model.use_seen = state.now, True
    elif listed.last_used is not None:
        model.last_used = max(model.last_used, min(listed.last_used, state.now))
    is_back, never_left = (
        before is None and not is_first,
        state.now - model.evicted_at > NEVER_LEFT_S and not listed.busy,
    )
    if is_back or never_left:
        model.stopped, model.restore_tries, model.restore_error, model.restore_not_before = None, 0, None, NEVER
    if not listed.loading and (before is None or before.loading):
        model.turn_from = state.now
    model.listed, model.phase = listed, "loading" if listed.loading else "resident"
    model.loading_since = (model.loading_since or state.now) if listed.loading else None
    if has_loaded and not listed.loading:
        _finish_load(state, model)


def _finish_load(state: State, model: ModelRecord) -> None:
    is_return = model.evicted_at > model.loaded_at and state.now - model.evicted_at <= RETURN_WINDOW_S
    if is_return or model.turn_from == state.now:
        model.returns = min(model.returns + 1, MOST_RETURNS) if is_return else 0
    model.evicted_under = model.evicted_under if is_return else {}
    model.loaded_at, model.baselines_taken, model.least_others = state.now, set(), {}
    model.spilled = model.fits_since = model.failed_with = None
    model.server.runners.clear()
    model.server.failed_loads.pop(model.name, None)


def _miss(state: State, model: ModelRecord) -> None:
    if model.listed and model.server.up and not model.eviction:
        for name in model.place.gpus.keys() & model.server.measures.keys() & state.gpus.keys():
            size = state.gpus[name].held.get(model.mark, SIGNIFICANT_BYTES)
            state.gpus[name].expect_release(size, model.server.measures[name], state.now)
    model.listed, model.spilled = None, False
    if model.eviction:
        model.eviction.delisted_at = model.eviction.delisted_at or state.now
    elif model.reservation:
        model.phase, model.loading_since = "loading", model.loading_since or state.now
    else:
        model.phase, model.loading_since = "stopped" if model.stopped else "gone", None


def _has_come_back(state: State, model: ModelRecord, eviction: Eviction, listed: Listed) -> bool:
    """It may have gone and been loaded again between two lists, or a request may have called its unload off."""
    if listed.busy:
        eviction.busy_at = state.now
    if eviction.delisted_at is not None:
        return True
    if (
        eviction.answered_at is None
        or model.server.answered_at < max(eviction.answered_at, eviction.busy_at) + BACK_AFTER_S
    ):
        return False
    was = eviction.before
    is_new = (listed.activity, listed.port, listed.pid) != (was.activity, was.port, was.pid) or listed.loads > was.loads
    return is_new or listed.loading or bool(eviction.account and eviction.account.was_let_go)


def _leave(state: State, model: ModelRecord, eviction: Eviction, *, came_back: bool = False) -> None:
    receipt = receipts.close_eviction(state, model, eviction, came_back=came_back)
    model.eviction, model.failures, model.left_alone = None, 0, None
    state.leaving.pop(model.key)
    if came_back and eviction.delisted_at is None and receipt.outcome != "freed":  # so there was no load
        model.phase, model.stopped, model.returns = "resident", None, min(model.returns + 1, MOST_RETURNS)
        model.last_used = model.loaded_at = state.now
        model.baselines_taken.update(state.gpus)
        return
    model.phase, model.listed = "stopped" if model.stopped else "gone", None
    if model.stopped and receipt.gpu and receipt.freed_bytes:
        model.stopped = structs.replace(model.stopped, bytes=model.stopped.bytes | {receipt.gpu: receipt.freed_bytes})
    if model.stopped and receipt.outcome == "no_effect" and receipt.freed_bytes is not None and not came_back:
        model.obstacle = eviction.before.if_nothing_is_freed
        if model.obstacle:
            state.log("warning", "it freed nothing, and is woken again", server=model.traits.name, cause=model.obstacle)


def _stay(state: State, model: ModelRecord, eviction: Eviction, problem: str) -> None:
    receipts.close_eviction(state, model, eviction, problem=problem)
    state.leaving.pop(model.key)
    retry_s = min(FIRST_RETRY_S * 2 ** min(model.failures, 8), LAST_RETRY_S)
    model.left_alone, model.failures = (state.now + retry_s, Reason("its last unload failed")), model.failures + 1
    model.eviction, model.evicted_under, model.loaded_at = None, {}, max(model.loaded_at, model.evicted_at)
    model.baselines_taken.update(state.gpus)
    model.phase = "resident" if model.listed else "stopped" if model.stopped else "gone"


def _to_restore(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> Stopped:
    sizes = {name: size or 0 for name, size in model.place.gpus.items() if name in state.gpus}
    sizes |= {gpu.id: model.place.bytes_on(gpu.id) or 0} if gpu else {}
    spare = {}
    for each in (state.gpus[name] for name in sizes):
        gave_way = (
            max(0, each.baselines.taken(each.measure)) if isinstance(demand.kind, PressureDemand) and each is gpu else 0
        )
        wander = min(gave_way // 2, SIGNIFICANT_BYTES) if gave_way else SIGNIFICANT_BYTES  # a desktop's
        spare[each.id] = (each.measure.available or 0) + gave_way - wander
    on_request = model.traits.gated and isinstance(demand.kind, UnloadDemand)
    return Stopped(model.traits.name, model.name, sizes, model.traits.address, spare, on_request)


def _holds_memory(state: State, server: ServerRecord, listed: Listed) -> bool:
    if not listed.doubtful:
        return True
    processes = state.ownership.served.get(server.traits.address, [])
    sizes = [held_bytes(each, state.cards[gpu]) or 0 for each in processes for gpu in each.held if gpu in state.cards]
    return sum(sizes) >= CONTEXT_BYTES if sizes else listed.loads > 0


def _loading_until_filled(state: State, model: ModelRecord, listed: Listed, is_first: bool) -> Listed:
    """A `command` server's test may be true before it has taken any memory."""
    if not model.traits.lists_early or is_first or (model.listed and not model.listed.loading):
        return listed
    its_gpus = (gpu for gpu in state.gpus.values() if gpu.id in (model.traits.gpus or state.gpus))
    is_overdue = state.now - (model.loading_since or state.now) >= LONGEST_FILL_S
    has_filled = is_overdue or any(gpu.has_filled for gpu in its_gpus)
    return listed if has_filled else structs.replace(listed, loading=True, loads=0)


def _possible_gpus(state: State, model: ModelRecord) -> list[GpuTracker]:
    """A model whose GPU is still open may be on any."""
    if model.place.on_cpu:
        return [gpu for gpu in state.gpus.values() if gpu.measure.limit == "host"]
    is_open = not model.place.gpus and model.listed and model.listed.device == "gpu"
    return [state.gpus[name] for name in (state.gpus if is_open else model.place.gpus) if name in state.gpus]
