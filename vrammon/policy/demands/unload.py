"""`unload`, a `ttl` and the healing of a spill demand that certain models go."""

from vrammon.policy import notifications
from vrammon.policy.actions import Progress
from vrammon.policy.demands import refusals
from vrammon.policy.demands.launch import DRY_RUN
from vrammon.policy.demands.plans import Evict, Plan, Queue, Wait, look, make_own, waiting_for
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import receipts, rules
from vrammon.policy.state.records import ASKED_FOR, Demand, ModelRecord, Waivers
from vrammon.policy.state.store import State
from vrammon.values.demands import UnloadDemand
from vrammon.values.launches import Answer
from vrammon.values.names import folded
from vrammon.values.text import GIB, size_text, span_text

HEAL_AFTER_S, BETWEEN_RENDERS_S = 60.0, 120.0
HEADROOM_BYTES = GIB  # what Ollama leaves free, and needs beside its layers


def plan(state: State, demand: Demand, kind: UnloadDemand, queue: Queue) -> Plan:
    if demand.ticket < 0:
        return _plan_own(state, demand)
    if demand.looked_at is None or demand.looking:
        return Wait() if demand.looking else look(state, demand, state.answering())
    if not demand.targets:
        if refusal := _choose_targets(state, demand, kind):
            return Answer(refusal=refusal, unknown_name=True)
        demand.reason = demand.because = "`vrammon unload` asked for it"
    models = [model for key in demand.targets if (model := state.model(key))]
    untried = [model for model in models if model.listed and model.server.up and model.key not in demand.outcomes]
    may_go = [model for model in untried if not rules.why_it_stays(state, model, demand.waivers)]
    if under_way := [model for model in models if model.eviction and not (model.eviction.overdue and may_go)]:
        return waiting_for(under_way[0])
    if may_go and state.settings.eviction.dry_run:
        for model in may_go:
            state.do(Progress(demand.ticket, f"Would unload {receipts.described(model, _gpu_of(state, model))}"))
            receipts.rehearse(state, model, _gpu_of(state, model), demand)
        return Answer(refusal=(DRY_RUN,))
    if may_go:
        return Evict([(may_go[0], _gpu_of(state, may_go[0]))])
    left = (model for model in models if model.listed and model.server.up)
    reasons = ((model, rules.why_it_stays(state, model, demand.waivers)) for model in left)
    staying = tuple(f"{model.name} stays: {reason.text if reason else 'it came back'}" for model, reason in reasons)
    staying += _out_of_reach(state, kind)
    gone = [model for model in models if not model.listed]
    lines = [f"Unloaded {model.name}." + _how_it_returns(state, model) for model in gone]
    return Answer(refusal=staying, lines=tuple(lines or ["Nothing is loaded."] * (not staying)))


def patrol(state: State) -> None:
    awaited = {key for demand in state.demands.values() for key in demand.targets}
    for model in state.models():
        if (model.rule.ttl_s or model.spilled) and model.key not in awaited and _own_reason(state, model):
            make_own(state, UnloadDemand(), Waivers(min_idle=True, doubling=True)).targets.append(model.key)


def see_reading(state: State) -> None:
    """A model that is split although there was room is so by its user's choice."""
    for model in state.models():
        if model.spilled is False or not model.listed or not (on_cpu := model.listed.on_cpu):
            continue
        gpus = [state.gpus[name] for name in model.place.gpus if name in state.gpus] or state.home_of(model.server)
        gpus = [gpu for gpu in gpus if not (model.place.on_cpu and gpu.measure.card.unified)]
        if not gpus or any(gpu.free is None or gpu.measure.at <= model.loaded_at for gpu in gpus):
            continue
        free = sum(gpu.free or 0 for gpu in gpus)
        if model.spilled is None:
            # One that is wholly on the CPU would have been given some layers, had there been any room at all.
            model.spilled = free < HEADROOM_BYTES + (0 if model.place.on_cpu else on_cpu)
            if model.spilled:
                share = on_cpu / (on_cpu + (0 if model.place.on_cpu else model.listed.size or 0))
                words = f"{model.name} did not fit on the {notifications.title_of(state, gpus[0])}, "
                words += f"so {share:.0%} of it ({size_text(on_cpu)}) runs on the CPU"
                notifications.announce(state, "spilled", gpus[0], words, model.server, model.name)
        # A render takes gigabytes near its end and gives them back, so what is free after one is its next job's.
        renders = any(state.now - gpu.rendered_at < BETWEEN_RENDERS_S for gpu in gpus)
        fits = free >= on_cpu + HEADROOM_BYTES and not renders
        model.fits_since = (model.fits_since or state.now) if fits else None


def _plan_own(state: State, demand: Demand) -> Plan:
    model = state.model(demand.targets[0])
    reason = _own_reason(state, model) if model and not demand.outcomes else None
    if not model or not reason:
        return None
    demand.reason = demand.because = reason
    return Evict([(model, _gpu_of(state, model))])


def _own_reason(state: State, model: ModelRecord) -> str | None:
    idle_s, ttl_s, settings = state.now - model.last_used, model.rule.ttl_s, state.settings.eviction
    is_here = model.listed and model.server.up and model.listed.device in ("gpu", "cpu")
    if not is_here or state.is_paused or rules.why_it_stays(state, model, ASKED_FOR):
        return None
    if settings.dry_run and model.rehearsed_at > model.last_used:
        return None
    # Without a gate to wake it, a stopped model would only be restored again.
    if ttl_s and idle_s >= ttl_s and (model.traits.gated or not model.traits.needs_restore):
        return f"it was idle for its ttl of {span_text(ttl_s)}"
    has_fitted = model.spilled and model.fits_since is not None and state.now - model.fits_since >= HEAL_AFTER_S
    if settings.heal_spills and has_fitted and idle_s >= settings.min_idle_s:
        return "it was partly on the CPU, and now there is room for all of it"
    return None


def _choose_targets(state: State, demand: Demand, kind: UnloadDemand) -> tuple[str, ...]:
    listed = [model for model in state.models() if model.listed and model.server.up]
    if refusal := notifications.unknown_names(state, kind.names):
        return refusal
    if unknown := [gpu for gpu in kind.gpus if gpu not in state.gpus]:
        return (f"There is no GPU {unknown[0]} here; there are: {', '.join(state.gpus) or 'none'}.",)
    if kind.names:
        listed = [model for model in listed if any(model.is_called(name) for name in kind.names)]
    elif not kind.gpus:
        listed = [model for model in listed if model.listed and model.listed.device in ("gpu", "cpu")]
    if kind.gpus:
        on_them = {model for gpu in kind.gpus for model in state.models_in(state.gpus[gpu])}
        listed = [model for model in listed if model in on_them]
    demand.targets = [model.key for model in listed]
    return ()


def _out_of_reach(state: State, kind: UnloadDemand) -> tuple[str, ...]:
    """What may have been meant too: models on an unknown GPU, and whatever a server that is down holds."""

    def is_meant(model: ModelRecord) -> bool:
        return not kind.names or any(model.is_called(name) for name in kind.names)

    unplaced = (model for model in filter(is_meant, state.unplaced()) if kind.gpus)
    lines = [refusals.on_no_gpu(model) for model in unplaced if rules.why_it_is_on_no_gpu(model) is rules.GPU_UNKNOWN]
    for server in (each for each in state.servers.values() if each.up is False):
        is_named = not kind.names or folded(server.traits.name) in map(folded, kind.names)
        if is_named or any(model.listed and is_meant(model) for model in server.models.values()):
            lines.append(f"{server.traits.name} is down: {server.cause}")
    return tuple(lines)


def _gpu_of(state: State, model: ModelRecord) -> GpuTracker | None:
    gpus = (gpu for gpu in state.gpus.values() if model.place in state.ownership.in_memory_of(gpu.measure))
    return max(gpus, key=lambda gpu: model.place.bytes_on(gpu.id) or 0, default=None)


def _how_it_returns(state: State, model: ModelRecord) -> str:
    if not model.stopped:
        return ""
    wait = span_text(state.settings.eviction.restore_after_s)
    return (
        " A request at its gate wakes it."
        if model.stopped.on_request
        else f" It is restored once there has been room for {wait}."
    )
