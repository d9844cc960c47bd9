"""The daemon's own unloads of idle models: at their `ttl`, to heal a spill, and to give a job its memory back."""

from vrammon.policy.demands import loading, plans
from vrammon.policy.demands.plans import Done, Evict, Plan, Victim
from vrammon.policy.models import rules
from vrammon.policy.models.verdicts import HEADROOM_BYTES
from vrammon.policy.room import ledger
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.reasons import ASKED_FOR, Waivers
from vrammon.policy.state.store import State
from vrammon.values.demands import UpkeepDemand
from vrammon.values.text import span_text

HEAL_AFTER_S = 60.0  # Room that has lasted this long is likely to be there for the next load.
BETWEEN_RENDERS_S = 120.0  # What is free this soon after a render is its next job's.


def patrol(state: State) -> None:
    awaited = {demand.kind.model for demand in state.demands.values() if isinstance(demand.kind, UpkeepDemand)}
    for model in state.models():
        if model.copy.has_spilled:
            _see_room_for_spill(state, model)
        if model.key not in awaited and _reason_to_unload(state, model):
            plans.make_own(state, UpkeepDemand(model.key), Waivers(min_idle=True, doubling=True))


def plan(state: State, demand: Demand, kind: UpkeepDemand) -> Plan:
    model = state.model(kind.model)
    if model is None or demand.outcomes:
        return Done()
    reason = _reason_to_unload(state, model)
    if reason is None:
        return Done()
    demand.reason = reason
    demand.because = reason
    return Evict([Victim(model, plans.main_gpu(model, state.gpus_of(model)))])


def _reason_to_unload(state: State, model: ModelRecord) -> str | None:
    copy = model.copy
    if not model.rule.ttl_s and not copy.has_spilled and not copy.is_borrowed:
        return None
    settings = state.settings.eviction
    is_here = model.listed and model.server.up and model.listed.device in ("gpu", "cpu")
    if not is_here or state.is_paused or rules.why_it_stays(state, model, ASKED_FOR):
        return None
    if settings.dry_run and model.history.rehearsed_at > model.usage.last_used:
        return None
    idle_s = state.now - model.usage.last_used
    if loading.is_overdrawn(state, model):
        return "it had borrowed the memory of the job that called it"
    copy.is_borrowed = False
    if (ttl_s := _ttl_of(model)) and idle_s >= ttl_s:
        return f"it was idle for its ttl of {span_text(ttl_s)}"
    has_fitted = copy.fits_since is not None and state.now - copy.fits_since >= HEAL_AFTER_S
    if settings.heal_spills and has_fitted and idle_s >= settings.min_idle_s:
        return "it was partly on the CPU, and now there is room for all of it"
    return None


def _ttl_of(model: ModelRecord) -> float | None:
    """A model that vrammon itself would bring back has no `ttl`."""
    is_restored = model.traits.needs_restore and not model.traits.gated
    return None if is_restored or model.rule.warm else model.rule.ttl_s


def _see_room_for_spill(state: State, model: ModelRecord) -> None:
    on_cpu = model.listed.on_cpu if model.listed else None
    gpus = state.gpus_named(model.place.gpus) or state.home_of(model.server)
    if not on_cpu or not gpus or any(gpu.free is None for gpu in gpus):
        return
    grantable = sum(ledger.ledger_of(state, gpu).grantable for gpu in gpus)
    is_between_renders = any(state.now - gpu.rendered_at < BETWEEN_RENDERS_S for gpu in gpus)
    if grantable >= on_cpu + HEADROOM_BYTES and not is_between_renders:
        model.copy.fits_since = model.copy.fits_since or state.now
    else:
        model.copy.fits_since = None
