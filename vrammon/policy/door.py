"""The one way in. `step` takes in what was seen, serves the demands, and says what to do."""

from msgspec import structs

from vrammon.policy import (
    continuity,
    demands,
    events,
    launches,
    life,
    orders,
    refusals,
    removals,
    reservations,
    restoring,
    rules,
    schedule,
    shortage,
    sights,
    telling,
    turns,
    visits,
)
from vrammon.policy.actions import Action, Conclude, Emit, Unload
from vrammon.policy.demands import Evict, Plan, Queue, Wait
from vrammon.policy.records import Demand
from vrammon.policy.state import State
from vrammon.policy.view import View, view_of
from vrammon.values.launches import Answer, Request
from vrammon.values.text import span_text
from vrammon.values.wishes import Glance, Relief, Removal, Visit


class Policy:
    def __init__(self, now: float) -> None:
        self._state = State(now)

    def step(self, event: events.Event) -> list[Action]:
        state = self._state
        state.now, state.actions = max(state.now, event.at), []
        orders.end_pins(state)
        _take_in(state, event)
        life.pass_time(state)
        if state.demands:
            _serve_demands(state)
        schedule.plan_ahead(state)
        is_binding = any(isinstance(action, Unload | Conclude) for action in state.actions)
        if is_binding or isinstance(event, events.Patrol | events.Stopping):
            continuity.save(state)
        return state.actions

    def view(self) -> View:
        return view_of(self._state)


def _take_in(state: State, event: events.Event) -> None:
    match event:
        case events.GpusRead():
            sights.gpus_read(state, event)
        case events.Patrol():
            telling.patrol(state)
            shortage.patrol(state)
            removals.patrol(state)
            restoring.patrol(state)
        case events.ModelsListed() if event.server in state.servers:
            sights.models_listed(state, event)
        case events.ProcessesScanned():
            sights.processes_scanned(state, event)

        case events.DemandMade():
            _make_demand(state, event)
        case events.Looked() if demand := state.demands.get(event.ticket):
            demands.looked(state, demand)
        case events.Examined() if demand := state.demands.get(event.ticket):
            demand.examined, demand.load, demand.doubt = True, event.load, event.error
            demand.who = event.load.model if event.load else demand.who
        case events.LoadFailed() if demand := state.in_flight.get(event.ticket):
            visits.load_failed(state, demand, may_retry=event.may_retry)
        case events.DemandEnded() if demand := state.in_flight.pop(event.ticket, None):
            visits.ended(state, demand)
        case events.DemandEnded():
            state.demands.pop(event.ticket, None)

        case events.BusyAnswered() if model := state.model(event.key):
            demands.busy_answered(state, model, event.busy, event.error)
        case events.UnloadAnswered() if model := state.model(event.key):
            life.unload_answered(state, model, event.error, timed_out=event.timed_out)
        case events.RestoreAnswered() if model := state.model(event.key):
            restoring.answered(state, model, event.error)

        case events.Ordered():
            state.do(Conclude(event.ticket, orders.carry_out(state, event.order, event.caller)))
        case events.CommandsEnded():
            reservations.end_with(state, event.commands)
        case events.Configured():
            continuity.configure(state, event.settings, event.servers)
        case events.Resumed():
            continuity.resume(state, event.saved, event.sizes)
        case events.Stopping():
            state.demands.clear()
            for model in list(state.leaving.values()):
                life.abandon(state, model, "vrammon stopped before it could confirm this")


def _make_demand(state: State, event: events.DemandMade) -> None:
    wish = event.wish
    who = wish.who if isinstance(wish, Request) else wish.use.model if isinstance(wish, Visit) else "vrammon unload"
    wait_s = wish.wait_s if isinstance(wish, Request) else 0.0
    demands.make(state, event.ticket, wish, who, rules.ASKED_FOR, wait_s).caller = event.caller


def _serve_demands(state: State) -> None:
    """Oldest first."""
    queue = Queue()
    for demand in list(state.demands.values()):
        plan = _plan(state, demand, queue)
        if (
            isinstance(plan, Evict | Wait)
            and state.now >= demand.deadline
            and (demand.waiting_for or demand.outcomes or demand.fresh)
        ):
            plan = _expire(state, demand)
        demands.follow(state, demand, plan)


def _plan(state: State, demand: Demand, queue: Queue) -> Plan:
    match demand.wish:
        case Visit() as visit:
            return turns.plan(state, demand, visit, queue)
        case Request() as request:
            return launches.plan(state, demand, request, queue)
        case Relief() as relief:
            return shortage.plan(state, demand, relief, queue)
        case Removal() as removal:
            return removals.plan(state, demand, removal, queue)
        case Glance(patiently=patiently):
            if demand.looked_at is None or demand.looking:
                return Wait() if demand.looking else demands.look(state, demand, state.answering() if patiently else ())
            return Answer()


def _expire(state: State, demand: Demand) -> Plan:
    wish, waited = demand.wish, span_text(demand.deadline - demand.since)
    reason = demand.waiting_for or "Waiting for a model to go"
    failure = "did not finish" if isinstance(wish, Removal) else "got no room"
    lines = [f"{demand.who} {failure} in {waited}. It was {reason[0].lower()}{reason[1:]}"]
    if demand.ticket > 0:
        gpu = state.gpus.get(next(iter(demand.bytes), ""))
        server = state.servers.get(wish.server) if isinstance(wish, Visit) else None
        told = telling.event(
            state, "wait_expired", gpu, lines[0].replace(". It was", "; it was"), server, demand.who if server else None
        )
        state.log("warning", "wait_expired", gpu=told.gpu, message=told.message)
        state.do(Emit(structs.replace(told, demanded_by=demand.who)))
    if isinstance(wish, Request):
        lines += refusals.refusal(state, demand, wish, launches.offers_for(state, demand, wish, Queue()))
    return Answer(refusal=tuple(lines))
