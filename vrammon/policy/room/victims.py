"""The one victim chooser: which models may be evicted for a demand, and the fewest that make the room."""

from collections.abc import Callable, Collection, Iterable, Sequence

from vrammon.policy.models import rules
from vrammon.policy.room.ledger import Ledger
from vrammon.policy.state.demand import Demand
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.reasons import Reason
from vrammon.policy.state.store import State

CAME_BACK = Reason("it was unloaded once, and came back")
SILENT = Reason("its server does not answer")


def why_it_stays(state: State, demand: Demand, model: ModelRecord) -> Reason | None:
    """Returns why this demand may not evict the model now."""
    if model.server.up is False:
        return SILENT
    reason = rules.why_it_stays(state, model, demand.waivers)
    if model.key in demand.outcomes and not model.eviction and (reason is None or reason.passing):
        return CAME_BACK
    return reason


def candidates(
    state: State, demand: Demand, ledgers: Iterable[Ledger], is_worth_waiting_for: Callable[[ModelRecord], bool]
) -> list[ModelRecord]:
    """Returns the models that the demand may evict, now or after a wait, in the order of eviction."""
    sizes: dict[ModelRecord, int] = {}
    for ledger in ledgers:
        for model in ledger.commitments:
            reason = why_it_stays(state, demand, model)
            if reason is None or (reason.passing and is_worth_waiting_for(model)):
                sizes[model] = sizes.get(model, 0) + ledger.freed_by([model])
    return sorted(sizes, key=lambda model: rules.eviction_order(model, sizes[model]))


def choose(
    in_order: Sequence[ModelRecord], fits: Callable[[Collection[ModelRecord]], bool]
) -> list[ModelRecord] | None:
    """Returns the first models whose eviction makes `fits` true, or None if all of them would not."""
    victims: list[ModelRecord] = []
    for model in in_order:
        if fits(victims):
            break
        victims.append(model)
    if not fits(victims):
        return None
    # A later, larger victim may have made an earlier one needless. The dearest get the first chance to stay.
    for model in victims[-2::-1]:
        others = [other for other in victims if other is not model]
        if fits(others):
            victims = others
    return victims
