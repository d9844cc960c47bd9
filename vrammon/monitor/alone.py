"""With no daemon, a command runs an engine of its own for as long as its one demand takes."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from vrammon.history.store import Store
from vrammon.machine.reader import Reader
from vrammon.monitor.engine import Engine
from vrammon.plumbing.threads import THREADS
from vrammon.policy.view import View
from vrammon.settings import Settings
from vrammon.settings.thresholds import Thresholds
from vrammon.values.demands import DemandKind, Forget, Refresh
from vrammon.values.launches import Answer
from vrammon.values.reports import RECEIPT_EVENTS, KnownModel
from vrammon.values.saved import Saved, Sizes

T = TypeVar("T")


class Outcome(NamedTuple):
    answer: Answer
    view: View
    hidden_processes: int


def serve_once(
    reader: Reader,
    settings: Settings,
    kind: DemandKind,
    state_dir: Path | None = None,
    progress: Callable[[str], None] | None = None,
    saved: Saved | None = None,
) -> Outcome:
    """This blocks."""

    async def serve(engine: Engine) -> Outcome:
        answer = await engine.ask(kind, progress)
        return Outcome(answer, engine.view(), engine.scans.last.denied if engine.scans.last else 0)

    return _with_engine(reader, settings, serve, state_dir, saved, Sizes())


def list_models(reader: Reader, settings: Settings, saved: Saved, sizes: Sizes) -> tuple[KnownModel, ...]:
    """Returns every model that the servers or the stored records tell of. This blocks."""
    return _with_engine(reader, settings, Engine.known_models, None, saved, sizes)


def forget_sizes(reader: Reader, settings: Settings, sizes: Sizes, name: str) -> tuple[Answer, Sizes]:
    """Returns the answer to the order, and the sizes that are left. This blocks."""

    async def forget(engine: Engine) -> tuple[Answer, Sizes]:
        await engine.ask(Refresh())  # The name may be an alias that only a server's list gives.
        answer = await engine.order(Forget(name))
        return answer, engine.store.sizes

    return _with_engine(reader, settings, forget, None, Saved(), sizes)


def _with_engine(
    reader: Reader,
    settings: Settings,
    work: Callable[[Engine], Awaitable[T]],
    state_dir: Path | None,
    saved: Saved | None,
    sizes: Sizes,
) -> T:
    async def run() -> T:
        engine = Engine(reader, _without_a_past(settings), Store(state_dir, None, receipts_only=True))
        if saved:
            engine.resume(saved, sizes)
        async with engine:
            return await work(engine)

    reader.wait_until_ready()
    result = _run(run())
    THREADS.retire_idle()
    return result


def _run(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:  # the caller has a loop of its own
        return thread.submit(asyncio.run, work).result()


def _without_a_past(settings: Settings) -> Settings:
    """One reading gives the level, no model was seen in use, and only an eviction is news to a hook."""

    def at_once(thresholds: Thresholds) -> Thresholds:
        return structs.replace(
            thresholds, levels=tuple(structs.replace(each, hold_s=0.0) for each in thresholds.levels)
        )

    gpus = {
        name: structs.replace(gpu, thresholds=gpu.thresholds and at_once(gpu.thresholds))
        for name, gpu in settings.gpus.items()
    }
    hooks = tuple(structs.replace(hook, events=hook.events.intersection(RECEIPT_EVENTS)) for hook in settings.hooks)
    eviction = structs.replace(settings.eviction, min_idle_s=0.0)
    return structs.replace(settings, thresholds=at_once(settings.thresholds), gpus=gpus, hooks=hooks, eviction=eviction)
