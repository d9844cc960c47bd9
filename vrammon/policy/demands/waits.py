"""What a load that lacks room may still wait for, and how its request is told of that."""

from vrammon.policy.demands import plans
from vrammon.policy.gpus.tracker import RELEASE_S
from vrammon.policy.models import holdings
from vrammon.policy.room.fitting import Fit
from vrammon.policy.room.ledger import Ledger
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.model import ServerRecord
from vrammon.policy.state.store import State

SILENCE_S = 30.0  # A server that has stopped answering is waited for this long, since its models could then be evicted.
MOST_NAMED = 3


def why_more_may_come(state: State, demand: Demand, fit: Fit, waiting: Queue) -> Wait | None:
    """Returns what is worth waiting for when all the models that may be evicted are not enough."""
    for books in fit.ledgers:
        if books.gpu.awaits_release:
            return for_release()
        if waiting.is_claimed(books.gpu.id):
            return Wait(f"Waiting behind an earlier request, for {users_of(state, fit)}", is_for_others=True)
        if launches := _launches_on(state, books):
            reason = f"Waiting for {', '.join(launches)}, for which memory is reserved"
            if fit.need.bytes is None:
                reason += "; its own size is unknown, so it needs the whole GPU (see models[].needs)"
            return Wait(reason, is_for_others=True)
    if _may_be_in_flux(state, demand, fit):
        return Wait()
    if server := _just_fallen_silent(state, fit):
        return Wait(f"Waiting for {server.traits.name} to answer", is_for_others=True)
    return None


def for_release() -> Wait:
    return Wait("Waiting for the memory of a model that has just been unloaded")


def for_return(state: State, fit: Fit) -> Wait:
    for books in fit.ledgers:
        if leaving := plans.on_their_way(state, books.gpu, patiently=True):
            return plans.wait_for_unload(leaving[0])
    for books in fit.ledgers:
        for other in holdings.models_on(state, books.gpu):
            if other.attempt and other is not fit.model:
                return plans.wait_for_work(other)
    return Wait(f"Waiting behind an earlier request, for {users_of(state, fit)}", is_for_others=True)


def users_of(state: State, fit: Fit) -> str:
    names = []
    for books in fit.ledgers:
        holders, _ = state.ownership.holders_of(books.gpu.measure)
        names += _launches_on(state, books)
        names += [model.name for model in books.commitments]
        names += [holder.name for holder in holders[:MOST_NAMED]]
    return ", ".join(list(dict.fromkeys(names))[:MOST_NAMED]) or "other programs"


def _may_be_in_flux(state: State, demand: Demand, fit: Fit) -> bool:
    """Whether what looks like another program's memory may be that of a load which was never listed, and has ended."""
    gpus = [books.gpu for books in fit.ledgers]
    has_moved = any(state.now - gpu.steady_since < RELEASE_S and gpu.unexplained for gpu in gpus)
    if fit.need.bytes is None or not has_moved:
        return False
    demand.doubted_at = demand.doubted_at or state.now
    return state.now - demand.doubted_at < RELEASE_S  # A game may never hold still.


def _launches_on(state: State, books: Ledger) -> list[str]:
    """Returns the names of the launches that hold a reservation there, or have yet to take theirs."""
    names = []
    for name, outstanding in books.launches.items():
        reservation = state.reservations[name]
        if outstanding or (reservation.hold and reservation.bytes[books.gpu.id]):
            names.append(reservation.who)
    return list(dict.fromkeys(names))


def _just_fallen_silent(state: State, fit: Fit) -> ServerRecord | None:
    for books in fit.ledgers:
        for model in books.commitments:
            if model.server.up is False and state.now - model.server.answered_at < SILENCE_S:
                return model.server
    return None
