"""Opens an eviction's account, feeds it, and writes the eviction's one receipt."""

from collections.abc import Iterator

from msgspec import structs

from vrammon.policy import notifications
from vrammon.policy.actions import Emit, Progress
from vrammon.policy.gpus.tracker import RELEASE_S, GpuTracker
from vrammon.policy.models.rules import FRUITLESS
from vrammon.policy.state.accounts import NOISE_BYTES, Account
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import Eviction, ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import PressureDemand
from vrammon.values.messages import receipt_headline
from vrammon.values.reports import Event, Outcome
from vrammon.values.text import size_text

LOGGED = ("gpu", "server", "model", "outcome", "expected_bytes", "freed_bytes", "reason", "demanded_by")


def open_eviction(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> Eviction:
    assert model.listed
    draft = _draft(state, model, gpu, demand)
    gpus = set(model.place.gpus) & state.gpus.keys()
    account = None
    if gpu:
        gpus.add(gpu.id)
        if gpu.measure.card.unified:
            # Unified GPUs share the host's RAM, so one eviction may relieve them all.
            gpus.update(each.id for each in state.gpus.values() if each.measure.card.unified)
        account = Account(model.place, gpu.measure, _most_it_can_free(state, model, gpu, demand), state.by_pid(gpu))
        gpu.expect_pooling(gpu.measure)
    state.log("info", "evicting", gpu=draft.gpu, server=draft.server, model=draft.model, reason=draft.reason)
    state.do(Progress(demand.ticket, f"Unloading {described(model, gpu)}"))
    demand.outcomes[model.key] = None
    demand.evicted.append(model.name)
    return Eviction(demand, draft, demand.because, state.now, gpus, account, model.listed)


def rehearse(state: State, model: ModelRecord, gpu: GpuTracker | None, demand: Demand) -> None:
    """Writes the receipt of an eviction that a dry run leaves out."""
    draft = _draft(state, model, gpu, demand)
    sized = _sized(model.name, draft.expected_bytes)
    message = f"Would have unloaded {sized} because {demand.because}, but this is a dry run"
    _record(state, structs.replace(draft, outcome="dry_run", message=message))


def record_unconfirmed(state: State, draft: Event, why: str) -> None:
    """Writes the receipt of an unload whose effect nobody saw."""
    message = f"Asked {draft.server} to unload {draft.model}, but {why}, so the effect is unknown"
    _record(state, structs.replace(draft, outcome="no_effect", reason=f"{draft.reason}; {why}", message=message))


def see_reading(state: State) -> None:
    for eviction, account, gpu in _open_accounts(state):
        account.see_reading(gpu.measure)
        if gpu.pool:
            freed = account.freed or 0
            gpu.pool.size += freed - eviction.pooled
            eviction.pooled = freed


def see_processes(state: State) -> None:
    for _, account, gpu in _open_accounts(state):
        account.see_processes(state.by_pid(gpu), state.scanned_at)


def is_complete(state: State, eviction: Eviction) -> bool:
    gpu = state.gpus.get(eviction.receipt.gpu)
    return eviction.account is None or gpu is None or eviction.account.is_complete(gpu.measure)


def count(state: State, eviction: Eviction, *, fruitful: bool) -> None:
    """Counts the eviction on its GPU, which stops evicting after too many that free nothing."""
    gpu = state.gpus.get(eviction.receipt.gpu)
    if gpu and gpu.count_eviction(fruitful=fruitful):
        gpu.told.reasons.add(FRUITLESS)
        state.log("warning", "eviction is paused", gpu=gpu.id, reason=FRUITLESS.text)


def close_eviction(
    state: State, model: ModelRecord, eviction: Eviction, *, problem: str | None = None, came_back: bool = False
) -> Event:
    """Writes the receipt. `problem` is why the model is still loaded."""
    account = eviction.account
    if problem:
        receipt = _failed(model, eviction, problem)
        progress = f"was not unloaded: {problem}"
    elif account is None or account.was_released:
        receipt = _freed(model, eviction, is_final=not came_back and _has_stopped_falling(state, eviction))
        progress = receipt_headline(receipt) if receipt.freed_bytes else "is unloaded"
    else:
        receipt = _without_effect(model, eviction, account.freed, came_back=came_back)
        progress = f"freed {size_text(account.freed)}"
    _record(state, receipt)
    state.do(Progress(eviction.demand.ticket, f"{model.name} {progress}"))

    was_freed = receipt.outcome == "freed"
    if (problem or (came_back and not was_freed)) and model.name in eviction.demand.evicted:
        eviction.demand.evicted.remove(model.name)  # It is still there, so no room was made.
    eviction.demand.outcomes[model.key] = "back" if came_back and not was_freed else receipt.outcome
    # One that was overdue has been counted already.
    if was_freed or (receipt.outcome == "no_effect" and not came_back and not eviction.overdue):
        count(state, eviction, fruitful=was_freed)
    return receipt


def described(model: ModelRecord, gpu: GpuTracker | None) -> str:
    size = model.place.bytes_on(gpu.id) if gpu else model.place.size
    return f"{model.name} from {model.traits.name} ({'size unknown' if size is None else size_text(size)})"


def _most_it_can_free(state: State, model: ModelRecord, gpu: GpuTracker, demand: Demand) -> int:
    most = max(gpu.held.get(model.mark, 0), state.most_held([model], gpu))
    if isinstance(demand.kind, PressureDemand) and model.mark not in gpu.held and gpu.baselines.current:
        # What has been taken since the baseline is another program's.
        most = min(most, gpu.measure.pool - gpu.baselines.current.available)
    return most or gpu.measure.pool


def _open_accounts(state: State) -> Iterator[tuple[Eviction, Account, GpuTracker]]:
    for model in state.leaving.values():
        eviction = model.eviction
        if eviction and eviction.account and (gpu := state.gpus.get(eviction.receipt.gpu)):
            yield eviction, eviction.account, gpu


def _has_stopped_falling(state: State, eviction: Eviction) -> bool:
    """Whether the driver has had time to show all that was freed. It has not if the daemon stops in the middle."""
    if eviction.delisted_at is not None and state.now >= eviction.delisted_at + state.settings.eviction.settle_s:
        return True
    return eviction.account is not None and state.now - eviction.account.fell_at >= RELEASE_S


def _freed(model: ModelRecord, eviction: Eviction, *, is_final: bool) -> Event:
    account = eviction.account
    freed = account.released if account else None
    unloaded = f"Unloaded {model.name} because {eviction.because}"
    if account and is_final and account.is_short:
        message = f"{unloaded}, but that freed {size_text(freed)} of {size_text(account.expected)}"
        return structs.replace(_receipt(eviction, "freed", message, freed), short=True)
    if account and account.may_be_masked and account.own_fall:
        message = f"{unloaded}. It gave up {size_text(account.own_fall)}, of which {size_text(freed)} showed as free"
    elif account and account.may_be_masked:
        message = f"{unloaded}. That freed at least {size_text(freed)}, while another program took memory"
    else:
        message = f"Unloaded {_sized(model.name, freed)} because {eviction.because}"
    return _receipt(eviction, "freed", message, freed)


def _without_effect(model: ModelRecord, eviction: Eviction, freed: int | None, *, came_back: bool) -> Event:
    problem = None
    if came_back:
        problem = "it was loaded again at once"
    elif freed is None:
        problem = "the GPU could not be read afterwards"
    unloaded = f"Unloaded {model.name} because {eviction.because}"
    account = eviction.account
    if problem is None and account and account.may_be_masked and account.own_fall >= NOISE_BYTES:
        message = f"{unloaded}. It gave up {size_text(account.own_fall)}, but none of that showed as free"
    else:
        message = f"{unloaded}, but {problem or 'that freed nothing'}"
    return _receipt(eviction, "no_effect", message, freed, problem)


def _failed(model: ModelRecord, eviction: Eviction, problem: str) -> Event:
    message = f"Could not unload {model.name}, which was to be evicted because {eviction.because}: {problem}"
    return _receipt(eviction, "failed", message, None, problem)


def _receipt(
    eviction: Eviction, outcome: Outcome, message: str, freed: int | None, problem: str | None = None
) -> Event:
    draft = eviction.receipt
    return structs.replace(
        draft,
        event="eviction_failed" if outcome == "failed" else "evicted",
        outcome=outcome,
        freed_bytes=freed,
        reason=f"{draft.reason}; {problem}" if problem else draft.reason,
        message=message,
    )


def _sized(name: str, size: int | None) -> str:
    return f"{name} ({size_text(size)})" if size else name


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
