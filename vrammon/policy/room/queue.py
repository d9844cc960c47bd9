"""The order in which waiting demands are served, and what the earlier ones keep from the later ones."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.models import sizes
from vrammon.policy.room.ledger import Ledger, ledger_of
from vrammon.policy.state.demand import COUNTDOWN, Demand, KeptPlace, Wait
from vrammon.policy.state.model import ModelRecord, RunningRequest, ServerRecord
from vrammon.policy.state.store import State
from vrammon.settings.entries import ModelRule
from vrammon.values.demands import GateRequest
from vrammon.values.models import Key, OwnCall
from vrammon.values.names import folded
from vrammon.values.text import span_text

KEPT_PLACE_S = 5.0  # Clients that time out retry within this time.
SHORTEST_LINGER_S = 2.0  # A client's next request often follows within this time.
LINGER_LOADS = 2  # A swap costs a load of the newcomer and a load of the model that it displaced.


class Claim(NamedTuple):
    """The room that a waiting demand is making."""

    bytes: Mapping[str, int]  # By GPU.
    victims: Collection[ModelRecord]


class Queue:
    """One pass over the waiting demands, in the order of service."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._claims: list[Claim] = []
        self._ledgers: dict[str, Ledger] = {}  # They hold until a demand changes the state.
        # The first request that waits for room for each model, and why it waits.
        self.awaited: dict[Key, tuple[Demand, Wait]] = {}
        self.launches: list[tuple[str, set[str]]] = []  # Each launch that waits for others to end, with its GPUs.

    def claim(self, sizes: Mapping[str, int], victims: Collection[ModelRecord] = ()) -> None:
        self._claims.append(Claim(sizes, victims))

    def forget_ledgers(self) -> None:
        self._ledgers.clear()

    def is_claimed(self, gpu: str) -> bool:
        return any(gpu in claim.bytes for claim in self._claims)

    def ledger(self, gpu: GpuTracker) -> Ledger:
        """Returns the GPU's ledger, less what the earlier demands have claimed."""
        if gpu.id not in self._ledgers:
            self._ledgers[gpu.id] = ledger_of(self._state, gpu)
        ledger = self._ledgers[gpu.id].copy()
        for claim in self._claims:
            left = ledger.grantable + ledger.returning + ledger.freed_by(claim.victims) - claim.bytes.get(gpu.id, 0)
            # What is free now and not needed once the victims have gone may be granted to a later demand.
            ledger.grantable = min(ledger.grantable, left)
            ledger.returning = left - ledger.grantable
            for model in claim.victims:
                ledger.commitments.pop(model, None)
        return ledger


def in_order(state: State) -> list[Demand]:
    """Returns the waiting demands: a job's own calls, then the highest priority, then the oldest."""

    def rank(demand: Demand) -> tuple[bool, bool, float, float]:
        is_own_call = bool(lending_job(state, demand) or lending_launch(state, demand))
        priority = float("inf") if has_aged(state, demand) else rule_of(state, demand).priority
        # Whoever has begun to evict finishes first, or else its victim's own requests would take the room back.
        return not is_own_call, not demand.outcomes, -priority, demand.since

    return sorted(state.demands.values(), key=rank)


def rule_of(state: State, demand: Demand) -> ModelRule:
    """Returns the rule of the model that a request at a gate asks for. Any other demand has the defaults."""
    if not isinstance(demand.kind, GateRequest):
        return state.rule_for(())
    if load := demand.load:
        return state.rule_for((load.model, *load.aliases, demand.kind.use.model))
    server = state.servers.get(demand.kind.server)
    model = server.find(demand.kind.use.model) if server else None
    return model.rule if model else state.rule_for([demand.kind.use.model])


def has_aged(state: State, demand: Demand) -> bool:
    """Whether it has waited so long that priority no longer counts against it, so that nothing starves."""
    return state.now - demand.since >= state.settings.eviction.max_wait_s / 2


def why_not_due(state: State, demand: Demand, model: ModelRecord, *, lingers: bool) -> str | None:
    """Returns why a model in a request's way keeps the GPU for now, or None if it must give way."""
    settings = state.settings.eviction
    priority = rule_of(state, demand).priority
    if priority > model.rule.priority or model.copy.hangs:
        return None
    if priority < model.rule.priority and not has_aged(state, demand):
        if is_idle_for(state, model, settings.priority_idle_s):
            return None
        idle = span_text(settings.priority_idle_s)
        return f"Waiting for {model.name}, which has a higher priority, to be idle for {idle}"
    linger_s = _linger_s(state, model) if lingers else 0.0
    if is_idle_for(state, model, linger_s) or has_had_turn(state, model):
        return None
    if model.usage.turn_from is None:
        return f"Waiting for {model.name} to load"
    ends_at = model.usage.turn_from + settings.turn_s
    if is_idle_for(state, model, 0.0):
        ends_at = min(ends_at, model.usage.last_used + linger_s)
    return f"Waiting for {model.name}, which has the GPU{COUNTDOWN}{span_text(math.ceil(ends_at - state.now))}"


def is_idle_for(state: State, model: ModelRecord, seconds: float) -> bool:
    is_idle = model.phase == "resident" and not model.is_busy and not model.attempt
    return is_idle and state.now - model.usage.last_used >= seconds


def has_had_turn(state: State, model: ModelRecord) -> bool:
    turn_from = model.usage.turn_from
    return turn_from is not None and state.now - turn_from >= state.settings.eviction.turn_s


def closer_of(state: State, model: ModelRecord, asker: Demand) -> str | None:
    """Returns the name of whoever the model is giving way to, if it takes no new request."""
    for demand in state.demands.values():
        if demand is not asker and model.key in demand.closes:
            return demand.who
    for place in state.kept_places.values():
        if model.key in place.closes:
            return place.who
    for loading in state.loading.values():
        if model.listed and loading is not model and _is_swapped_for(state, model, loading):
            return loading.name
    return None


def keep_place_of_forwarded(state: State, request: RunningRequest) -> None:
    """Keeps the place of a request that its client gave up while its server was waiting to swap for it."""
    attempt = request.attempt
    if attempt is None or state.now - attempt.began_at < KEPT_PLACE_S or request.models[0].phase != "loading":
        return
    loading = request.models[0]
    busy = (model for model in loading.server.models.values() if model is not loading and model.is_busy)
    if closes := frozenset(model.key for model in busy if _is_swapped_for(state, model, loading)):
        request.demand.closes = closes
        request.demand.waiting_for = "Waiting for its server to swap"
        keep_place(state, request.demand)


def keep_place(state: State, demand: Demand) -> None:
    """Keeps the place of a request whose client has hung up, since clients that time out retry."""
    request = demand.kind
    if not isinstance(request, GateRequest) or request.purpose != "request" or not demand.waiting_for:
        return
    place = KeptPlace(demand.since, state.now + KEPT_PLACE_S, demand.who or "", demand.closes)
    # A client may have sent several requests at once. Its first retry takes the best of their places.
    if other := state.kept_places.get(_identity(request)):
        place = place._replace(since=min(place.since, other.since), closes=place.closes | other.closes)
    state.kept_places[_identity(request)] = place


def take_kept_place(state: State, demand: Demand) -> None:
    if isinstance(demand.kind, GateRequest) and (place := state.kept_places.pop(_identity(demand.kind), None)):
        demand.since = place.since
        demand.closes = place.closes


def drop_kept_places(state: State) -> None:
    state.kept_places = {key: place for key, place in state.kept_places.items() if state.now < place.until}


def lending_job(state: State, demand: Demand) -> ModelRecord | None:
    """Returns the running job whose workflow names this request's gate, and no other model there."""
    if not isinstance(demand.kind, GateRequest) or demand.kind.server not in state.servers:
        return None
    server = state.servers[demand.kind.server]
    for other in state.servers.values():
        jobs = other.models.values() if other.traits.queues_jobs and other is not server else ()
        for model in jobs:
            if any(_is_call(call, server, demand.kind.use.model) for call in _calls_of(model)):
                return model
    return None


def lending_launch(state: State, demand: Demand) -> str | None:
    """Returns the reservation of the command that sent this request."""
    if not isinstance(demand.kind, GateRequest):
        return None
    for reservation in state.reservations.values():
        if demand.caller in reservation.commands:
            return reservation.id
    return None


def _is_call(call: OwnCall, server: ServerRecord, model: str) -> bool:
    if call.port not in server.traits.gate_ports:
        return False
    if not call.model or server.traits.one_model:
        return True
    # The request's name has been normalised by its server's file, which may add a tag or drop a prefix.
    return folded(call.model).removesuffix(":latest").endswith(folded(model).removesuffix(":latest"))


def _calls_of(job: ModelRecord) -> frozenset[OwnCall]:
    """Returns the calls that the job's workflows may make, as its gate saw them or as its server lists them."""
    at_gate = job.attempt.calls if job.attempt else frozenset()
    return at_gate | job.listed.calls if job.listed else at_gate


def _is_swapped_for(state: State, model: ModelRecord, loading: ModelRecord) -> bool:
    """Whether the server is waiting to drop the model for this load, which it does only between its requests."""
    attempt = loading.attempt
    if attempt is None or loading.server is not model.server:
        return False
    if model.key in attempt.promise.displaces:
        # A server that swaps by memory lets answers end first, so its model may finish its turn.
        return model.traits.drops != "memory" or has_had_turn(state, model)
    # It may also swap for reasons of its own, which shows in a load that does not begin.
    has_begun = loading.listed is not None or attempt.progressed_at > attempt.began_at
    is_late = state.now - attempt.began_at >= state.settings.eviction.turn_s
    return model.traits.drops != "never" and is_late and not has_begun and has_had_turn(state, model)


def _identity(request: GateRequest) -> tuple[str, str, str | None]:
    return request.server, request.use.model, request.client


def _linger_s(state: State, model: ModelRecord) -> float:
    """Returns how long an idle model keeps the GPU, in case its client's next request follows."""
    settings = state.settings.eviction
    load_s = sizes.load_time(state, model)
    if state.settings.sets_min_idle or load_s is None:
        return settings.min_idle_s
    return min(settings.min_idle_s, max(SHORTEST_LINGER_S, LINGER_LOADS * load_s))
