"""Turns a server's lists into the transitions of its models. `evictions` has those of a model that is leaving."""

from msgspec import structs

from vrammon.policy import notifications
from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import attempts, evictions, holdings, tallies
from vrammon.policy.state.demand import NEVER
from vrammon.policy.state.model import LastLoad, LoadedCopy, ModelRecord, Restoration, ServerRecord
from vrammon.policy.state.ownership import held_bytes
from vrammon.policy.state.store import State
from vrammon.values.models import Listed, Listing
from vrammon.values.text import GIB

RETURN_WINDOW_S = 600.0  # A gone model's record lasts this long, so that a return within it is known as one.
MOST_GONE = 50  # Records of gone models for each server. Every step looks through them.
NEVER_LEFT_S = 90.0  # A model that is still listed and idle this long after its unload needs no restore.
FIRST_ROUND_S = 4.0  # Models that are found at the start are equally idle, whichever server answers first.
ORDER_STEP_S = 1e-6  # Uses that are seen in one list keep their order.
PLACING_S = 30.0  # How long after a load a scan may still find the model on another GPU.
LONGEST_FILL_S = 300.0  # A server that is listed early counts as loading for at most this long.
CONTEXT_BYTES = GIB  # A process that has freed its models keeps up to this much.


def see_listing(state: State, server: ServerRecord, listing: Listing, asked_at: float) -> None:
    is_first = server.listing is None
    server.listing = listing
    server.previous_answer_at = server.answered_at
    server.answered_at = asked_at
    before = _listed_models(server)

    present = {server.traits.key(each.name): each for each in listing.models if _holds_memory(state, server, each)}
    for key in server.models.keys() - present.keys():
        _see_absent(state, server.models[key])
    seen_at = state.now
    if is_first and state.now - state.started_at < FIRST_ROUND_S:
        seen_at = state.started_at
    activities = sorted({each.activity for each in present.values() if each.activity is not None}, reverse=True)
    lags = {activity: index * ORDER_STEP_S for index, activity in enumerate(activities)}
    arrived = []
    for listed in present.values():
        model = state.record_for(server, listed.name)
        if _see_listed(state, model, listed, seen_at - lags.get(listed.activity or 0, 0), is_first):
            arrived.append(model)

    server.measures = {gpu.id: gpu.measure for gpu in state.gpus.values()}
    after = _listed_models(server)
    if after.keys() != before.keys():
        server.swapped = {pair for pair in server.swapped if not pair <= present.keys()}
        loaded = sorted(after.keys() - before.keys())
        gone = sorted(before.keys() - after.keys())
        state.log("info", "models changed", server=server.traits.name, loaded=loaded, gone=gone)
    if after != before or not server.up:
        server.up = True
        rejoin(state)
    for model in arrived:
        attempts.notice(state, model, is_news=not is_first)


def see_failures(state: State, server: ServerRecord, before: Listing | None) -> None:
    """Takes in the failed loads that the server's latest list shows, and the one `before` it did not."""
    assert server.listing
    for name, mark in server.listing.failed.items():
        if before and before.failed.get(name) == mark:
            continue
        model = server.find(name) or state.record_for(server, name)
        if model.copy.hangs:
            # Its load has been recorded already. Its server may learn of the failure only when it is unloaded.
            model.copy.hangs = model.listed is not None
            continue
        is_news = notifications.load_failed(state, server, name, is_news=before is not None)
        if model.attempt is None and is_news:
            attempts.notice(state, model)
        if model.attempt is None:
            continue
        # A server's other jobs go on after one has failed.
        if model.traits.queues_jobs and model.is_busy:
            attempts.note_failed_job(state, model, model.attempt)
        elif is_news or model.attempt.requester is None:
            attempts.end(state, model, "failed")


def rejoin(state: State) -> None:
    """Works out who holds what, and notes each recent load on the GPUs that its model may be on."""
    state.join()
    for model in state.models():
        last_load = model.last_load
        if not model.listed or not model.server.up or state.now - last_load.at >= PLACING_S:
            continue
        for gpu in _possible_gpus(state, model):
            if gpu.id not in last_load.noted_on:
                gpu.baselines.load_finished(state.now, model.history.baselines.get(gpu.id))
                gpu.forget_growth()
                last_load.noted_on.add(gpu.id)
        if model.place.on_cpu:
            # It comes to count on a GPU whenever that GPU's limit turns to host RAM, which is no new load.
            last_load.noted_on.update(state.gpus)


def forget_gone_models(state: State) -> None:
    for server in state.servers.values():
        if server.up is False and _has_let_go(state, server):
            for model in server.models.values():
                _see_absent(state, model)
        gone = [model for model in server.models.values() if model.phase == "gone" and not model.usage.requests]
        gone.sort(key=_last_heard_of, reverse=True)
        for index, model in enumerate(gone):
            is_old = state.now - _last_heard_of(model) > RETURN_WINDOW_S
            # A warm model's record says what it gave way to, and a game may last for hours.
            if (index >= MOST_GONE or is_old) and not model.attempt and not model.rule.warm:
                del server.models[model.key]


def _listed_models(server: ServerRecord) -> dict[str, Listed]:
    return {model.listed.name: model.listed for model in server.models.values() if model.listed}


def _last_heard_of(model: ModelRecord) -> float:
    return max(model.history.evicted_at, model.usage.request_ended_at, model.attempt_ended_at)


def _has_let_go(state: State, server: ServerRecord) -> bool:
    """Whether memory has come back, on a GPU of its models, since the server last answered."""
    for model in server.models.values():
        gpus = state.gpus_named(model.place.gpus) if model.listed else []
        if any(gpu.baselines.risen_at > server.answered_at for gpu in gpus):
            return True
    return False


def _see_listed(state: State, model: ModelRecord, listed: Listed, seen_at: float, is_first: bool) -> bool:
    """Takes in one entry of a list. Returns whether it shows a load that no gate has granted."""
    if model.eviction and evictions.see_listed(state, model, model.eviction, listed):
        return False
    before = model.listed
    listed = _loading_until_filled(state, model, listed, is_first)
    has_loaded = not listed.loading and _has_loaded(model, before, listed)
    if before is None or listed.aliases != before.aliases or listed.name != before.name:
        model.name = listed.name
        model.rule = state.rule_for((listed.name, *listed.aliases))
    _see_use(state, model, before, listed, seen_at, is_first=is_first, has_loaded=has_loaded)

    is_back = before is None and not is_first
    has_never_left = state.now - model.history.evicted_at > NEVER_LEFT_S and not listed.busy
    if (is_back or has_never_left) and not model.restoration.is_running:
        model.stopped = None
        model.restoration = Restoration(answered_at=model.restoration.answered_at)
    is_new = before is None or (listed.loading and not before.loading)
    if not model.attempt and (is_new or (has_loaded and not model.traits.queues_jobs)):
        model.copy = LoadedCopy()
    model.listed = listed
    if listed.loading:
        model.advance("seen_loading")
        model.loading_since = model.loading_since or state.now
    else:
        model.advance("seen_loaded")
        model.loading_since = None
        if model.usage.turn_from is None:
            model.usage.turn_from = state.now
    if has_loaded:
        _finish_load(state, model, is_new_stay=before is None or before.loading)
    return model.attempt is None and _is_unannounced(model, listed, is_new=is_new, has_loaded=has_loaded)


def _is_unannounced(model: ModelRecord, listed: Listed, *, is_new: bool, has_loaded: bool) -> bool:
    if model.traits.queues_jobs:
        # A list that was asked for before the last job ended may still show that job.
        is_new_job = bool(listed.busy) and model.server.answered_at > model.attempt_ended_at
        return model.traits.gated and is_new_job
    if listed.loading:
        return is_new and model.server.answered_at > model.attempt_ended_at
    return has_loaded


def _has_loaded(model: ModelRecord, before: Listed | None, listed: Listed) -> bool:
    if before:
        return listed.loads > before.loads
    has_failed = model.server.listing is not None and listed.name in model.server.listing.failed
    return listed.loads > 0 or not (listed.busy or has_failed)


def _see_use(
    state: State,
    model: ModelRecord,
    before: Listed | None,
    listed: Listed,
    seen_at: float,
    *,
    is_first: bool,
    has_loaded: bool,
) -> None:
    """Moves the model's last use to the latest moment at which the list shows that it can have been."""
    usage = model.usage
    if model.attempt and not model.attempt.is_use:
        return
    if before is None:
        usage.last_used = seen_at
        usage.was_seen = not is_first
        if listed.last_used is not None and not model.attempt:
            usage.last_used = min(listed.last_used, state.now)
            usage.was_seen = True
    elif listed.activity != before.activity or has_loaded:
        was_seen_by_gate = usage.request_ended_at >= model.server.previous_answer_at and not has_loaded
        if not was_seen_by_gate:
            usage.last_used = seen_at
            usage.was_seen = True
    if listed.busy or listed.loading:
        usage.last_used = state.now
        usage.was_seen = True
    elif listed.last_used is not None and usage.request_ended_at < listed.last_used:
        usage.last_used = max(usage.last_used, min(listed.last_used, state.now))


def _finish_load(state: State, model: ModelRecord, *, is_new_stay: bool) -> None:
    history = model.history
    was_evicted = history.evicted_at > model.last_load.at and state.now - history.evicted_at <= RETURN_WINDOW_S
    if was_evicted and history.was_displaced:
        evictions.count_return(model)
    else:
        history.baselines = {}
        if is_new_stay:
            history.returns = 0
    history.spare = {}
    model.last_load = LastLoad(state.now)
    model.server.runners.clear()
    model.server.failed_loads.pop(model.name, None)
    state.kept_cold -= {model.key}
    if model.attempt and model.attempt.load and not model.traits.queues_jobs:
        model.attempt.is_news = True


def _see_absent(state: State, model: ModelRecord) -> None:
    if model.eviction:
        model.listed = None
        model.eviction.delisted_at = model.eviction.delisted_at or state.now
        return
    if model.listed and model.server.up:
        _see_departure(state, model, model.listed)
    is_requested = model.usage.requests > 0 and model.server.answered_at > model.usage.last_used
    if is_requested and not model.attempt and model.server.up is not False and _loads_on_request(model):
        attempts.notice_reload(state, model)
    model.listed = None
    model.copy.counted = {}
    model.loading_since = None
    if model.attempt:
        model.advance("seen_loading")
    else:
        model.advance("seen_absent")
        model.usage.turn_from = None


def _loads_on_request(model: ModelRecord) -> bool:
    """A model whose load has already been given up, or has failed, gets no room again for the same requests."""
    if model.traits.needs_restore or model.traits.queues_jobs:
        return False
    return model.listed is not None or model.attempt_ended_at == NEVER


def _see_departure(state: State, model: ModelRecord, listed: Listed) -> None:
    """Expects the memory of a model that has gone by itself."""
    server = model.server
    server.departed_at = state.now
    gpus = state.gpus_named(model.place.gpus.keys() & server.measures.keys())
    if any(other.attempt and model.key in other.attempt.promise.displaces for other in state.loading.values()):
        gpus = []  # The load for which it was dropped takes its memory, so the counters may never show a fall.
    for gpu in gpus:
        size = holdings.held_by(model, gpu) or SIGNIFICANT_BYTES
        before = server.measures[gpu.id]
        # A server may go on listing a model whose memory has come back already.
        still_held = tallies.beyond_other_models(state, model, gpu) - (gpu.unexplained or 0)
        if before.used is not None and gpu.measure.used is not None and not gpu.measure.hidden_page_pool:
            size = min(size, max(0, still_held) + max(0, before.used - gpu.measure.used))
        gpu.expect_release(size, before, state.now)
    has_expired = model.usage.keep_alive_s == 0 or (listed.expires_at is not None and listed.expires_at <= state.now)
    if not has_expired and not listed.loading:
        server.dropped_at[model.name] = state.now
        for other in server.models.values():
            if other is not model and other.attempt and model.key not in other.attempt.promise.displaces:
                server.swapped.add(frozenset((model.key, other.key)))


def _holds_memory(state: State, server: ServerRecord, listed: Listed) -> bool:
    if not listed.doubtful:
        return True
    sizes = []
    for process in state.ownership.served.get(server.traits.address, []):
        sizes += [held_bytes(process, state.cards[gpu]) or 0 for gpu in process.held if gpu in state.cards]
    return sum(sizes) >= CONTEXT_BYTES if sizes else listed.loads > 0


def _loading_until_filled(state: State, model: ModelRecord, listed: Listed, is_first: bool) -> Listed:
    """A `command` server's test may be true before the server has taken any memory."""
    if not model.traits.lists_early or is_first or (model.listed and not model.listed.loading):
        return listed
    gpus = state.gpus_named(model.traits.gpus or state.gpus)
    is_overdue = state.now - (model.loading_since or state.now) >= LONGEST_FILL_S
    if is_overdue or any(gpu.has_filled for gpu in gpus):
        return listed
    return structs.replace(listed, loading=True, loads=0)


def _possible_gpus(state: State, model: ModelRecord) -> list[GpuTracker]:
    """A model whose GPU is not known yet may be on any."""
    if model.place.gpus or model.place.on_cpu:
        return state.gpus_of(model)
    return list(state.gpus.values()) if model.listed and model.listed.device == "gpu" else []
