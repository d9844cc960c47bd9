"""Follows each load from its grant until it has been checked, and then gives the rest of the grant back."""

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import checks, holdings, sizes, tallies
from vrammon.policy.state.demand import NEVER
from vrammon.policy.state.loads import LoadAttempt, Need, Promise, Requester
from vrammon.policy.state.model import LoadedCopy, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.models import Load
from vrammon.values.reports import LoadOutcome
from vrammon.values.text import span_text

SCAN_PATIENCE_S = 2.0  # How long the check of a load waits for a scan of the processes.
QUIET_S = 1.0  # A load whose client has left is over once memory has not grown for this long.
LATE_GROWTH_S = 15.0  # A listed model that takes nothing more for this long has finished loading.
UNATTENDED_STALL_S = 30.0  # A load for which no client waits is taken to hang after this long without progress.

UNNAMED = Requester("a request")  # One that the gate forwarded without expecting a load.


def begin(
    state: State, model: ModelRecord, load: Load | None, need: Need, promise: Promise, requester: Requester | None
) -> LoadAttempt:
    """Opens a load. A further job of a server that queues jobs joins the attempt that is under way."""
    if model.attempt and not model.traits.queues_jobs:
        end(state, model)
    if attempt := model.attempt:
        _widen(attempt.promise, promise)
        attempt.began_at = state.now
    else:
        tally = tallies.begin(state, model, promise)
        attempt = LoadAttempt(state.now, state.now, load, need, promise, tally, requester)
        attempt.earlier_variant = sizes.variant_of(model)
        model.attempt = attempt
        state.loading[model.key] = model
    if load:
        attempt.variants.add(load.variant)
    return attempt


def notice(state: State, model: ModelRecord, *, is_news: bool = True) -> None:
    """Opens a load that no gate granted: one that came around the gate, or that began before vrammon did."""
    for other in state.loading.values():
        if other.attempt:
            other.attempt.was_disturbed = True
    need = _need_of_unannounced(state, model)
    promise = Promise()
    if model.phase == "loading" or model.traits.queues_jobs:
        promise = _promise_for(state, model, need)
    attempt = begin(state, model, None, need, promise, UNNAMED if _came_through_gate(model) else None)
    attempt.is_news = is_news
    attempt.tally.is_clean = False  # Its start was not seen.


def notice_reload(state: State, model: ModelRecord) -> None:
    """Keeps the room of a model that has gone from its list while it has requests, which will load it again."""
    reserve = sizes.reserve_of(model, model.copy.load)
    held = {gpu.id: holdings.held_by(model, gpu) for gpu in state.gpus_of(model)}
    promise = Promise({name: size + reserve for name, size in held.items()})
    need = Need()
    if load := model.copy.load:
        need = sizes.need_of(state, model, load)
    if not any(held.values()):
        promise = _promise_for(state, model, _need_of_unannounced(state, model))
    attempt = begin(state, model, load, need, promise, UNNAMED)
    attempt.is_news = False  # Its last request may only be ending. It becomes news if the model is listed again.
    attempt.tally.is_clean = False


def see_reading(state: State) -> None:
    """Ends each attempt whose load has finished, has been given up, or hangs."""
    for model in list(state.loading.values()):
        attempt = model.attempt
        assert attempt
        if tallies.see_reading(state, model, attempt.tally):
            attempt.progressed_at = state.now
        if _waits_in_its_server(state, attempt):
            attempt.progressed_at = state.now
            attempt.queued_until = state.now
        if _is_over(state, model, attempt):
            end(state, model)
        elif _hangs(state, model, attempt):
            _give_up(state, model, attempt)


def awaits_scan(state: State, model: ModelRecord) -> bool:
    """Whether the model has loaded, and a scan that would measure it is still to come."""
    attempt = model.attempt
    if attempt is None or not attempt.is_news or not state.processes or not _has_loaded(model, attempt):
        return False
    loaded_at = max(model.last_load.at, attempt.progressed_at) if _is_listed_early(attempt) else model.last_load.at
    return state.scanned_at < loaded_at and state.now - loaded_at < SCAN_PATIENCE_S


def end(state: State, model: ModelRecord, outcome: LoadOutcome | None = None) -> None:
    """Checks the load, unless its `outcome` is known already, and releases its grant."""
    attempt = model.attempt
    if attempt is None:
        return
    if outcome is None and _has_loaded(model, attempt):
        checks.check(state, model, attempt)
    else:
        checks.record_unfinished(state, model, attempt, outcome or "unknown")
        if not model.listed:
            _expect_release(state, model, attempt)
    discard(state, model)


def note_failed_job(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """Records a job that ran out of memory while others are queued. Their peak then teaches nothing."""
    checks.record_unfinished(state, model, attempt, "failed")
    attempt.variants.clear()


def discard(state: State, model: ModelRecord) -> None:
    """Releases a load's grant without a verdict."""
    if state.loading.pop(model.key, None) is None:
        return
    model.attempt = None
    model.attempt_ended_at = state.now
    if model.phase == "loading" and not model.listed:
        model.advance("seen_absent")


def _came_through_gate(model: ModelRecord) -> bool:
    server = model.server
    if model.usage.requests or server.requests:
        return True
    loads = (other.attempt.load for other in server.models.values() if other.attempt)
    if any(load and model.name in load.companions for load in loads):
        return True
    last_seen_at = max(model.usage.request_ended_at, server.request_ended_at, model.attempt_ended_at)
    return last_seen_at >= server.previous_answer_at > NEVER


def _waits_in_its_server(state: State, attempt: LoadAttempt) -> bool:
    """Whether its server has yet to begin the load, because a model that it must drop is still answering."""
    displaced = map(state.model, attempt.promise.displaces)
    return any(model and model.phase == "resident" and model.is_busy for model in displaced)


def _has_loaded(model: ModelRecord, attempt: LoadAttempt) -> bool:
    if model.traits.queues_jobs:
        return model.listed is not None
    return model.phase == "resident" and (attempt.is_filling or model.last_load.at >= attempt.began_at)


def _is_over(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    server = model.server
    listed_at = server.answered_at if server.up else server.failed_at
    is_attended = model.usage.requests > 0 or model.restoration.is_running
    last_news = max(model.usage.request_ended_at, model.restoration.answered_at, attempt.began_at)
    is_answered = not is_attended and listed_at > last_news
    quiet_s = state.now - attempt.progressed_at
    if model.traits.queues_jobs:
        return is_answered and not (model.listed and model.listed.busy and server.up)
    if _has_loaded(model, attempt):
        has_yet_to_begin = is_attended and _is_listed_early(attempt) and not _has_taken_memory(attempt)
        return _is_ready_to_check(state, model, attempt) or (quiet_s >= LATE_GROWTH_S and not has_yet_to_begin)
    if model.listed and server.up:
        # A model that is still listed as it was did not need the reload that was expected.
        return not model.listed.loading and (is_answered or quiet_s >= LATE_GROWTH_S)
    return is_answered and (quiet_s >= QUIET_S or not tallies.is_growing(state, model, attempt.tally))


def _is_ready_to_check(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    if any(gpu.measure.at <= model.last_load.at for gpu in state.gpus_of(model)) or awaits_scan(state, model):
        return False
    if model.restoration.is_running:
        return False
    if holdings.may_be_reloading(model, state.gpus_of(model)) and tallies.has_halved(state, model, attempt.tally):
        return False
    # The counters tell nothing while a model that its server has dropped may still be in them.
    is_counted = attempt.tally.is_clean and not model.place.pids
    if is_counted and any(gpu.pending_release for gpu in state.gpus_named(attempt.promise.bytes)):
        return False
    # Many services take their memory only with their first request, and companions load one after another.
    may_take_more = model.traits.is_service or bool(attempt.load and attempt.load.companions)
    return not ((may_take_more or _is_listed_early(attempt)) and model.usage.requests)


def _is_listed_early(attempt: LoadAttempt) -> bool:
    return attempt.load is not None and attempt.load.is_listed_early


def _has_taken_memory(attempt: LoadAttempt) -> bool:
    return any(size >= SIGNIFICANT_BYTES for size in attempt.tally.peak.values())


def _hangs(state: State, model: ModelRecord, attempt: LoadAttempt) -> bool:
    """Whether the load has taken no memory for so long that others must not wait for it any more."""
    if model.traits.queues_jobs or model.restoration.is_running:
        return False  # A job may rightly take hours, and a start has a timeout of its own.
    limit_s = state.settings.eviction.max_wait_s / 2
    if not model.usage.requests:
        limit_s = min(limit_s, UNATTENDED_STALL_S)
    return state.now - attempt.progressed_at >= limit_s


def _give_up(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    if not model.traits.lists_early:  # Such a server may simply take no memory until it is used.
        stalled = span_text(state.now - attempt.progressed_at)
        cause = f"it has taken no memory for {stalled}, so its reservation has ended"
        state.log("warning", "a load seems to hang", server=model.traits.name, model=model.name, cause=cause)
    if model.listed and model.listed.loading:
        model.copy = LoadedCopy(attempt.load, hangs=not model.traits.lists_early)
    end(state, model, "unknown")


def _expect_release(state: State, model: ModelRecord, attempt: LoadAttempt) -> None:
    """What an unfinished load has taken is about to come back, so nothing should be evicted for want of it."""
    if not attempt.is_granted:
        return
    for name, size in tallies.growth(state, model, attempt.tally).items():
        size = min(size, attempt.promise.bytes.get(name, 0))
        if size >= STEP_BYTES:
            model.server.departed_at = state.now
            state.gpus[name].expect_release(size, state.gpus[name].measure, state.now)


def _widen(promise: Promise, more: Promise) -> None:
    """Jobs run one after another, so a queue needs as much as its largest job."""
    for name, size in more.bytes.items():
        promise.bytes[name] = max(size, promise.bytes.get(name, 0))
    for name, size in more.lasting.items():
        promise.lasting[name] = max(size, promise.lasting.get(name, 0))
    promise.room = more.room


def _need_of_unannounced(state: State, model: ModelRecord) -> Need:
    """Returns the need of the variant that is listed, or else of the largest that is remembered."""
    variant = model.listed.variant if model.listed else None
    if variant is None or model.traits.queues_jobs:
        known = sizes.all_remembered(state, model.key)
        largest = max(known, key=lambda size: sum(size.bytes.values()), default=None)
        variant = largest.variant if largest else ""
    aliases = model.listed.aliases if model.listed else ()
    return sizes.need_of(state, model, Load(model.name, variant=variant, aliases=aliases))


def _promise_for(state: State, model: ModelRecord, need: Need) -> Promise:
    """Returns the room to keep for a load that is already under way."""
    if model.listed and model.listed.device != "gpu":
        return Promise()
    gpus = state.gpus_named(name for name, _ in need.split) or state.gpus_of(model) or state.home_of(model.server)
    promise = Promise()
    for gpu in gpus:
        if need.bytes is None:
            promise.bytes[gpu.id] = _all_of(model, gpu)
        else:
            share = dict(need.split).get(gpu.id, need.bytes) if len(gpus) > 1 else need.bytes
            promise.lasting[gpu.id] = share
            promise.bytes[gpu.id] = share + model.traits.reserve
    if model.traits.queues_jobs:
        promise.lasting = dict(promise.bytes)
    return promise


def _all_of(model: ModelRecord, gpu: GpuTracker) -> int:
    return (gpu.free or 0) + holdings.held_by(model, gpu)
