"""Loads a model without a client, for `vrammon load` and for a warm model. It takes its turn as a request would."""

import time
from collections.abc import Callable

from msgspec import structs

from vrammon.monitor.connections import Connection
from vrammon.monitor.engine import Engine
from vrammon.monitor.tickets import Ticket
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.log import log
from vrammon.policy import actions, events
from vrammon.values.demands import GateRequest, Purpose, Refresh
from vrammon.values.launches import Answer
from vrammon.values.models import Use
from vrammon.values.names import folded

MOST_NAMED = 30

Progress = Callable[[str], None]


async def load_by_name(engine: Engine, name: str, progress: Progress) -> Answer:
    """Loads the model, or starts the service, that the user has named as MODEL or SERVER/MODEL."""
    catalogues = await engine.connections.list_catalogues()
    matches = [match for each in catalogues.items() if (match := _match(name, *each))]
    if not matches:
        return _unknown(engine, name, catalogues)
    if len(matches) > 1:
        choices = " or ".join(f"{connection.traits.name}/{model}" for connection, model in matches)
        return Answer(refusal=(f"Several servers have {name}; say {choices}.",), unknown_name=True)
    connection, model = matches[0]
    if not connection.traits.loadable:
        return Answer(refusal=(f"{connection.traits.name} cannot be told to load a model; send it a request.",))
    problem = await _load(engine, connection, model, None, "load", progress)
    if problem:
        return Answer(refusal=(problem,))
    await engine.ask(Refresh(patiently=True))  # The status then shows it.
    return Answer(lines=(f"{model} is {'running' if connection.traits.is_service else 'loaded'}.",))


async def warm(engine: Engine, action: actions.Warm) -> None:
    if connection := engine.connections.by_address.get(action.server):
        await _load(engine, connection, action.name, action.options, "warm", lambda _: None)


def _match(name: str, connection: Connection, catalogue: list[str]) -> tuple[Connection, str] | None:
    server = connection.traits.name
    if connection.traits.one_model and folded(name) == folded(server):
        return connection, next(iter(catalogue), server)
    for model in catalogue:
        if folded(name) in (folded(model), folded(f"{server}/{model}")):
            return connection, model
    return None


def _unknown(engine: Engine, name: str, catalogues: dict[Connection, list[str]]) -> Answer:
    models = sorted({model for catalogue in catalogues.values() for model in catalogue})
    lines = [f"No server has a model called {name!r}.", f"Models: {', '.join(models[:MOST_NAMED]) or 'none'}"]
    for connection in engine.connections.by_address.values():
        if connection not in catalogues:
            lines.append(f"{connection.traits.name} does not answer.")
    return Answer(refusal=tuple(lines), unknown_name=True)


async def _load(
    engine: Engine, connection: Connection, name: str, options: str | None, purpose: Purpose, progress: Progress
) -> str | None:
    """Returns why the model was not loaded, or None if it was."""
    adapter = connection.adapter
    use = adapter.use_by_name(name)
    if options is not None:
        use = structs.replace(use, options=options)
    with engine.demand(GateRequest(connection.traits.address, use, purpose=purpose, name=name)) as ticket:
        problem = await _wait_for_turn(engine, connection, ticket, use, progress)
        # The policy itself restores a stopped model before it lets a request through.
        if problem or not ticket.is_forwarded or connection.traits.needs_restore:
            return problem
        for may_retry in (purpose == "load", False):
            try:
                await adapter.load(use)
            except CallError as error:
                problem = f"{connection.traits.name} could not load {name}: {error}"
                engine.report_failed_load(ticket, may_retry=may_retry)
                await _wait_for_turn(engine, connection, ticket, use, progress)
                if may_retry and ticket.is_forwarded:
                    continue
                log.warning("a model could not be loaded", server=connection.traits.name, model=name, cause=str(error))
                return problem
            break
    return None


async def _wait_for_turn(
    engine: Engine, connection: Connection, ticket: Ticket, use: Use, progress: Progress
) -> str | None:
    """Follows the policy's replies until it forwards or ends the demand. Returns its refusal, if it refuses."""
    while True:
        match await ticket.next():
            case actions.Examine(gpu_bytes=gpu_bytes):
                try:
                    load = await connection.adapter.examine(use, gpu_bytes)
                except CallError as error:
                    return f"{connection.traits.name} does not say what it would load: {error}"
                if load is None:
                    return f"{connection.traits.name} refuses to load {use.model}."
                engine.tell(events.Examined(ticket.number, load, at=time.monotonic()))
            case actions.Progress(text=text):
                progress(text)
            case actions.Forward():
                return None
            case actions.Conclude(answer=answer):
                return " ".join(answer.refusal) or None
