"""Has the daemon answer, or with no daemon, does the work here on the same configuration."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from vrammon.control.client import DaemonError, DaemonStopped, ask_daemon
from vrammon.control.messages import Ask, AskOverview, AskRemoval, AskRoom, AskStatus, Done, Greeting
from vrammon.history import formats
from vrammon.machine.files import Files, boot_id
from vrammon.machine.reader import Reader
from vrammon.settings import Settings, places
from vrammon.values.demands import DemandKind, Refresh, UnloadDemand
from vrammon.values.launches import Answer, Request
from vrammon.values.reports import Records, Status
from vrammon.values.saved import Saved

Remark = Callable[[str], None]

RESTART_S = 30.0  # a daemon that has stopped is given this long to be back: only it knows what is held
RESTART_POLL_S = 0.25


def status(files: Files, settings: Settings, remark: Remark) -> Status:
    return status_and_records(files, settings, remark)[0]


def status_and_records(files: Files, settings: Settings, remark: Remark) -> tuple[Status, Records]:
    """Returns a fresh status and, if a daemon gives it, the latest records."""
    if (done := ask_if_allowed(files, settings, AskStatus(files.root), remark)) and done.status:
        return done.status, Records(done.receipts, done.events, done.loads)
    with Reader(files, settings) as reader:
        return status_from(reader, settings), Records()


def status_from(reader: Reader, settings: Settings) -> Status:
    from vrammon.monitor.alone import serve_once

    return serve_once(reader, settings, Refresh(), saved=_left_by_a_daemon(reader.files, settings)).view.status


def reserved(files: Files, settings: Settings) -> dict[str, int]:
    """By GPU, as far as a daemon tells."""
    done = ask_if_allowed(files, settings, AskOverview(files.root), lambda _: None)
    return {gpu.id: gpu.reserved for gpu in done.status.gpus} if done and done.status else {}


def room(reader: Reader, settings: Settings, request: Request, remark: Remark) -> Answer:
    """Raises DaemonError if models may have to go and the daemon cannot be used."""
    files, may_evict, deadline = reader.files, request.evict and request.wants_room, time.monotonic() + request.wait_s

    def let_go(greeting: Greeting) -> None:
        if greeting.root == files.root:  # the wait may be long
            reader.close()

    try:
        ask = AskRoom(files.root, request)
        done = ask_daemon(settings, ask, remark, let_go) if may_evict else ask_if_allowed(files, settings, ask, remark)
    except DaemonStopped:
        if time.monotonic() >= deadline:
            raise
        remark("The daemon has stopped; waiting for it to return.")
        _await_daemon(files, settings, min(deadline, time.monotonic() + RESTART_S))
        if (left_s := deadline - time.monotonic()) <= 0:
            raise
        with Reader(files, settings) as fresh:
            return room(fresh, settings, structs.replace(request, wait_s=left_s), remark)
    if done:
        return done.answer
    if request.hold:
        remark("No daemon is running, so nothing keeps this memory from other launches.")
    if not request.wants_room:  # no server has anything to add
        settings = structs.replace(settings, servers=())
    return structs.replace(_serve_here(reader, settings, request, remark, may_evict=may_evict), reservation=None)


def removal(files: Files, settings: Settings, wish: UnloadDemand, remark: Remark) -> Answer:
    if done := ask_daemon(settings, AskRemoval(files.root, wish), remark):
        return done.answer
    with Reader(files, settings) as reader:
        return _serve_here(reader, settings, wish, remark, may_evict=True)


def state_folders(files: Files, settings: Settings) -> list[Path]:
    """Returns the directories in which a daemon or a command may have stored something."""
    if settings.state_dir:
        return [settings.state_dir]
    if files.root == "/":
        return [places.user_state(), places.system_state()]
    return [places.user_state()]


def _left_by_a_daemon(files: Files, settings: Settings) -> Saved | None:
    """Its pins and reservations hold while it restarts, or is stopped."""
    for folder in state_folders(files, settings) if files.is_live else ():
        saved = None
        with suppress(OSError):
            saved = formats.peek_at(folder, Saved)
        if saved is None:
            continue
        if saved.boot_id != boot_id(files):
            saved = saved.after_reboot()
        if saved.pins or saved.reservations:
            return Saved(pins=saved.pins, reservations=saved.reservations, commands=saved.commands)
    return None


def _await_daemon(files: Files, settings: Settings, deadline: float) -> None:
    while time.monotonic() < deadline:
        time.sleep(RESTART_POLL_S)
        with suppress(DaemonError):
            if ask_daemon(settings, AskOverview(files.root)):
                return


def ask_if_allowed(files: Files, settings: Settings, ask: Ask, remark: Remark) -> Done | None:
    try:
        return ask_daemon(settings, ask, remark) if files.is_live else None
    except DaemonError as error:
        remark(f"Continuing without the daemon: {error}.")
        return None


def _serve_here(reader: Reader, settings: Settings, wish: DemandKind, remark: Remark, *, may_evict: bool) -> Answer:
    from vrammon.monitor.alone import serve_once

    state_dir = (settings.state_dir or places.user_state()) if may_evict else None
    return serve_once(reader, settings, wish, state_dir, remark, _left_by_a_daemon(reader.files, settings)).answer
