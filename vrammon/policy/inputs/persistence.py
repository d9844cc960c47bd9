"""What carries over a reload and a restart."""

from vrammon.policy.actions import Save
from vrammon.policy.inputs import orders
from vrammon.policy.models import lifecycle, reservations
from vrammon.policy.state.ownership import Place
from vrammon.policy.state.records import NEVER, ServerRecord
from vrammon.policy.state.store import State
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.models import Traits
from vrammon.values.names import Patterns
from vrammon.values.saved import Reservation, Saved, Sizes, Stopped


def configure(state: State, settings: Settings, servers: tuple[Traits, ...]) -> None:
    """A server is known by its address, so a new name or an edited entry changes nothing that is under way."""
    before, state.settings = state.settings, settings
    for address in state.servers.keys() - {traits.address for traits in servers}:
        for model in state.servers[address].models.values():
            lifecycle.abandon(state, model, "its server was taken out of the configuration")
            state.unclaimed += [model.stopped] if model.stopped else []
    state.servers = {traits.address: state.servers.get(traits.address) or ServerRecord(traits) for traits in servers}
    for traits in servers:
        if (server := state.servers[traits.address]).traits != traits:
            server.traits, server.asked_at = traits, NEVER
    if settings.models != before.models:
        patterns = tuple(rule.match for rule in settings.models)
        state.rules = state.rules if patterns == state.rules.patterns else Patterns(patterns)
        orders.set_pins(state, state.pins)
        for model in state.models():
            model.rule = state.rule_for((model.name, *(model.listed.aliases if model.listed else ())))
    for gpu in list(state.gpus.values()):
        if gpu.is_gone or overrides_for(settings, gpu.id).ignore:
            del state.gpus[gpu.id]
        elif not settings.eviction.dry_run:
            gpu.rehearsed.clear()
    _claim_the_stopped(state)
    lifecycle.rejoin(state)


def resume(state: State, saved: Saved, sizes: Sizes) -> None:
    state.unresumed, state.paused_until, state.unclaimed = saved, saved.paused_until, list(saved.stopped)
    state.sizes = {(size.server, size.model, size.variant): size for size in sizes.sizes}
    state.reservations = {each.id: each for each in saved.reservations}
    for command in set(saved.commands) - {command for each in saved.reservations for command in each.commands}:
        name = f"pid {command.pid}"
        state.reservations[name] = Reservation(id=name, who=name, since=state.now, commands=(command,))
    orders.set_pins(state, dict(saved.pins))
    _claim_the_stopped(state)


def resume_baselines(state: State) -> None:
    """They count only if the same models are loaded."""
    saved = state.unresumed
    if saved and state.gpus and all(server.up is not None for server in state.servers.values()):
        for name in saved.baselines.keys() & state.gpus.keys() if saved.models == _loaded(state) else ():
            state.gpus[name].baselines.resume(saved.baselines[name])
            for model in state.models():
                model.baselines_taken.add(name)
                model.least_others.clear()
        state.unresumed = None


def save(state: State) -> None:
    baselines = ((gpu.id, gpu.baselines) for gpu in state.gpus.values() if not gpu.baselines.awaits_reading)
    launches, waiting = reservations.launches(state), state.unresumed
    saved = Saved(
        models=waiting.models if waiting else _loaded(state),
        baselines=waiting.baselines if waiting else {name: each.current for name, each in baselines if each.current},
        stopped=(*(model.stopped for model in state.models() if model.stopped), *state.unclaimed),
        commands=tuple(command for each in launches for command in each.commands),
        reservations=tuple(launches),
        paused_until=state.paused_until if state.is_paused else None,
        pins=state.pins,
    )
    if saved != state.saved:
        state.saved = saved
        state.actions.insert(0, Save(saved))  # before the unload or the answer that depends on it


def _loaded(state: State) -> frozenset[tuple[str, str]]:
    listed = (model for model in state.models() if model.listed and model.server.up and model.phase != "loading")
    return frozenset((model.traits.name, model.name) for model in listed)


def _claim_the_stopped(state: State) -> None:
    def server_of(stopped: Stopped) -> ServerRecord | None:
        by_name = (each for each in state.servers.values() if each.traits.name == stopped.server)
        server = state.servers.get(stopped.address or "") or next(by_name, None)
        return server if server and server.traits.needs_restore else None

    for stopped in list(state.unclaimed):
        if server := server_of(stopped):
            state.unclaimed.remove(stopped)
            model = state.record_for(server, stopped.model)
            model.place = Place(server.traits, stopped.model, dict(stopped.bytes))
            lifecycle.resume_stopped(state, model, stopped)
