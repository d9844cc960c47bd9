"""`vrammon unload` demands that certain models be unloaded."""

from vrammon.policy import notifications
from vrammon.policy.actions import Progress
from vrammon.policy.demands import plans, refusals
from vrammon.policy.demands.plans import DRY_RUN, Evict, Plan, Victim
from vrammon.policy.models import receipts, rules
from vrammon.policy.room import victims
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import UnloadDemand
from vrammon.values.launches import Answer
from vrammon.values.names import folded
from vrammon.values.text import span_text


def plan(state: State, demand: Demand, kind: UnloadDemand) -> Plan:
    if not demand.observation.count or demand.observation.is_running:
        return plans.observe(state, demand, state.answering())
    if not demand.targets:
        if refusal := _unknown_names(state, kind):
            return Answer(refusal=refusal, unknown_name=True)
        demand.targets = [model.key for model in _targets(state, kind)]
        if not state.settings.eviction.dry_run:
            # One that is out already would otherwise take the room that this command makes.
            absent = {model.key for model in _absent_warm_models(state, kind)}
            demand.targets += sorted(absent)
            state.kept_cold |= absent
        demand.reason = "`vrammon unload` asked for it"
        demand.because = demand.reason
    models = [model for key in demand.targets if (model := state.model(key))]
    movable = [model for model in models if model.listed and not victims.why_it_stays(state, demand, model)]
    for model in models:
        # One that ignores its unload does not hold up the others.
        if model.eviction and not (model.eviction.overdue and movable):
            wait = plans.wait_for_unload(model)
            return wait if wait.is_for_others else Wait()
    if not movable:
        return _answer(state, demand, kind, models)
    if state.settings.eviction.dry_run:
        return _rehearse(state, demand, movable)
    if movable[0].rule.warm:
        state.kept_cold |= {movable[0].key}
    return Evict([Victim(movable[0], plans.main_gpu(movable[0], state.gpus_of(movable[0])))])


def _unknown_names(state: State, kind: UnloadDemand) -> tuple[str, ...]:
    for gpu in kind.gpus:
        if gpu not in state.gpus:
            return (f"There is no GPU {gpu} here; there are: {', '.join(state.gpus) or 'none'}.",)
    warm = _absent_warm_models(state, kind)
    names = [name for name in kind.names if not any(_is_warmed_as(model, name) for model in warm)]
    return notifications.unknown_names(state, names, loaded_only=True)


def _absent_warm_models(state: State, kind: UnloadDemand) -> list[ModelRecord]:
    models = [model for model in state.models() if model.rule.warm and model.phase in ("gone", "stopped")]
    if kind.names:
        models = [model for model in models if any(_is_warmed_as(model, name) for name in kind.names)]
    if kind.gpus:
        models = [model for model in models if not model.place.gpus or model.place.gpus.keys() & set(kind.gpus)]
    return models


def _is_warmed_as(model: ModelRecord, name: str) -> bool:
    """A model that is not loaded has no list of aliases, but its warm names are known to stand for it."""
    aliases = [alias for alias, warming in model.server.warming.items() if warming.model == model.name]
    return model.is_called(name) or folded(name) in map(folded, aliases)


def _targets(state: State, kind: UnloadDemand) -> list[ModelRecord]:
    models = [model for model in state.models() if model.listed and model.server.up and _is_meant(model, kind)]
    if kind.gpus:
        on_them = {model for gpu in state.gpus_named(kind.gpus) for model in state.models_in(gpu)}
        return [model for model in models if model in on_them]
    if kind.names:
        return models
    return [model for model in models if model.listed and model.listed.device in ("gpu", "cpu")]


def _is_meant(model: ModelRecord, kind: UnloadDemand) -> bool:
    return not kind.names or any(map(model.is_called, kind.names))


def _rehearse(state: State, demand: Demand, models: list[ModelRecord]) -> Answer:
    for model in models:
        gpu = plans.main_gpu(model, state.gpus_of(model))
        state.do(Progress(demand.ticket, f"Would unload {receipts.described(model, gpu)}"))
        receipts.rehearse(state, model, gpu, demand)
    return Answer(refusal=(DRY_RUN,))


def _answer(state: State, demand: Demand, kind: UnloadDemand, models: list[ModelRecord]) -> Answer:
    lines = []
    staying = []
    for model in models:
        if not model.listed:
            was_absent = model.rule.warm and model.history.evicted_at < demand.made_at
            news = f"{model.name} is not loaded." if was_absent else f"Unloaded {model.name}."
            lines.append(news + _how_it_returns(state, model))
        elif model.server.up:
            reason = rules.why_it_stays(state, model, demand.waivers)
            staying.append(f"{model.name} stays: {reason.text if reason else 'it came back'}")
    staying += _out_of_reach(state, kind)
    if not lines and not staying:
        lines.append("Nothing is loaded.")
    return Answer(refusal=tuple(staying), lines=tuple(lines))


def _out_of_reach(state: State, kind: UnloadDemand) -> list[str]:
    """Names what may have been meant too: models on an unknown GPU, and whatever a server that is down holds."""
    lines = []
    for model in state.unplaced() if kind.gpus else ():
        if _is_meant(model, kind) and rules.why_it_is_on_no_gpu(model) is rules.GPU_UNKNOWN:
            lines.append(refusals.on_no_gpu(model))
    for server in state.servers.values():
        is_named = not kind.names or folded(server.traits.name) in map(folded, kind.names)
        holds_one = any(model.listed and _is_meant(model, kind) for model in server.models.values())
        if server.up is False and (is_named or holds_one):
            lines.append(f"{server.traits.name} is down: {server.cause}")
    return lines


def _how_it_returns(state: State, model: ModelRecord) -> str:
    if model.stopped is None:
        return " It is not kept warm until it is next used or loaded." if model.rule.warm else ""
    if model.stopped.on_request:
        return f" A request at its gate {'starts' if model.traits.is_service else 'wakes'} it."
    return f" It is restored once there has been room for {span_text(state.settings.eviction.restore_after_s)}."
