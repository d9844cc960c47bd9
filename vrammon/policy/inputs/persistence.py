"""What carries over a reload of the configuration and a restart of the daemon."""

from vrammon.policy.actions import Save
from vrammon.policy.inputs import orders
from vrammon.policy.models import attempts, evictions, lifecycle, receipts
from vrammon.policy.state.demand import NEVER
from vrammon.policy.state.model import Restoration, ServerRecord
from vrammon.policy.state.ownership import Place
from vrammon.policy.state.store import State
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.demands import GateRequest
from vrammon.values.models import Traits
from vrammon.values.names import Patterns
from vrammon.values.reports import Event
from vrammon.values.saved import Baseline, Reservation, Saved, Sizes, Stopped

STOPPED_EARLY = "vrammon stopped before it could confirm this"


def configure(state: State, settings: Settings, servers: tuple[Traits, ...]) -> None:
    """A server is known by its kind and address, so a new name or an edited entry changes nothing under way."""
    before = state.settings
    state.settings = settings
    kept = {(traits.kind, traits.address) for traits in servers}
    for server in list(state.servers.values()):
        if (server.traits.kind, server.traits.address) not in kept:
            _remove(state, server)
    state.servers = {traits.address: state.servers.get(traits.address) or ServerRecord(traits) for traits in servers}
    for traits in servers:
        server = state.servers[traits.address]
        if server.traits != traits:
            server.traits = traits
            server.asked_at = NEVER
    if settings != before:
        _forget_setbacks(state)
    if settings.models != before.models:
        _apply_rules(state)
    for gpu in list(state.gpus.values()):
        if gpu.is_gone or overrides_for(settings, gpu.id).ignore:
            del state.gpus[gpu.id]
        elif not settings.eviction.dry_run:
            gpu.rehearsed.clear()
    _claim_stopped_models(state)
    lifecycle.rejoin(state)


def resume(state: State, saved: Saved, sizes: Sizes) -> None:
    state.unresumed = saved
    state.paused_until = saved.paused_until
    state.unclaimed = list(saved.stopped)
    state.unconfirmed = saved.unloading
    state.kept_cold = saved.kept_cold
    state.sizes = {(size.server, size.model, size.variant): size for size in sizes.sizes}
    state.skipped_gpus = dict(sizes.skipped_gpus)
    state.reservations = {reservation.id: reservation for reservation in saved.reservations}
    # The first release saved its commands without reservations.
    reserved = {command for reservation in saved.reservations for command in reservation.commands}
    for command in set(saved.commands) - reserved:
        name = f"pid {command.pid}"
        state.reservations[name] = Reservation(id=name, who=name, since=state.now, commands=(command,))
    orders.set_pins(state, dict(saved.pins))
    _claim_stopped_models(state)


def patrol(state: State) -> None:
    """Writes the receipts of the unloads that were under way when the daemon was killed."""
    for draft in state.unconfirmed:
        receipts.record_unconfirmed(state, draft, STOPPED_EARLY)
    state.unconfirmed = ()


def stop(state: State) -> None:
    state.demands.clear()
    for model in list(state.leaving.values()):
        evictions.abandon(state, model, STOPPED_EARLY)


def resume_baselines(state: State) -> None:
    """Takes up the saved baselines once every server has been heard, if the same models are loaded."""
    saved = state.unresumed
    if saved is None or not state.gpus or any(server.up is None for server in state.servers.values()):
        return
    state.unresumed = None
    if saved.models != _loaded(state):
        return
    for gpu in state.gpus_named(saved.baselines):
        gpu.baselines.resume(saved.baselines[gpu.id])
        for model in state.models():
            model.last_load.noted_on.add(gpu.id)
            model.last_load.least_others.clear()


def save(state: State) -> None:
    reservations = tuple(state.reservations.values())
    stopped = [model.stopped for model in state.models() if model.stopped]
    unresumed = state.unresumed
    saved = Saved(
        models=unresumed.models if unresumed else _loaded(state),
        baselines=unresumed.baselines if unresumed else _baselines(state),
        stopped=(*stopped, *state.unclaimed),
        commands=tuple(command for reservation in reservations for command in reservation.commands),
        reservations=reservations,
        paused_until=state.paused_until if state.is_paused else None,
        pins=state.pins,
        kept_cold=state.kept_cold,
        unloading=(*state.unconfirmed, *_open_receipts(state)),
    )
    state.saved_evictions = set(state.leaving)
    if saved != state.saved:
        state.saved = saved
        state.actions.insert(0, Save(saved))  # It comes before the unload or the answer that depends on it.


def _remove(state: State, server: ServerRecord) -> None:
    del state.servers[server.traits.address]
    for model in server.models.values():
        evictions.abandon(state, model, "its server was taken out of the configuration")
        attempts.discard(state, model)
        if model.stopped:
            state.unclaimed.append(model.stopped)
    # Another kind of server may now answer at the same address.
    for demand in state.demands.values():
        if isinstance(demand.kind, GateRequest) and demand.kind.server == server.traits.address:
            demand.examination = None


def _forget_setbacks(state: State) -> None:
    """An edit of the configuration may have mended whatever made a load fail."""
    for server in state.servers.values():
        server.warming.clear()
        server.catalogue_asked_at = NEVER
    for model in state.models():
        model.failures.clear()
        if model.traits.is_service and model.restoration.error:
            model.restoration = Restoration()


def _apply_rules(state: State) -> None:
    patterns = tuple(rule.match for rule in state.settings.models)
    if patterns != state.rules.patterns:
        state.rules = Patterns(patterns)
    orders.set_pins(state, state.pins)
    for model in state.models():
        aliases = model.listed.aliases if model.listed else ()
        model.rule = state.rule_for((model.name, *aliases))


def _baselines(state: State) -> dict[str, Baseline]:
    baselines = {}
    for gpu in state.gpus.values():
        if gpu.baselines.current and not gpu.baselines.awaits_reading:
            baselines[gpu.id] = gpu.baselines.current
    return baselines


def _open_receipts(state: State) -> list[Event]:
    return [model.eviction.receipt for model in state.leaving.values() if model.eviction]


def _loaded(state: State) -> frozenset[tuple[str, str]]:
    listed = (model for model in state.models() if model.listed and model.server.up and model.phase != "loading")
    return frozenset((model.traits.name, model.name) for model in listed)


def _claim_stopped_models(state: State) -> None:
    for stopped in list(state.unclaimed):
        server = _server_of(state, stopped)
        if server is None:
            continue
        state.unclaimed.remove(stopped)
        model = state.record_for(server, stopped.model)
        model.stopped = stopped
        model.history.evicted_at = state.now
        if model.phase == "gone":
            model.place = Place(server.traits, stopped.model, dict(stopped.bytes))
            model.advance("restore_owed")


def _server_of(state: State, stopped: Stopped) -> ServerRecord | None:
    by_name = (server for server in state.servers.values() if server.traits.name == stopped.server)
    server = state.servers.get(stopped.address or "") or next(by_name, None)
    return server if server and server.traits.needs_restore else None
