"""Events and log lines. Each says once what has changed."""

from collections.abc import Sequence

from msgspec import structs

from vrammon.policy import contention
from vrammon.policy.actions import Emit
from vrammon.policy.gpus.levels import RANKS, ignored_limits, level_of
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.demand import NEVER, Demand
from vrammon.policy.state.loads import LoadAttempt
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest, UnloadDemand
from vrammon.values.messages import gpu_title, level_message, load_message
from vrammon.values.names import folded
from vrammon.values.reports import Event, timestamp
from vrammon.values.text import size_text, span_text

SAME_FAILURE_S = 5.0  # A gate and a list may each tell of one failed load.
FAILURE_SHOWN_S = 3600.0
DROPPED_FOR_S = 30.0  # A model that its server dropped this soon before another was listed gave way to that one.
MOST_NAMED = 30
LOGGED_OF_LOAD = (
    "server",
    "model",
    "outcome",
    "gated",
    "waited_s",
    "load_s",
    "expected_bytes",
    "took_bytes",
    "evicted",
)


def time_of(state: State, moment: float) -> str:
    return timestamp(moment + state.to_unix_time)


def title_of(state: State, gpu: GpuTracker) -> str:
    return gpu_title(gpu.measure.card.name, gpu.id, (each.measure.card.name for each in state.gpus.values()))


def event(
    state: State,
    name: str,
    gpu: GpuTracker | None,
    message: str,
    server: ServerRecord | None = None,
    model: str | None = None,
) -> Event:
    level = gpu.level if gpu else "unknown"
    return Event(
        event=name,
        time=time_of(state, state.now),
        gpu=gpu.id if gpu else "",
        level=level,
        previous_level=level,
        pressure=gpu.measure.pressure if gpu else None,
        available=gpu.measure.available if gpu else None,
        contended=contention.is_contended(state, gpu) if gpu else None,
        server=server.traits.name if server else None,
        model=model,
        message=message,
    )


def announce(
    state: State, name: str, gpu: GpuTracker | None, message: str, server: ServerRecord, model: str | None
) -> None:
    """Logs and emits an event about a model."""
    told = event(state, name, gpu, message, server, model)
    fields = {key: getattr(told, key) for key in ("gpu", "server", "model", "message") if getattr(told, key)}
    state.log("info" if name == "restored" else "warning", name, **fields)
    state.do(Emit(told))


def loaded(state: State, model: ModelRecord, attempt: LoadAttempt, took: int | None) -> None:
    """Records how a load ended."""
    server = model.server
    requester = attempt.requester
    gpus = state.gpus_of(model) if model.listed else state.gpus_named(attempt.promise.bytes)
    told = structs.replace(
        event(state, "loaded", gpus[0] if gpus else _gpu_of(state, server), "", server, model.name),
        outcome=attempt.outcome,
        gated=requester is not None and server.traits.gated,
        load_s=_rounded(model.copy.load_s) if model.listed else None,
        expected_bytes=attempt.need.bytes if attempt.is_granted else None,
        took_bytes=took,
        evicted=(),
        dropped=_take_dropped(state, model, attempt),
    )
    if requester:
        told = structs.replace(
            told,
            demanded_by=requester.who,
            client=requester.client,
            waited_s=_rounded(requester.waited_s),
            reason=requester.waited_for,
            evicted=requester.evicted,
        )
    elif server.traits.gated and not server.traits.needs_restore:
        server.bypassed_at = state.now
    is_loaded = model.phase == "resident"
    told = structs.replace(told, message=load_message(told, has_gate=server.traits.gated, is_loaded=is_loaded))
    state.log("info", "loaded", **{name: getattr(told, name) for name in LOGGED_OF_LOAD})
    state.do(Emit(told))


def load_failed(state: State, server: ServerRecord, model: str, *, is_news: bool = True) -> bool:
    """Notes a failed load, and returns whether it was announced. It is not if it has just been."""
    is_news = is_news and state.now - server.failed_loads.get(model, NEVER) > SAME_FAILURE_S
    if is_news:
        message = f"{server.traits.name} could not load {model}"
        if server.traits.queues_jobs:
            message = f"A job of {model} ran out of GPU memory"
        announce(state, "load_failed", _gpu_of(state, server), message, server, model)
    server.failed_loads = {name: at for name, at in server.failed_loads.items() if state.now - at < FAILURE_SHOWN_S}
    server.failed_loads[model] = state.now
    return is_news


def wait_expired(state: State, demand: Demand, waiting_for: str) -> str:
    """Announces that a demand's time has run out, and returns the sentence for whoever made it."""
    failure = "did not finish" if isinstance(demand.kind, UnloadDemand) else "got no room"
    if demand.awaits_restore:
        failure = "was not ready"
    waited = span_text(min(state.now, demand.deadline) - demand.made_at)
    reason = waiting_for or "Waiting for a model to unload"
    was = f"was {reason[0].lower()}{reason[1:]}"
    who = confirmed_name(state, demand)
    server = state.servers.get(demand.kind.server) if isinstance(demand.kind, GateRequest) else None
    gpu = state.gpus.get(next(iter(demand.bytes), ""))
    told = event(state, "wait_expired", gpu, f"{who} {failure} in {waited}; it {was}", server, who if server else None)
    state.log("warning", "wait_expired", gpu=told.gpu, message=told.message)
    state.do(Emit(structs.replace(told, demanded_by=who)))
    return f"{who} {failure} in {waited}. It {was}"


def confirmed_name(state: State, demand: Demand) -> str:
    """Returns who is waiting. The name in a request is shown only once its server has confirmed it."""
    if not isinstance(demand.kind, GateRequest) or demand.load:
        return demand.who or ""
    server = state.servers.get(demand.kind.server)
    model = server.find(demand.kind.use.model) if server else None
    return model.name if model else "a request"


def unknown_names(state: State, names: Sequence[str], *, loaded_only: bool) -> tuple[str, ...]:
    """Returns the refusal of the first name that is neither a server's nor a model's, or nothing."""
    models = [model for model in state.models() if model.phase != "gone"]
    servers = [server.traits.name for server in state.servers.values()]
    known = {model.name for model in models}
    if not loaded_only:
        known.update(name for server in state.servers.values() for name in server.catalogue)
    for name in names:
        if folded(name) not in map(folded, [*servers, *known]) and not any(model.is_called(name) for model in models):
            return (
                f"No {'loaded model' if loaded_only else 'model'} or server is called {name!r}.",
                f"Models: {', '.join(sorted(known)[:MOST_NAMED]) or 'none'}",
                f"Servers: {', '.join(servers) or 'none'}",
            )
    return ()


def patrol(state: State) -> None:
    if not state.gpus and not state.told_of_no_gpu:
        hint = "still watching for one; `vrammon demo` or `make demo` shows a simulated one"
        state.log("warning", "no GPU found", hint=hint)
    state.told_of_no_gpu = not state.gpus
    for gpu in state.gpus.values():
        _tell_of_presence(state, gpu)
        _tell_of_faults(state, gpu)
        _tell_of_level(state, gpu)
    for server in state.servers.values():
        _tell_of_server(state, server)


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 2)


def _gpu_of(state: State, server: ServerRecord) -> GpuTracker | None:
    return next(iter(state.home_of(server)), None)


def _take_dropped(state: State, model: ModelRecord, attempt: LoadAttempt) -> tuple[str, ...]:
    """Returns the models that the server dropped for this load. Each is put down to one load only."""
    since = attempt.began_at if attempt.is_granted else attempt.began_at - DROPPED_FOR_S
    dropped_at = model.server.dropped_at
    names = tuple(name for name, at in dropped_at.items() if at >= since and name != model.name)
    dropped_at.clear()
    return names


def _tell_of_server(state: State, server: ServerRecord) -> None:
    name = server.traits.name
    if server.up is False and not server.told_down:
        state.log("warning", "server is down", server=name, cause=server.cause)
        message = f"Server {name} is down: {server.cause}"
        state.do(Emit(event(state, "server_down", _gpu_of(state, server), message, server)))
    elif server.up and server.told_down:
        state.log("info", "server is up again", server=name)
        state.do(Emit(event(state, "server_up", _gpu_of(state, server), f"Server {name} answers again", server)))
    server.told_down = server.up is False


def _tell_of_presence(state: State, gpu: GpuTracker) -> None:
    measure = gpu.measure
    card = measure.card
    is_starting = measure.expected_gap and measure.state == "unreadable"
    if not gpu.told.watching and not is_starting:
        gpu.told.watching = True
        state.log("info", "watching GPU", gpu=gpu.id, name=card.name, unified=card.unified, evidence=card.evidence)
    is_lost = gpu.is_gone or card.lost
    if is_lost and not gpu.told.lost:
        state.log("warning", "GPU is gone", gpu=gpu.id)
        state.do(Emit(event(state, "gpu_lost", gpu, f"The {card.name} at {gpu.id} has disappeared: {measure.cause}")))
    gpu.told.lost = is_lost


def _tell_of_faults(state: State, gpu: GpuTracker) -> None:
    measure = gpu.measure
    told = gpu.told
    if measure.pressure is None and not measure.expected_gap and not told.unreadable and not gpu.is_gone:
        told.unreadable = True
        state.log("warning", "GPU cannot be measured", gpu=gpu.id, cause=measure.cause)
    elif measure.pressure is not None and told.unreadable:
        told.unreadable = False
        state.log("info", "GPU can be measured again", gpu=gpu.id)
    for threshold in ignored_limits(gpu.thresholds, measure):
        if threshold not in told.ignored_limits:
            told.ignored_limits.add(threshold)
            sizes = {"available_below": size_text(threshold.available_below), "pool": size_text(measure.pool)}
            text = "available_below is larger than this GPU's pool, and is ignored for it"
            state.log("warning", text, gpu=gpu.id, threshold=threshold.level, **sizes)


def _tell_of_level(state: State, gpu: GpuTracker) -> None:
    if gpu.told.level is None and gpu.level == "unknown":
        return
    previous = gpu.told.level or "ok"  # A first level of ok is no event.
    gpu.told.level = gpu.level
    if previous == gpu.level:
        return
    measure = gpu.measure
    state.log(
        "warning" if RANKS[gpu.level] > RANKS[previous] else "info",
        "level changed",
        gpu=gpu.id,
        level=gpu.level,
        previous_level=previous,
        pressure=measure.pressure and round(measure.pressure, 3),
        available=measure.available,
        limit=measure.limit,
    )
    message = level_message(title_of(state, gpu), gpu.level, measure.pressure, measure.available, measure.cause)
    # A level is entered only after its `for`, so the figure may already be past a higher threshold.
    coming = level_of(gpu.thresholds, measure)
    if RANKS[coming] > RANKS[gpu.level]:
        message += f". It will be at {coming} if that lasts"
    state.do(Emit(structs.replace(event(state, gpu.level, gpu, message), previous_level=previous)))
