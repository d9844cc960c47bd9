"""The daemon from start to stop: its faces, its signals and its word to systemd."""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Self

from msgspec import structs

from vrammon.machine.files import Files
from vrammon.monitor.engine import Engine
from vrammon.plumbing.log import log
from vrammon.plumbing.tasks import Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.service import systemd
from vrammon.service.control_socket import ControlSocket
from vrammon.service.routes import Routes
from vrammon.settings import ConfigError, Settings, places
from vrammon.values.reports import Status
from vrammon.values.version import VERSION


class Daemon:
    def __init__(self, files: Files, settings: Settings, *, simulated: bool = False) -> None:
        self._first_settings, self._simulated = settings, simulated
        self.engine = Engine(files, settings, places.daemon_state(settings))
        self.listener = Routes(self.engine, self.status).listener
        self._control = ControlSocket(places.daemon_socket(settings), self.engine, self.status)
        self._parts = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._control.claim()
        async with AsyncExitStack() as parts:
            parts.callback(self._control.release)  # its lock is the last thing to go
            await parts.enter_async_context(self.engine)
            parts.push_async_callback(self._control.stop_serving)
            parts.push_async_callback(self.listener.move_to, None)
            self._control.serve()
            await self.listener.move_to(self._first_settings.listen)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._parts.aclose()

    def status(self) -> Status:
        return structs.replace(self.engine.status(), simulated=self._simulated)

    async def reload(self, load: Callable[[], Settings]) -> None:
        try:
            settings = await off_loop(load)()
        except ConfigError as error:
            self.engine.reload_ok = False
            log.error("reload refused; the old settings stay", cause=str(error))
            return
        first = self._first_settings
        if (settings.state_dir, settings.control_socket) != (first.state_dir, first.control_socket):
            log.warning("state_dir and control_socket change only at a restart")
        await self.engine.reconfigure(settings)
        await self.listener.move_to(settings.listen)
        self.engine.reload_ok = True
        log.info("reloaded")


async def serve(files: Files, settings: Settings, load: Callable[[], Settings]) -> None:
    """Run until SIGTERM or SIGINT."""
    loop, signals, tasks = asyncio.get_running_loop(), asyncio.Queue[int](), Tasks()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, signals.put_nowait, number)
    log.info("starting", version=VERSION, dry_run=settings.eviction.dry_run)
    async with Daemon(files, settings) as daemon:
        daemon.engine.after_sample = tell = _status_teller(daemon.engine)
        systemd.notify("READY=1")
        tell()
        if period_s := systemd.watchdog_period_s():
            tasks.start(_feed_watchdog(daemon.engine, period_s))
        while await signals.get() == signal.SIGHUP:
            systemd.notify("RELOADING=1")
            await daemon.reload(load)
            systemd.notify("READY=1")
        systemd.notify("STOPPING=1")
        await tasks.stop()
    log.info("stopped")


def _status_teller(engine: Engine) -> Callable[[], None]:
    told: list[str] | None = None

    def tell() -> None:
        nonlocal told
        levels: list[str] = [watch.level for watch in engine.planner.watches.values()]
        if levels != told:
            told = levels
            counts = ", ".join(f"{count} {level}" for level, count in Counter(levels).items())
            systemd.notify(f"STATUS=Watching GPUs: {counts}" if levels else "STATUS=No GPU found")

    return tell


async def _feed_watchdog(engine: Engine, period_s: float) -> None:
    """Only a loop that completes samples feeds it."""
    while True:
        await engine.observer.sample()
        systemd.notify("WATCHDOG=1")
        await asyncio.sleep(period_s)
