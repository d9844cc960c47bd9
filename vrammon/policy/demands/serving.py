"""Takes demands in, serves them in the queue's order, and ends them."""

from vrammon.policy import notifications
from vrammon.policy.demands import gate, launch, plans, pressure, running, unload, upkeep
from vrammon.policy.demands.plans import Done, Evict, Plan
from vrammon.policy.events import DemandMade, Examined
from vrammon.policy.room import queue
from vrammon.policy.room.queue import Queue
from vrammon.policy.state.demand import Demand, Wait
from vrammon.policy.state.reasons import ASKED_FOR
from vrammon.policy.state.store import State
from vrammon.values.demands import GateRequest, PressureDemand, Refresh, UnloadDemand, UpkeepDemand
from vrammon.values.launches import Answer, Request


def add(state: State, event: DemandMade) -> None:
    kind = event.kind
    match kind:
        case Request():
            demand = plans.make(state, event.ticket, kind, kind.who, ASKED_FOR, kind.wait_s)
        case GateRequest():
            demand = plans.make(state, event.ticket, kind, kind.use.model, ASKED_FOR)
        case _:
            demand = plans.make(state, event.ticket, kind, "vrammon unload", ASKED_FOR)
    demand.caller = event.caller
    demand.since -= event.waited_s
    demand.made_at -= event.waited_s
    demand.deadline -= event.waited_s
    queue.take_kept_place(state, demand)


def see_examined(demand: Demand, event: Examined) -> None:
    if examination := demand.examination:
        examination.is_running = False
        examination.load = event.load
        examination.error = event.error
        if event.load:
            demand.who = event.load.model


def end(state: State, ticket: int) -> None:
    """Forgets a demand whose maker has finished, or has left."""
    if ticket in state.running:
        queue.keep_place_of_forwarded(state, state.running[ticket])
        running.end(state, ticket)
    elif demand := state.demands.pop(ticket, None):
        queue.keep_place(state, demand)


def serve(state: State) -> None:
    waiting = Queue(state)
    for demand in queue.in_order(state):
        closed = demand.closes
        demand.closes = frozenset()
        actions = len(state.actions)
        plan = _plan(state, demand, waiting)
        if isinstance(plan, Wait) and not plan.is_for_others:
            demand.closes |= closed  # Its victims must not take new requests while it only looks at the machine.
        if isinstance(plan, Evict | Wait) and _has_expired(state, demand):
            plan = _expire(state, demand)
        plans.follow(state, demand, plan)
        if len(state.actions) > actions:  # Every grant and every eviction comes with an action.
            waiting.forget_ledgers()


def _plan(state: State, demand: Demand, waiting: Queue) -> Plan:
    match demand.kind:
        case GateRequest() as request:
            return gate.plan(state, demand, request, waiting)
        case Request() as request:
            return launch.plan(state, demand, request, waiting)
        case PressureDemand() as kind:
            return pressure.plan(state, demand, kind)
        case UnloadDemand() as kind:
            return unload.plan(state, demand, kind)
        case UpkeepDemand() as kind:
            return upkeep.plan(state, demand, kind)
        case Refresh(patiently=patiently):
            if demand.observation.count:
                return Answer()
            return plans.observe(state, demand, state.answering() if patiently else ())


def _has_expired(state: State, demand: Demand) -> bool:
    """A demand gets its first observation however short its time is. A gate ends its own requests' waits."""
    if isinstance(demand.kind, GateRequest | Refresh) or state.now < demand.deadline:
        return False
    return bool(demand.waiting_for or demand.outcomes or demand.observation.is_fresh)


def _expire(state: State, demand: Demand) -> Plan:
    if demand.ticket < 0:
        return Done()
    lines = (notifications.wait_expired(state, demand, demand.waiting_for),)
    if isinstance(demand.kind, Request):
        return Answer(refusal=(*lines, *launch.refusal(state, demand, demand.kind, Queue(state))))
    return Answer(refusal=lines)
