"""The public face of the loop, for programs that embed it."""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from typing import Self

from prometheus_client.registry import Collector

from vrammon.hooks import actions
from vrammon.hooks.dispatcher import Subscriber
from vrammon.machine.files import Files
from vrammon.monitor.collector import Figures, VrammonCollector
from vrammon.monitor.engine import Engine
from vrammon.monitor.report import gpu_report
from vrammon.plumbing.log import log
from vrammon.servers.embedded import Embedded
from vrammon.settings import Settings
from vrammon.settings.entries import EVENTS, HOOK_TIMEOUT_S
from vrammon.values.launches import Device, Request
from vrammon.values.models import Server
from vrammon.values.pci import pci_address
from vrammon.values.reports import Event, Gpu


def sample(settings: Settings | None = None, *, root: str | PathLike[str] = "/") -> list[Gpu]:
    """Read every GPU once. This blocks; in a running `Monitor`, use its `gpus`."""

    async def look() -> list[Gpu]:
        async with Engine(Files(root), settings or Settings(), None, watching=False) as engine:
            return list(engine.status().gpus)

    with ThreadPoolExecutor(1) as thread:  # the caller's thread may have a loop of its own
        return thread.submit(asyncio.run, look()).result()


class Monitor:
    """Watches the GPUs and evicts for as long as its `async with` block lasts."""

    def __init__(self, settings: Settings | None = None, *, root: str | PathLike[str] = "/") -> None:
        settings = settings or Settings()
        self._engine = Engine(Files(root), settings, settings.state_dir)
        self._engine.after_sample = self._publish
        self._published: Figures | None = None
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
        figures = self._figures()
        return list(figures.status.gpus) if figures else []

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
        return self._engine.observer.hooks.subscribe(
            Subscriber(label, actions.function(callback, timeout), events, repeat)
        )

    def add_server(self, server: Server) -> None:
        """Offer this program's own models for eviction."""
        self._engine.observer.fleet.add(Embedded(server))

    def collector(self) -> Collector:
        """The daemon's series, for a Prometheus registry of your own. It may be scraped from any thread."""
        return VrammonCollector(self._figures)

    async def make_room(self, size: int, gpu: str | None = None) -> Gpu | None:
        """Evict until `size` bytes are available, and return that GPU. If they cannot be had, return None."""
        if self._thread is None:
            raise RuntimeError("make_room needs a running Monitor; call it inside `async with`")
        watches = self._engine.planner.watches
        if not isinstance(size, int | float) or not isinstance(gpu, str | None):
            raise TypeError("size is a number of bytes, and gpu is a Gpu's id or None")
        if size < 0:
            raise ValueError("size cannot be negative")
        ids = [pci_address(gpu)] if gpu else list(watches)
        if gpu and ids[0] not in watches:
            raise ValueError(f"there is no GPU {gpu}; there are: {', '.join(watches) or 'none'}")
        devices = tuple(
            Device(gpu=each, vendor=watches[each].gpu.card.vendor, index=index, mask_index=index)
            for index, each in enumerate(ids)
        )
        answer = await self._engine.rooms.grant(Request(devices=devices, need=int(size), evict=True), lambda _: None)
        if not answer.grants:
            log.warning("no room was made", reason=" ".join(line.strip() for line in answer.refusal))
            return None
        return gpu_report(self._engine.planner, answer.grants[0].device.gpu)

    def _publish(self) -> None:
        self._published = self._engine.figures()

    def _figures(self) -> Figures | None:
        """Another thread must not walk the loop's state, nor wait for the loop, so it gets the last sample's copy."""
        if self._thread is None:
            return None
        if self._thread == threading.get_ident():
            return self._engine.figures()
        return None if self._engine.observer.is_stalled else self._published
