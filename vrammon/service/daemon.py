"""The daemon from start to stop: its faces, its signals and its word to systemd."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec import structs

from vrammon.machine.files import Files
from vrammon.monitor.watcher import Watcher
from vrammon.plumbing.descriptor_store import DescriptorStore
from vrammon.plumbing.log import log
from vrammon.plumbing.sd_notify import notify
from vrammon.plumbing.tasks import Tasks
from vrammon.plumbing.threads import off_loop
from vrammon.service import systemd
from vrammon.service.control_socket import ControlSocket
from vrammon.service.installation import REPLACED, Installation
from vrammon.service.routes import Routes
from vrammon.service.trend import Trend
from vrammon.settings import ConfigError, Settings, places
from vrammon.settings.document import MAX_BYTES
from vrammon.values.reports import Status
from vrammon.values.version import VERSION

if TYPE_CHECKING:
    from vrammon.gate.gates import Gates

WATCH_CONFIG_S = 1.0
AFTER_ANSWERS_S = 20.0  # The rest of a stop takes less than this: hooks, children and the last writes to disk.


class Daemon:
    def __init__(
        self,
        files: Files,
        settings: Settings,
        load: Callable[[], Settings],
        config: str | None = None,
        *,
        simulated: bool = False,
        store: DescriptorStore | None = None,
    ) -> None:
        self._first_settings, self._load, self.config, self._simulated = settings, load, config, simulated
        self.watcher = Watcher(files, settings, places.daemon_state(settings), records_start=True)
        self.trend = Trend(self.watcher)
        self.caption: str | None = None  # for the page, in the demo
        self.listener = Routes(self).listener
        self._control = ControlSocket(places.daemon_socket(settings), self)
        self._installation = Installation()
        self._store = store or DescriptorStore()
        self._gates: Gates | None = None
        self._parts, self._reloading = AsyncExitStack(), asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._control.claim()
        async with AsyncExitStack() as parts:
            parts.callback(self._control.release)  # its lock is the last thing to go
            await parts.enter_async_context(self.watcher)
            parts.push_async_callback(self.listener.move_to, None)
            parts.push_async_callback(self._close_gates)
            parts.push_async_callback(self._control.stop_serving)
            self._control.serve()
            await self._open_gates()
            await self.listener.move_to(self._first_settings.listen)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._parts.aclose()

    def status(self) -> Status:
        return structs.replace(self.watcher.status(), simulated=self._simulated)

    async def reload(self) -> str | None:
        """Returns why it was refused."""
        async with self._reloading:
            try:
                settings = await off_loop(self._read_settings)()
            except ConfigError as error:
                self.watcher.reload_refused = str(error)
                log.error("reload refused; the old settings stay", cause=str(error))
                return str(error)
            first = self._first_settings
            if (settings.state_dir, settings.control_socket) != (first.state_dir, first.control_socket):
                log.warning("state_dir and control_socket change only at a restart")
            self.watcher.configure(settings)
            await self._open_gates()
            await self.listener.move_to(settings.listen)
            self.watcher.reload_refused = None
            log.info("reloaded")
            return None

    async def finish_answers(self, hurry: asyncio.Event) -> None:
        """Serves until no answer is running, `stop_timeout` has passed or `hurry` is set. Then it closes the gates."""
        if self._gates:
            timeout_s = self.watcher.settings.stop_timeout_s
            # This makes systemd wait as long as the configuration says, whatever the unit's TimeoutStopSec.
            notify(f"EXTEND_TIMEOUT_USEC={round((timeout_s + AFTER_ANSWERS_S) * 1e6)}")
            await self._gates.stop(timeout_s, hurry)

    def _read_settings(self) -> Settings:
        if self._installation.is_replaced:
            raise ConfigError(REPLACED)
        return self._load()

    async def _open_gates(self) -> None:
        if self._gates is None and any(server.gates for server in self.watcher.settings.servers):
            from vrammon.gate.gates import Gates

            self._gates = Gates(self.watcher, places.daemon_state(self._first_settings), self._store)
        if self._gates:
            await self._gates.configure()
        self._store.drop_inherited()

    async def _close_gates(self) -> None:
        if self._gates:
            await self._gates.stop(0, asyncio.Event())


async def serve(
    files: Files, settings: Settings, load: Callable[[], Settings], config: str | None, *, watch_config: bool
) -> None:
    """Run until SIGTERM or SIGINT. Reloads that are asked for while one runs become one."""
    loop = asyncio.get_running_loop()
    tasks = Tasks()
    stop = asyncio.Event()
    hurry = asyncio.Event()
    reload = asyncio.Event()

    def on_stop_signal() -> None:
        if stop.is_set():
            hurry.set()
        stop.set()

    loop.add_signal_handler(signal.SIGTERM, on_stop_signal)
    loop.add_signal_handler(signal.SIGINT, on_stop_signal)
    loop.add_signal_handler(signal.SIGHUP, reload.set)
    log.info("starting", version=VERSION, dry_run=settings.eviction.dry_run)
    if watch_config:
        tasks.start(_watch_config(config, reload, lambda: load() == settings))
    try:
        async with Daemon(files, settings, load, config, store=DescriptorStore.inherit()) as daemon:
            notify("READY=1")
            _keep_systemd_told(daemon.watcher)
            tasks.start(_keep_reloading(daemon, reload))
            await stop.wait()
            notify("STOPPING=1")
            await tasks.stop()
            await daemon.finish_answers(hurry)
    finally:
        await tasks.stop()
        # Closing the loop restores the defaults, by which a late signal would kill the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        loop.remove_signal_handler(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    log.info("stopped")


async def _keep_reloading(daemon: Daemon, wanted: asyncio.Event) -> None:
    while await wanted.wait():
        wanted.clear()
        notify("RELOADING=1")
        try:
            await daemon.reload()
        except Exception as error:  # no file may end the daemon, or its reloads
            daemon.watcher.reload_refused = "vrammon has an internal error; see its log"
            log.error("internal error in a reload", exc_info=error)
        notify("READY=1")


async def _watch_config(given: str | None, changed: asyncio.Event, is_as_loaded: Callable[[], bool]) -> None:
    """By its content: Kubernetes swaps a link to a folder, and an editor may replace the file."""

    def content() -> bytes | None:
        with suppress(OSError), Path(places.config_file(given) or "").open("rb") as file:
            return file.read(MAX_BYTES + 1)
        return None

    loaded = seen = await off_loop(content)()
    with suppress(ConfigError):
        loaded = seen if await off_loop(is_as_loaded)() else None  # it may have changed during the start
    while True:
        await asyncio.sleep(WATCH_CONFIG_S)
        before, seen = seen, await off_loop(content)()
        if seen == before != loaded and seen is not None:  # twice the same, so it is not half written
            loaded = seen
            changed.set()


def _keep_systemd_told(watcher: Watcher) -> None:
    """Only a loop that completes its rounds feeds the watchdog."""
    told_levels, fed_at, period_s = None, float("-inf"), systemd.watchdog_period_s()

    def tell() -> None:
        nonlocal told_levels, fed_at
        if (levels := watcher.measured.levels) != told_levels:
            told_levels = levels
            counts = ", ".join(f"{count} {level}" for level, count in Counter(levels).items())
            notify(f"STATUS=Watching GPUs: {counts}" if levels else "STATUS=No GPU found")
        if period_s and time.monotonic() - fed_at >= 0.9 * period_s:
            fed_at = time.monotonic()
            notify("WATCHDOG=1")

    watcher.sleep_no_longer_than(period_s or float("inf"))
    watcher.duties.append(tell)
