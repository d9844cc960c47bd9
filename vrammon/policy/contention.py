"""Who has taken a GPU's memory. What a model takes itself is no contention against it, and a load is forgiven."""

from vrammon.policy.gpus.baselines import SIGNIFICANT_BYTES, STEP_BYTES, spill_since
from vrammon.policy.gpus.levels import is_critical, under_floor
from vrammon.policy.gpus.tracker import NEARLY_OUT_BYTES, GpuTracker
from vrammon.policy.state.records import EMERGENCY, UNDER_FLOOR, ModelRecord, Waivers
from vrammon.policy.state.store import State
from vrammon.values.hardware import Process

STALLED_LOAD_S = 15.0  # a load that has taken nothing for this long no longer shields the others
LONGEST_RUNNER_S = 300.0  # a process that is not listed by then is no load


def waivers_on(state: State, gpu: GpuTracker) -> Waivers:
    if gpu.level == "emergency":
        return EMERGENCY
    is_under_floor = under_floor(gpu.thresholds, gpu.measure)
    return UNDER_FLOOR if is_under_floor else Waivers(contention=state.settings.eviction.when == "always")


def goes_by_level(state: State, gpu: GpuTracker) -> bool:
    return state.settings.eviction.when != "running_out" or waivers_on(state, gpu).contention


def is_short(state: State, gpu: GpuTracker) -> bool:
    return is_critical(gpu.level) if goes_by_level(state, gpu) else gpu.shortfall() > 0


def is_contended(state: State, gpu: GpuTracker) -> bool | None:
    if gpu.level == "unknown" or not is_short(state, gpu):
        return None if gpu.level == "unknown" else False
    if waivers_on(state, gpu).contention:
        return True
    models = state.models_in(gpu)
    return bool(crowded(state, gpu, models)) if models else gpu.baselines.is_contended(gpu.measure, 0)


def crowded(state: State, gpu: GpuTracker, models: list[ModelRecord]) -> list[ModelRecord]:
    """Those beside which others have taken memory."""
    if not goes_by_level(state, gpu):
        return [model for model in models if _others_since_its_load(gpu, model) >= SIGNIFICANT_BYTES]
    loading = _measured_loads(state, gpu) if fits(gpu) else 0
    forgiven = ((model, loading + gpu.baselines.growth_of(model.mark, gpu.held)) for model in models)
    return [model for model, size in forgiven if gpu.baselines.is_contended(gpu.measure, size)]


def fits(gpu: GpuTracker) -> bool:
    spilled = spill_since(gpu.baselines.current, gpu.measure) if gpu.baselines.current else 0
    return (gpu.measure.available or 0) >= NEARLY_OUT_BYTES and spilled < SIGNIFICANT_BYTES


def load_makes_progress(state: State, gpu: GpuTracker) -> bool:
    return gpu.load_progress[0] is not None and state.now - gpu.load_progress[1] < STALLED_LOAD_S


def grower(state: State, gpu: GpuTracker, victim: ModelRecord) -> tuple[str, int] | None:
    """The holder that has taken most since the baseline."""
    growth = {
        (holder.name, holder.pid): gpu.baselines.growth_of(f"pid {holder.pid}", gpu.held, from_nothing=True)
        for holder in state.ownership.holders.get(gpu.id, [])
        if holder.pid not in victim.place.pids
    }
    (name, _), size = max(growth.items(), key=lambda item: item[1], default=(("", None), 0))
    return (name, size) if size >= max(NEARLY_OUT_BYTES, gpu.baselines.taken(gpu.measure) / 4) else None


def see_reading(state: State, gpu: GpuTracker, *, was_scanned: bool) -> None:
    models, (loading, pids) = state.models_in(gpu), _loads(state, gpu)
    if loading or pids:
        is_measured = all(model.place.pids for model in loading)
        figure = (_measured_loads(state, gpu) if is_measured else gpu.taken) // STEP_BYTES
        standing = {model.key for model in loading}, pids, figure
        gpu.load_progress = standing, gpu.load_progress[1] if standing == gpu.load_progress[0] else state.now
    else:
        gpu.load_progress = None, state.now
    if any(model.traits.queues_jobs and model.is_busy for model in models):
        gpu.rendered_at = state.now
    if load_makes_progress(state, gpu) or gpu.rendered_at == state.now:
        gpu.forget_growth()
    if state.settings.eviction.when != "running_out" or gpu.baselines.awaits_reading or gpu.measure.available is None:
        return
    for model in (model for model in models if model.phase == "resident"):
        others, (mark, least) = gpu.taken - gpu.held.get(model.mark, 0), model.least_others.get(gpu.id, ("", 0))
        if mark != model.mark or (gpu.baselines.awaits_scan_since == state.now and model.loaded_at >= state.scanned_at):
            since_baseline = gpu.baselines.taken(gpu.measure) - gpu.baselines.growth_of(model.mark, gpu.held)
            model.least_others[gpu.id] = model.mark, others - since_baseline
        elif was_scanned:  # only figures that were read together may lower it
            model.least_others[gpu.id] = mark, min(least, others)


def see_processes(state: State, earlier: tuple[Process, ...]) -> None:
    """Some servers' processes hold memory before their models are listed."""
    known = {process.pid for process in earlier}
    for server in state.servers.values():
        served = state.ownership.served.get(server.traits.address, []) if server.traits.hides_loading else []
        pids = (process.pid for process in served if process.pid in server.runners or process.pid not in known)
        server.runners = {pid: server.runners.get(pid, state.now) for pid in pids}


def _others_since_its_load(gpu: GpuTracker, model: ModelRecord) -> int:
    mark, least = model.least_others.get(gpu.id, ("", 0))
    return gpu.taken - gpu.held.get(mark, 0) - least if mark == model.mark else 0


def _loads(state: State, gpu: GpuTracker) -> tuple[list[ModelRecord], set[int]]:
    """The models that are loading, and the processes of loads."""
    at_gates = (model for name, model in state.loads.items() if gpu.id in state.reservations[name].bytes)
    loading = [model for model in dict.fromkeys([*state.models_in(gpu), *at_gates]) if model.phase == "loading"]
    pids = {pid for model in loading if model.listed for pid in model.place.pids}
    for server in state.servers.values():
        listed = sum(
            model.listed.device == "gpu" for model in server.models.values() if server.runners and model.listed
        )
        if server.runners and len(state.ownership.served[server.traits.address]) > listed:
            young = (pid for pid, since in server.runners.items() if state.now - since < LONGEST_RUNNER_S)
            pids.update(pid for pid in young if f"pid {pid}" in gpu.held)
    return loading, pids


def _measured_loads(state: State, gpu: GpuTracker) -> int:
    return sum(gpu.baselines.growth_of(f"pid {pid}", gpu.held, from_nothing=True) for pid in _loads(state, gpu)[1])
