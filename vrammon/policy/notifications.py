"""Events and log lines: each says once what has changed."""

from collections.abc import Sequence

from msgspec import structs

from vrammon.policy import contention
from vrammon.policy.actions import Emit
from vrammon.policy.gpus.levels import RANKS, ignored_limits
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.records import ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.messages import gpu_title, level_message
from vrammon.values.names import folded
from vrammon.values.reports import Event, timestamp
from vrammon.values.text import size_text

SAME_FAILURE_S = 5.0  # a gate and a list may each tell of it
FAILURE_SHOWN_S = 3600.0
MOST_NAMED = 30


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
    return Event(
        event=name,
        time=time_of(state, state.now),
        gpu=gpu.id if gpu else "",
        level=gpu.level if gpu else "unknown",
        previous_level=gpu.level if gpu else "unknown",
        pressure=gpu.measure.pressure if gpu else None,
        available=gpu.measure.available if gpu else None,
        contended=contention.is_contended(state, gpu) if gpu else None,
        server=server.traits.name if server else None,
        model=model,
        message=message,
    )


def announce(
    state: State,
    name: str,
    gpu: GpuTracker | None,
    message: str,
    server: ServerRecord | None = None,
    model: str | None = None,
) -> None:
    told = event(state, name, gpu, message, server, model)
    fields = {key: getattr(told, key) for key in ("gpu", "server", "model", "message") if getattr(told, key)}
    state.log("info" if name == "restored" else "warning", name, **fields)
    state.do(Emit(told))


def gpu_of(state: State, server: ServerRecord) -> GpuTracker | None:
    return next(iter(state.home_of(server)), None)


def load_failed(state: State, server: ServerRecord, model: str, *, is_news: bool = True) -> None:
    if is_news and state.now - server.failed_loads.get(model, float("-inf")) > SAME_FAILURE_S:
        what = (
            f"A job of {model} ran out of GPU memory"
            if server.traits.queues_jobs
            else f"{server.traits.name} could not load {model}"
        )
        announce(state, "load_failed", gpu_of(state, server), what, server, model)
    recent = {name: at for name, at in server.failed_loads.items() if state.now - at < FAILURE_SHOWN_S}
    server.failed_loads = recent | {model: state.now}


def unknown_names(state: State, names: Sequence[str]) -> tuple[str, ...]:
    models = [model for model in state.models() if model.phase != "gone"]
    servers = [server.traits.name for server in state.servers.values()]
    for name in names:
        if folded(name) not in map(folded, servers) and not any(model.is_called(name) for model in models):
            loaded = ", ".join(sorted({model.name for model in models})[:MOST_NAMED]) or "none"
            return (
                f"No loaded model or server is called {name!r}.",
                f"Models: {loaded}",
                f"Servers: {', '.join(servers) or 'none'}",
            )
    return ()


def patrol(state: State) -> None:
    if not state.gpus and not state.told_of_no_gpu:
        hint = "still watching for one; `vrammon demo` or `make demo` shows a simulated one"
        state.log("warning", "no GPU found", hint=hint)
    state.told_of_no_gpu = not state.gpus
    for gpu in state.gpus.values():
        _tell_of_faults(state, gpu)
        _tell_of_level(state, gpu)
    for server in state.servers.values():
        if server.up is False and not server.told_down:
            state.log("warning", "server is down", server=server.traits.name, cause=server.cause)
            words = f"Server {server.traits.name} is down: {server.cause}"
            state.do(Emit(event(state, "server_down", gpu_of(state, server), words, server)))
        elif server.up and server.told_down:
            state.log("info", "server is up again", server=server.traits.name)
        server.told_down = server.up is False


def _tell_of_faults(state: State, gpu: GpuTracker) -> None:
    measure, card, told = gpu.measure, gpu.measure.card, gpu.told
    if not told.watching and not (measure.expected_gap and measure.state == "unreadable"):
        told.watching = True
        state.log("info", "watching GPU", gpu=gpu.id, name=card.name, unified=card.unified, evidence=card.evidence)
    is_lost = gpu.is_gone or card.lost
    if is_lost and not told.lost:
        state.log("warning", "GPU is gone", gpu=gpu.id)
        state.do(Emit(event(state, "gpu_lost", gpu, f"The {card.name} at {gpu.id} has gone: {measure.cause}")))
    told.lost = is_lost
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
            words = "available_below is larger than this GPU's pool, and is ignored for it"
            state.log("warning", words, gpu=gpu.id, threshold=threshold.level, **sizes)


def _tell_of_level(state: State, gpu: GpuTracker) -> None:
    previous, measure = (
        gpu.told.level or (None if gpu.level == "unknown" else "ok"),
        gpu.measure,
    )  # ok at first is no event
    gpu.told.level = previous and gpu.level
    if previous and previous != gpu.level:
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
        words = level_message(title_of(state, gpu), gpu.level, measure.pressure, measure.available, measure.cause)
        state.do(Emit(structs.replace(event(state, gpu.level, gpu, words), previous_level=previous)))
