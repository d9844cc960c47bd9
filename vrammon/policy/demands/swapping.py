"""Which of the models in a load's way its server drops by itself, and which the gate must evict."""

from collections.abc import Sequence
from typing import NamedTuple

from vrammon.policy.gpus.tracker import RELEASE_S
from vrammon.policy.models import holdings, rules
from vrammon.policy.room import victims
from vrammon.policy.room.fitting import Fit
from vrammon.policy.room.ledger import Ledger
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest


class Swap(NamedTuple):
    dropped: list[ModelRecord]  # Their server unloads them.
    evicted: list[ModelRecord]  # The gate unloads them.
    is_unattended: bool = False  # The server itself waits for them to finish, and for their memory.

    @property
    def outgoing(self) -> list[ModelRecord]:
        return [*self.evicted, *self.dropped]


def expect(state: State, demand: Demand, fit: Fit) -> Swap:
    """Returns the models that must leave for this load however much room there is."""
    server = fit.model.server
    replaced = server.find(fit.load.replaces) if fit.load.replaces else None
    dropped = [replaced] if replaced and replaced is not fit.model and _takes_a_place(replaced) else []
    others = [model for model in server.models.values() if _takes_a_place(model) and model not in (fit.model, replaced)]
    excess = 0 if fit.load.max_models is None else len(others) + 1 - fit.load.max_models
    if excess <= 0:
        return _as_learnt(state, demand, Swap(dropped, []))

    # The server knows no pins or priorities, so the gate unloads first if the user would choose otherwise.
    by_server = sorted(others, key=lambda model: model.usage.last_used)[:excess]
    movable = [model for model in others if _may_be_evicted(state, demand, model)]
    by_user = sorted(movable, key=lambda model: rules.eviction_order(model, None))[:excess]
    if len(by_user) == excess and set(by_user) != set(by_server):
        return _as_learnt(state, demand, Swap(dropped, by_user))
    return _as_learnt(state, demand, Swap([*dropped, *by_server], []))


def is_left_to_server(state: State, fit: Fit, outgoing: Sequence[ModelRecord], waiting: Queue) -> bool:
    """Whether only the server's own models are in the way, and it will swap them as well as the gate would.

    The gate then forwards at once, and is no slower than no gate.
    """
    server = fit.model.server
    if server.traits.drops != "memory" or server.keeps_models:
        return False
    if any(model.server is not server or model.eviction or model.copy.hangs for model in outgoing):
        return False
    if any(_may_free_too_little(server, books, outgoing) for books in fit.ledgers):
        return False
    own = [model for model in server.models.values() if model is fit.model or _takes_a_place(model)]
    if len({model.rule.priority for model in own}) > 1:
        return False
    if any(rules.is_pinned(state, model) for model in own if model is not fit.model):
        return False
    return not any(_is_spoken_for(state, server, books, waiting) for books in fit.ledgers)


def rival_load(fit: Fit, dropped: Sequence[ModelRecord]) -> ModelRecord | None:
    """Returns a load of the same server that has taken so little yet that the server could begin this one beside it."""
    if fit.need.bytes is None:
        return None
    room = sum(fit.room(dropped, later=True).values())
    for model in fit.model.server.models.values():
        if model.attempt and model.phase == "loading" and model is not fit.model and not fit.fits_now(()):
            taken = sum(model.attempt.tally.peak.values())
            if room - taken >= fit.need.bytes:
                return model
    return None


def is_own(demand: Demand, model: ModelRecord) -> bool:
    """Whether the model belongs to the server that the request is for, and that server swaps its own models."""
    is_same_server = isinstance(demand.kind, GateRequest) and demand.kind.server == model.traits.address
    if not is_same_server:
        return False
    if model.traits.drops == "count":
        return bool(demand.load and (demand.load.max_models == 1 or demand.load.replaces == model.name))
    return model.traits.drops != "never"


def _takes_a_place(model: ModelRecord) -> bool:
    return model.phase in ("loading", "resident")


def _may_be_evicted(state: State, demand: Demand, model: ModelRecord) -> bool:
    reason = victims.why_it_stays(state, demand, model)
    return reason is None or reason.passing


def _as_learnt(state: State, demand: Demand, swap: Swap) -> Swap:
    """The gate does the unloading for a server that has once failed to drop its models."""
    evicted = [model for model in swap.dropped if model.server.keeps_models and _may_be_evicted(state, demand, model)]
    return Swap([model for model in swap.dropped if model not in evicted], [*swap.evicted, *evicted])


def _is_spoken_for(state: State, server: ServerRecord, books: Ledger, waiting: Queue) -> bool:
    """Whether memory there is promised to others, or on its way back from them. The server sees only what is free."""
    if waiting.is_claimed(books.gpu.id) or any(books.launches.values()):
        return True
    for other in state.servers.values():
        if other is not server and books.gpu.awaits_release and state.now - other.departed_at < RELEASE_S:
            return True
    models = holdings.models_on(state, books.gpu)
    return any(model.eviction or (model.attempt and model.server is not server) for model in models)


def _may_free_too_little(server: ServerRecord, books: Ledger, outgoing: Sequence[ModelRecord]) -> bool:
    """Whether the swap may free less than expected, so that another server's models would have to go too."""
    has_neighbours = any(model.server is not server for model in books.commitments)
    # A neighbour's load may have taken the memory that is still expected back.
    is_uncertain = books.gpu.pending_release > 0 or not books.unsized.isdisjoint(outgoing)
    return has_neighbours and is_uncertain
