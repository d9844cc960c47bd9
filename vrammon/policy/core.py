"""The one way into the policy. `step` takes in what was seen or asked, serves the demands, and says what to do."""

from vrammon.policy import events, notifications, schedule
from vrammon.policy.actions import Action, Conclude, Unload
from vrammon.policy.demands import plans, pressure, restore, running, serving, upkeep, warming
from vrammon.policy.inputs import observations, orders, persistence
from vrammon.policy.inventory import inventory_of
from vrammon.policy.models import evictions, reservations
from vrammon.policy.room import queue
from vrammon.policy.state.store import State
from vrammon.policy.view import View, view_of
from vrammon.values.demands import Refresh
from vrammon.values.reports import KnownModel


class Policy:
    """If `step` raises, the state may be half changed. The caller must then make a new policy."""

    def __init__(self, now: float) -> None:
        self._state = State(now)

    def step(self, event: events.PolicyEvent) -> list[Action]:
        state = self._state
        state.now = max(state.now, event.at)
        state.actions = []
        orders.end_pins(state)
        queue.drop_kept_places(state)
        is_repeat = _is_repeat(state, event)
        demands = len(state.demands)
        _take_in(state, event)
        evictions.pass_time(state)
        # Planning for every waiting demand is the costly part of a step, and each reading does it anyway.
        if state.demands and (not is_repeat or state.actions or len(state.demands) != demands):
            serving.serve(state)
        if _is_at_work(state):
            state.busy_at = state.now
        # A patrol follows a reading, whose schedule stands unless the patrol has begun something.
        if state.demands or state.actions or not isinstance(event, events.Patrol):
            schedule.plan_ahead(state)
        is_binding = any(isinstance(action, Unload | Conclude) for action in state.actions)
        has_new_receipt = state.saved_evictions != state.leaving.keys()
        if is_binding or has_new_receipt or isinstance(event, events.Patrol | events.Stopping):
            persistence.save(state)
        return state.actions

    def view(self) -> View:
        return view_of(self._state)

    def inventory(self) -> tuple[KnownModel, ...]:
        return inventory_of(self._state)


def _take_in(state: State, event: events.PolicyEvent) -> None:
    match event:
        case events.GpusRead():
            observations.see_reading(state, event)
        case events.Patrol():
            _patrol(state)
        case events.ModelsListed() if server := state.servers.get(event.server):
            observations.see_listing(state, server, event)
        case events.CatalogueListed() if server := state.servers.get(event.server):
            warming.see_catalogue(state, server, event.names)
        case events.ProcessesScanned():
            observations.see_processes(state, event)

        case events.DemandMade():
            serving.add(state, event)
        case events.RequestRunning():
            running.see_running(state, event.ticket, event.request, event.model)
        case events.Observed() if demand := state.demands.get(event.ticket):
            plans.see_observed(state, demand)
        case events.Examined() if demand := state.demands.get(event.ticket):
            serving.see_examined(demand, event)
        case events.LoadFailed():
            running.see_failure(state, event.ticket, may_retry=event.may_retry)
        case events.DemandEnded():
            serving.end(state, event.ticket)

        case events.BusyAnswered() if model := state.model(event.key):
            plans.see_busy_answer(state, model, event.busy, event.error)
        case events.UnloadAnswered() if model := state.model(event.key):
            evictions.see_answer(state, model, event.error, timed_out=event.timed_out)
        case events.RestoreAnswered() if model := state.model(event.key):
            restore.see_answer(state, model, event.error)

        case events.Ordered():
            state.do(Conclude(event.ticket, orders.carry_out(state, event.order, event.caller)))
        case events.CommandsEnded():
            reservations.end_with(state, event.commands)
        case events.Configured():
            persistence.configure(state, event.settings, event.servers)
        case events.Resumed():
            persistence.resume(state, event.saved, event.sizes)
        case events.Stopping():
            persistence.stop(state)


def _is_repeat(state: State, event: events.PolicyEvent) -> bool:
    """Whether the event shows the machine as the policy already knows it."""
    match event:
        case events.ModelsListed() if server := state.servers.get(event.server):
            return bool(server.up) and event.listing == server.listing
        case events.ProcessesScanned():
            return event.processes == state.processes
        case _:
            return isinstance(event, events.Patrol)


def _patrol(state: State) -> None:
    """Does what a daemon does unasked."""
    notifications.patrol(state)
    persistence.patrol(state)
    pressure.patrol(state)
    upkeep.patrol(state)
    restore.patrol(state)
    warming.patrol(state)


def _is_at_work(state: State) -> bool:
    """Whether anything is loading, leaving or waiting. Jobs and queued launches may last hours, and do not count."""
    is_loading = any(not model.traits.queues_jobs for model in state.loading.values())
    if is_loading or state.leaving or state.kept_places:
        return True
    demands = state.demands.values()
    return any(not isinstance(demand.kind, Refresh) and not schedule.is_queued(demand) for demand in demands)
