"""Has the daemon answer, or with no daemon, does the work here on the same configuration."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import structs

from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import Ask, AskHistory, AskRoom, AskStatus, Done
from vrammon.history.formats import read_receipts
from vrammon.machine.files import Files
from vrammon.settings import Settings, places
from vrammon.values.launches import Answer, Request
from vrammon.values.reports import Event, Status

if TYPE_CHECKING:
    from vrammon.monitor.engine import Engine

T = TypeVar("T")
Remark = Callable[[str], None]


def status(files: Files, settings: Settings, remark: Remark) -> Status:
    async def here(engine: "Engine") -> Status:
        return engine.status()

    done = _ask_if_allowed(files, settings, AskStatus(files.root), remark)
    return done.status if done and done.status else _work_here(files, settings, None, here)


def history(files: Files, settings: Settings, remark: Remark) -> list[Event]:
    if done := _ask_if_allowed(files, settings, AskHistory(files.root), remark):
        return list(done.receipts)
    if settings.state_dir:
        return read_receipts(settings.state_dir)
    receipts = read_receipts(places.user_state())
    if files.root == "/":
        try:
            receipts += read_receipts(places.SYSTEM_STATE)
        except PermissionError:
            remark(f"The service's history in {places.SYSTEM_STATE} is open only to the vrammon group.")
    return sorted(receipts, key=lambda receipt: receipt.time)


def room(files: Files, settings: Settings, request: Request, remark: Remark) -> Answer:
    """Raises DaemonError if models may have to go and the daemon cannot be used."""
    ask = AskRoom(files.root, request)
    may_evict = request.evict and request.need > 0
    done = ask_daemon(settings, ask, remark) if may_evict else _ask_if_allowed(files, settings, ask, remark)
    if done and done.answer:
        return done.answer
    state_dir = (settings.state_dir or places.user_state()) if may_evict else None
    if not request.need:  # no server has anything to add, and a slow one would only delay the launch
        settings = structs.replace(settings, servers=())
    return _work_here(files, settings, state_dir, lambda engine: engine.rooms.grant(request, remark))


def _ask_if_allowed(files: Files, settings: Settings, ask: Ask, remark: Remark) -> Done | None:
    try:
        return ask_daemon(settings, ask, remark) if files.is_live else None
    except DaemonError as error:
        remark(f"Going on without the daemon: {error}.")
        return None


def _work_here(files: Files, settings: Settings, state_dir: Path | None, work: Callable[["Engine"], Awaitable[T]]) -> T:
    import asyncio

    from vrammon.monitor.engine import Engine
    from vrammon.plumbing.threads import THREADS

    async def with_engine() -> T:
        async with Engine(files, settings, state_dir, watching=False) as engine:
            return await work(engine)

    result = asyncio.run(with_engine())
    THREADS.retire_idle()
    return result
