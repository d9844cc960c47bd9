"""Opens an eviction, follows its account, and writes its one receipt."""

from msgspec import structs

from vrammon.policy import notifications
from vrammon.policy.actions import Emit, Progress
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models.rules import FRUITLESS
from vrammon.policy.state.accounts import Account
from vrammon.policy.state.records import Demand, Eviction, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import PressureDemand
from vrammon.values.reports import Event, Outcome
from vrammon.values.text import size_text

LOGGED = ("gpu", "server", "model", "outcome", "expected_bytes", "freed_bytes", "reason", "demanded_by")


def open_eviction(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> Eviction:
    assert model.listed
    draft, account, gpus = _draft(state, model, gpu, demand), None, set(model.place.gpus) & state.gpus.keys()
    if gpu:
        # Unified GPUs share the host's RAM, so one eviction may relieve them all.
        gpus |= {
            gpu.id,
            *(each.id for each in state.gpus.values() if each.measure.card.unified and gpu.measure.card.unified),
        }
        most = max(gpu.held.get(model.mark, 0), state.most_held([model], gpu))
        if isinstance(demand.kind, PressureDemand) and model.mark not in gpu.held and gpu.baselines.current:
            most = min(most, gpu.measure.pool - gpu.baselines.current.available)  # the growth since was another's
        account = Account(model.place, gpu.measure, most or gpu.measure.pool, state.by_pid(gpu))
        gpu.expect_pooling(gpu.measure)
    state.log("info", "evicting", gpu=draft.gpu, server=draft.server, model=draft.model, reason=draft.reason)
    state.do(Progress(demand.ticket, f"Unloading {described(model, gpu)}"))
    demand.outcomes[model.key] = None
    return Eviction(demand, draft, demand.because, state.now, gpus, account, model.listed)


def rehearse(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> None:
    draft = _draft(state, model, gpu, demand)
    words = f"Would have unloaded {_sized(model, draft.expected_bytes)} because {demand.because}"
    _record(state, structs.replace(draft, outcome="dry_run", message=f"{words}, but this is a dry run"))


def see_reading(state: State) -> None:
    for eviction in filter(None, (model.eviction for model in state.leaving.values())):
        if eviction.account and (gpu := state.gpus.get(eviction.receipt.gpu)):
            eviction.account.see_reading(gpu.measure)
            if gpu.pool and (freed := eviction.account.freed or 0) != eviction.pooled:
                gpu.pool.size, eviction.pooled = gpu.pool.size + freed - eviction.pooled, freed


def see_processes(state: State) -> None:
    for eviction in filter(None, (model.eviction for model in state.leaving.values())):
        if eviction.account and (gpu := state.gpus.get(eviction.receipt.gpu)):
            eviction.account.see_processes(state.by_pid(gpu), state.scanned_at)


def is_complete(state: State, eviction: Eviction) -> bool:
    gpu = state.gpus.get(eviction.receipt.gpu)
    return eviction.account is None or gpu is None or eviction.account.is_complete(gpu.measure)


def count(state: State, eviction: Eviction, *, fruitful: bool) -> None:
    gpu = state.gpus.get(eviction.receipt.gpu)
    if gpu and gpu.count_eviction(fruitful=fruitful):
        gpu.told.reasons.add(FRUITLESS)
        state.log("warning", "eviction is paused", gpu=gpu.id, reason=FRUITLESS.text)


def close_eviction(
    state: State, model: ModelRecord, eviction: Eviction, *, problem: str | None = None, came_back: bool = False
) -> Event:
    account, draft, asked = eviction.account, eviction.receipt, f"because {eviction.because}"
    freed = None if problem or account is None else account.freed
    outcome: Outcome = "failed" if problem else "freed" if account is None or account.had_effect else "no_effect"
    if outcome == "freed":
        message, progress = (
            f"Unloaded {_sized(model, freed)} {asked}",
            f"freed {size_text(freed)}" if freed else "has gone",
        )
    elif problem:
        message, progress = (
            f"Could not unload {model.name}, which was to go {asked}: {problem}",
            f"did not go: {problem}",
        )
    else:
        blind = "the GPU could not be read afterwards" if freed is None else None
        problem = "it was back at once" if came_back else blind
        message, progress = (
            f"Unloaded {model.name} {asked}, but {problem or 'that freed nothing'}",
            f"freed {size_text(freed)}",
        )
    receipt = structs.replace(
        draft,
        event="eviction_failed" if outcome == "failed" else "evicted",
        outcome=outcome,
        freed_bytes=freed,
        reason=f"{draft.reason}; {problem}" if problem else draft.reason,
        message=message,
    )
    _record(state, receipt)
    state.do(Progress(eviction.demand.ticket, f"{model.name} {progress}"))
    eviction.demand.outcomes[model.key] = "back" if came_back and outcome != "freed" else outcome
    if outcome == "freed" or (outcome == "no_effect" and not came_back and not eviction.overdue):
        count(state, eviction, fruitful=outcome == "freed")
    return receipt


def described(model: ModelRecord, gpu: GpuTracker | None) -> str:
    size = model.place.bytes_on(gpu.id) if gpu else model.place.size
    return f"{model.name} from {model.traits.name} ({'size unknown' if size is None else size_text(size)})"


def _sized(model: ModelRecord, size: int | None) -> str:
    return f"{model.name} ({size_text(size)})" if size else model.name


def _draft(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> Event:
    return structs.replace(
        notifications.event(state, "evicted", gpu, "", model.server, model.name),
        expected_bytes=model.place.bytes_on(gpu.id) if gpu else None,
        reason=demand.reason,
        demanded_by=demand.who,
    )


def _record(state: State, receipt: Event) -> None:
    text = "would evict" if receipt.outcome == "dry_run" else receipt.event
    fields = {name: getattr(receipt, name) for name in LOGGED}
    state.log("info" if receipt.outcome in ("freed", "dry_run") else "warning", text, **fields)
    state.do(Emit(receipt))
