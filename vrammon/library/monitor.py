"""The public face of the loop, for programs that embed it."""

import threading
from collections.abc import Callable, Collection, Iterable
from os import PathLike
from typing import Self

from prometheus_client.registry import Collector

from vrammon.hooks import actions
from vrammon.hooks.dispatcher import Subscriber
from vrammon.library.reserving import program_name
from vrammon.machine.files import Files
from vrammon.machine.reader import Reader
from vrammon.metrics.collector import VrammonCollector
from vrammon.metrics.series import Point, points
from vrammon.monitor.alone import serve_once
from vrammon.monitor.watcher import Watcher
from vrammon.plumbing.log import log
from vrammon.servers.embedded import Embedded
from vrammon.settings import Settings
from vrammon.settings.entries import HOOK_TIMEOUT_S
from vrammon.values.demands import Refresh
from vrammon.values.launches import Device, Request
from vrammon.values.models import Server
from vrammon.values.pci import pci_address
from vrammon.values.reports import EVENTS, Event, Gpu, Status


def sample(settings: Settings | None = None, *, root: str | PathLike[str] = "/") -> list[Gpu]:
    """Read every GPU once. This blocks; in a running `Monitor`, use its `gpus`."""
    settings = settings or Settings()
    with Reader(Files(root), settings) as reader:
        return list(serve_once(reader, settings, Refresh()).view.status.gpus)


class Monitor:
    """Watches the GPUs and evicts for as long as its `async with` block lasts."""

    def __init__(self, settings: Settings | None = None, *, root: str | PathLike[str] = "/") -> None:
        settings = settings or Settings()
        self._engine = Watcher(Files(root), settings, settings.state_dir)
        self._engine.duties.append(self._publish)
        self._published: Status | None = None
        self._thread: int | None = None  # the loop's, while it runs
        self._entered = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Monitor runs once; make a new one")
        self._entered = True
        await self._engine.__aenter__()
        self._thread = threading.get_ident()
        self._publish()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._thread = None
        await self._engine.__aexit__()

    @property
    def gpus(self) -> list[Gpu]:
        """The latest readings; none while it is not running."""
        status = self._status()
        return list(status.gpus) if status else []

    def subscribe(
        self,
        callback: Callable[[Event], object],
        *,
        events: Collection[str] | None = None,
        timeout: float = HOOK_TIMEOUT_S,
        repeat: float | None = None,
    ) -> Callable[[], None]:
        """Call back with each event, or each of `events`. A plain function runs in a thread. Returns its undoing."""
        events = [events] if isinstance(events, str) else events
        if unknown := set(events or ()) - set(EVENTS):
            raise ValueError(f"unknown events {sorted(unknown)}; give a list of some of {', '.join(EVENTS)}")
        if timeout <= 0 or (repeat is not None and repeat <= 0):
            raise ValueError("timeout and repeat are seconds, and must be more than 0")
        label = getattr(callback, "__qualname__", type(callback).__name__)
        return self._engine.hooks.subscribe(Subscriber(label, actions.function(callback, timeout), events, repeat))

    def add_server(self, server: Server) -> None:
        """Offer this program's own models for eviction."""
        self._engine.connections.add(Embedded(server))
        if self._thread is not None:
            self._engine.announce_servers()

    def collector(self) -> Collector:
        """The daemon's series, for a Prometheus registry of your own. It may be scraped from any thread."""
        return VrammonCollector(self._points)

    async def make_room(self, size: int, gpu: str | None = None) -> Gpu | None:
        """Evict until `size` bytes are available, and return that GPU. If they cannot be had, return None.

        It reserves nothing, so it can be called for each request.
        """
        if self._thread is None:
            raise RuntimeError("make_room needs a running Monitor; call it inside `async with`")
        gpus = {each.id: each for each in self.gpus}
        if not isinstance(size, int | float) or not isinstance(gpu, str | None):
            raise TypeError("size is a number of bytes, and gpu is a Gpu's id or None")
        if size < 0:
            raise ValueError("size cannot be negative")
        ids = [pci_address(gpu)] if gpu else list(gpus)
        if gpu and ids[0] not in gpus:
            raise ValueError(f"there is no GPU {gpu}; there are: {', '.join(gpus) or 'none'}")
        devices = tuple(
            Device(gpu=each, vendor=gpus[each].vendor, index=index, mask_index=index) for index, each in enumerate(ids)
        )
        answer = await self._engine.ask(Request(devices=devices, need=int(size), evict=True, who=program_name()))
        if not answer.grants:
            log.warning("no room was made", reason=" ".join(line.strip() for line in answer.refusal))
            return None
        return next((each for each in self.gpus if each.id == answer.grants[0].device.gpu), None)

    def _publish(self) -> None:
        self._published = self._engine.status()

    def _points(self) -> Iterable[Point]:
        status = self._status()
        return points(self._engine, status) if status else ()

    def _status(self) -> Status | None:
        """Another thread must not walk the loop's state, nor wait for the loop, so it gets the last round's copy."""
        if self._thread is None:
            return None
        if self._thread == threading.get_ident():
            return self._engine.status()
        return None if self._engine.is_stalled else self._published
