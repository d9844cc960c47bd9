"""Who has taken a GPU's memory. What a model takes itself is no contention against it, and a load is forgiven."""

from typing import NamedTuple

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES, spill_since
from vrammon.policy.gpus.levels import is_critical, under_floor
from vrammon.policy.gpus.tracker import NEARLY_OUT_BYTES, GpuTracker
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.reasons import EMERGENCY, UNDER_FLOOR, Waivers
from vrammon.policy.state.store import State
from vrammon.values.hardware import Process

STALLED_LOAD_S = 15.0  # A load that has taken nothing for this long no longer shields the other models.
LONGEST_RUNNER_S = 300.0  # A new process of a server whose model is not listed by then is no load.


class Grower(NamedTuple):
    name: str
    bytes: int


def waivers_on(state: State, gpu: GpuTracker) -> Waivers:
    if gpu.level == "emergency":
        return EMERGENCY
    if under_floor(gpu.thresholds, gpu.measure):
        return UNDER_FLOOR
    return Waivers(contention=state.settings.eviction.when == "always")


def goes_by_level(state: State, gpu: GpuTracker) -> bool:
    """Whether the thresholds decide that the GPU is short, and not the rule of `running_out`."""
    return state.settings.eviction.when != "running_out" or waivers_on(state, gpu).contention


def is_short(state: State, gpu: GpuTracker) -> bool:
    if goes_by_level(state, gpu):
        return is_critical(gpu.level)
    return gpu.shortfall() > 0


def is_contended(state: State, gpu: GpuTracker) -> bool | None:
    if gpu.level == "unknown":
        return None
    if not is_short(state, gpu):
        return False
    if waivers_on(state, gpu).contention:
        return True
    if models := state.models_in(gpu):
        return bool(crowded(state, gpu, models))
    return gpu.baselines.is_contended(gpu.measure, 0)


def crowded(state: State, gpu: GpuTracker, models: list[ModelRecord]) -> list[ModelRecord]:
    """Returns the models beside which others have taken memory."""
    if not goes_by_level(state, gpu):
        return [model for model in models if _others_since_its_load(gpu, model) >= SIGNIFICANT_BYTES]
    loading = _measured_loads(state, gpu) if fits(gpu) else 0

    def is_crowded(model: ModelRecord) -> bool:
        forgiven = loading + gpu.baselines.growth_of(model.mark, gpu.held)
        return gpu.baselines.is_contended(gpu.measure, forgiven)

    return list(filter(is_crowded, models))


def fits(gpu: GpuTracker) -> bool:
    """Whether all that is on the GPU fits there, so far."""
    spilled = spill_since(gpu.baselines.current, gpu.measure) if gpu.baselines.current else 0
    return (gpu.measure.available or 0) >= NEARLY_OUT_BYTES and spilled < SIGNIFICANT_BYTES


def load_makes_progress(state: State, gpu: GpuTracker) -> bool:
    return gpu.loads_stand_at is not None and state.now - gpu.loads_moved_at < STALLED_LOAD_S


def grower(state: State, gpu: GpuTracker, victim: ModelRecord) -> Grower | None:
    """Returns the process that has taken most since the baseline, if its share is worth naming."""
    growers = [
        Grower(holder.name, gpu.baselines.growth_of(f"pid {holder.pid}", gpu.held, from_nothing=True))
        for holder in state.ownership.holders.get(gpu.id, [])
        if holder.pid not in victim.place.pids
    ]
    least = max(NEARLY_OUT_BYTES, gpu.baselines.taken(gpu.measure) / 4)
    return max((each for each in growers if each.bytes >= least), key=lambda each: each.bytes, default=None)


def see_reading(state: State, gpu: GpuTracker, *, was_scanned: bool) -> None:
    models = state.models_in(gpu)
    _see_loads(state, gpu)
    is_rendering = any(model.traits.queues_jobs and model.is_busy for model in models)
    if is_rendering:
        gpu.rendered_at = state.now
    if is_rendering or load_makes_progress(state, gpu):
        gpu.forget_growth()
    if state.settings.eviction.when != "running_out" or gpu.baselines.awaits_reading or gpu.measure.available is None:
        return
    for model in models:
        if model.phase == "resident":
            _see_others(state, gpu, model, was_scanned=was_scanned)


def see_processes(state: State, earlier: tuple[Process, ...]) -> None:
    """Notes the new processes of servers that take memory before they list a model."""
    known = {process.pid for process in earlier}
    for server in state.servers.values():
        served = state.ownership.served.get(server.traits.address, []) if server.traits.hides_loading else []
        pids = (process.pid for process in served if process.pid in server.runners or process.pid not in known)
        server.runners = {pid: server.runners.get(pid, state.now) for pid in pids}


def _see_loads(state: State, gpu: GpuTracker) -> None:
    """Notes when the loads on this GPU last moved."""
    models = _loading_models(state, gpu)
    pids = _loading_pids(state, gpu)
    standing = None
    if models or pids:
        is_measured = all(model.place.pids for model in models)
        taken = _measured_loads(state, gpu) if is_measured else gpu.taken
        standing = {model.key for model in models}, pids, taken // STEP_BYTES
    if standing != gpu.loads_stand_at:
        gpu.loads_stand_at = standing
        gpu.loads_moved_at = state.now


def _see_others(state: State, gpu: GpuTracker, model: ModelRecord, *, was_scanned: bool) -> None:
    """Keeps the least that others have held since the model's load."""
    least_others = model.last_load.least_others
    others = gpu.taken - gpu.held.get(model.mark, 0)
    mark, least = least_others.get(gpu.id, ("", 0))
    has_just_loaded = gpu.baselines.awaits_scan_since == state.now and model.last_load.at >= state.scanned_at
    if mark != model.mark or has_just_loaded:
        since_baseline = gpu.baselines.taken(gpu.measure) - gpu.baselines.growth_of(model.mark, gpu.held)
        least_others[gpu.id] = model.mark, others - since_baseline
    elif was_scanned:  # Only figures that were read together may lower it.
        least_others[gpu.id] = mark, min(least, others)


def _others_since_its_load(gpu: GpuTracker, model: ModelRecord) -> int:
    mark, least = model.last_load.least_others.get(gpu.id, ("", 0))
    if mark != model.mark:
        return 0
    return gpu.taken - gpu.held.get(mark, 0) - least


def _loading_models(state: State, gpu: GpuTracker) -> list[ModelRecord]:
    granted = (model for model in state.loading.values() if model.attempt and gpu.id in model.attempt.promise.bytes)
    return [model for model in dict.fromkeys([*state.models_in(gpu), *granted]) if model.phase == "loading"]


def _loading_pids(state: State, gpu: GpuTracker) -> set[int]:
    pids = {pid for model in _loading_models(state, gpu) if model.listed for pid in model.place.pids}
    for server in state.servers.values():
        if server.runners and _has_more_processes_than_models(state, server):
            young = (pid for pid, since in server.runners.items() if state.now - since < LONGEST_RUNNER_S)
            pids.update(pid for pid in young if f"pid {pid}" in gpu.held)
    return pids


def _has_more_processes_than_models(state: State, server: ServerRecord) -> bool:
    on_gpu = [model for model in server.models.values() if model.listed and model.listed.device == "gpu"]
    return len(state.ownership.served[server.traits.address]) > len(on_gpu)


def _measured_loads(state: State, gpu: GpuTracker) -> int:
    marks = (f"pid {pid}" for pid in _loading_pids(state, gpu))
    return sum(gpu.baselines.growth_of(mark, gpu.held, from_nothing=True) for mark in marks)
