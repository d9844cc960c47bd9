"""Every model that the policy knows, with what it would need, for `vrammon models`."""

from collections.abc import Iterator

from vrammon.policy.models import sizes
from vrammon.policy.state.model import ModelRecord, ServerRecord
from vrammon.policy.state.ownership import Place
from vrammon.policy.state.store import State
from vrammon.values.models import Load
from vrammon.values.reports import KnownModel


def inventory_of(state: State) -> tuple[KnownModel, ...]:
    return tuple(_known(state, model) for server in state.servers.values() for model in _models_of(state, server))


def _models_of(state: State, server: ServerRecord) -> Iterator[ModelRecord]:
    """Returns the server's records, and one made for the occasion for each other model whose size is known."""
    yield from server.models.values()
    names = [size.model or server.traits.name for size in state.sizes.values() if size.server == server.traits.address]
    if server.traits.one_model and not server.models:
        names.append(server.traits.name)
    if not server.traits.one_model:
        names += _configured_names(state, server, names)
    for name in dict.fromkeys(names):
        key = server.traits.key(name)
        if key not in server.models:
            yield ModelRecord(server, key, name, Place(server.traits, name, {}), rule=state.rule_for(_spellings(name)))


def _configured_names(state: State, server: ServerRecord, remembered: list[str]) -> list[str]:
    """Returns the server's other models whose need is configured. A catalogue may spell one model in several ways."""
    named = {*remembered, *(model.name for model in server.models.values())}
    names = []
    for name in server.catalogue:
        is_other_spelling = f"{name}:latest" in server.catalogue or name.removesuffix(":latest") in named
        if not is_other_spelling and not server.find(name) and state.rule_for(_spellings(name)).needs:
            names.append(name)
    return names


def _spellings(name: str) -> tuple[str, ...]:
    return name, name.removesuffix(":latest")


def _known(state: State, model: ModelRecord) -> KnownModel:
    need = sizes.need_of(state, model, _latest_load(state, model))
    times = [size.load_s for size in sizes.all_remembered(state, model.key) if size.load_s is not None]
    is_stopped = model.phase == "stopped" or (model.phase == "gone" and model.traits.needs_restore)
    phase = "unloaded" if model.phase == "gone" else model.phase
    return KnownModel(
        server=model.traits.name,
        model=model.name,
        state="unknown" if not model.server.up else "stopped" if is_stopped else phase,
        needs=need.bytes,
        source=need.source,
        load_s=times[-1] if times else model.copy.load_s,
        priority=model.rule.priority,
        warm=model.rule.warm,
    )


def _latest_load(state: State, model: ModelRecord) -> Load:
    """Returns the load of the variant that was last used."""
    if model.copy.load:
        return model.copy.load
    known = sizes.all_remembered(state, model.key)
    aliases = model.listed.aliases if model.listed else _spellings(model.name)
    return Load(model.name, variant=known[-1].variant if known else "", aliases=aliases)
