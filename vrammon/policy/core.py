"""The one way in. `step` takes in what was seen, serves the demands, and says what to do."""

from msgspec import structs

from vrammon.policy import events, notifications, schedule
from vrammon.policy.actions import Action, Conclude, Emit, Unload
from vrammon.policy.demands import gate, launch, plans, pressure, refusals, restore, running, unload
from vrammon.policy.demands.plans import Evict, Plan, Queue, Wait
from vrammon.policy.inputs import observations, orders, persistence
from vrammon.policy.models import lifecycle, reservations
from vrammon.policy.state.records import ASKED_FOR, Demand
from vrammon.policy.state.store import State
from vrammon.policy.view import View, view_of
from vrammon.values.demands import GateRequest, PressureDemand, Refresh, UnloadDemand
from vrammon.values.launches import Answer, Request
from vrammon.values.text import span_text


class Policy:
    def __init__(self, now: float) -> None:
        self._state = State(now)

    def step(self, event: events.PolicyEvent) -> list[Action]:
        state = self._state
        state.now, state.actions = max(state.now, event.at), []
        orders.end_pins(state)
        _take_in(state, event)
        lifecycle.pass_time(state)
        if state.demands:
            _serve_demands(state)
        schedule.plan_ahead(state)
        is_binding = any(isinstance(action, Unload | Conclude) for action in state.actions)
        if is_binding or isinstance(event, events.Patrol | events.Stopping):
            persistence.save(state)
        return state.actions

    def view(self) -> View:
        return view_of(self._state)


def _take_in(state: State, event: events.PolicyEvent) -> None:
    match event:
        case events.GpusRead():
            observations.gpus_read(state, event)
        case events.Patrol():
            notifications.patrol(state)
            pressure.patrol(state)
            unload.patrol(state)
            restore.patrol(state)
        case events.ModelsListed() if event.server in state.servers:
            observations.models_listed(state, event)
        case events.ProcessesScanned():
            observations.processes_scanned(state, event)

        case events.DemandMade():
            _make_demand(state, event)
        case events.Observed() if demand := state.demands.get(event.ticket):
            plans.looked(state, demand)
        case events.Examined() if demand := state.demands.get(event.ticket):
            demand.examined, demand.load, demand.doubt = True, event.load, event.error
            demand.who = event.load.model if event.load else demand.who
        case events.LoadFailed() if demand := state.in_flight.get(event.ticket):
            running.load_failed(state, demand, may_retry=event.may_retry)
        case events.DemandEnded() if demand := state.in_flight.pop(event.ticket, None):
            running.ended(state, demand)
        case events.DemandEnded():
            state.demands.pop(event.ticket, None)

        case events.BusyAnswered() if model := state.model(event.key):
            plans.busy_answered(state, model, event.busy, event.error)
        case events.UnloadAnswered() if model := state.model(event.key):
            lifecycle.unload_answered(state, model, event.error, timed_out=event.timed_out)
        case events.RestoreAnswered() if model := state.model(event.key):
            restore.answered(state, model, event.error)

        case events.Ordered():
            state.do(Conclude(event.ticket, orders.carry_out(state, event.order, event.caller)))
        case events.CommandsEnded():
            reservations.end_with(state, event.commands)
        case events.Configured():
            persistence.configure(state, event.settings, event.servers)
        case events.Resumed():
            persistence.resume(state, event.saved, event.sizes)
        case events.Stopping():
            state.demands.clear()
            for model in list(state.leaving.values()):
                lifecycle.abandon(state, model, "vrammon stopped before it could confirm this")


def _make_demand(state: State, event: events.DemandMade) -> None:
    kind = event.kind
    who = (
        kind.who if isinstance(kind, Request) else kind.use.model if isinstance(kind, GateRequest) else "vrammon unload"
    )
    wait_s = kind.wait_s if isinstance(kind, Request) else 0.0
    plans.make(state, event.ticket, kind, who, ASKED_FOR, wait_s).caller = event.caller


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
        plans.follow(state, demand, plan)


def _plan(state: State, demand: Demand, queue: Queue) -> Plan:
    match demand.kind:
        case GateRequest() as visit:
            return gate.plan(state, demand, visit, queue)
        case Request() as request:
            return launch.plan(state, demand, request, queue)
        case PressureDemand() as relief:
            return pressure.plan(state, demand, relief, queue)
        case UnloadDemand() as removal:
            return unload.plan(state, demand, removal, queue)
        case Refresh(patiently=patiently):
            if demand.looked_at is None or demand.looking:
                return Wait() if demand.looking else plans.look(state, demand, state.answering() if patiently else ())
            return Answer()


def _expire(state: State, demand: Demand) -> Plan:
    kind, waited = demand.kind, span_text(demand.deadline - demand.since)
    reason = demand.waiting_for or "Waiting for a model to go"
    failure = "did not finish" if isinstance(kind, UnloadDemand) else "got no room"
    lines = [f"{demand.who} {failure} in {waited}. It was {reason[0].lower()}{reason[1:]}"]
    if demand.ticket > 0:
        gpu = state.gpus.get(next(iter(demand.bytes), ""))
        server = state.servers.get(kind.server) if isinstance(kind, GateRequest) else None
        told = notifications.event(
            state, "wait_expired", gpu, lines[0].replace(". It was", "; it was"), server, demand.who if server else None
        )
        state.log("warning", "wait_expired", gpu=told.gpu, message=told.message)
        state.do(Emit(structs.replace(told, demanded_by=demand.who)))
    if isinstance(kind, Request):
        lines += refusals.refusal(state, demand, kind, launch.offers_for(state, demand, kind, Queue()))
    return Answer(refusal=tuple(lines))
