"""Gathers everything that the checks look at."""

import asyncio
from typing import NamedTuple

from vrammon.machine.files import Files
from vrammon.machine.lineage import Lineages
from vrammon.machine.meminfo import read_host
from vrammon.machine.setup import Setup, read_setup
from vrammon.monitor.engine import Engine
from vrammon.policy.planner import Planner
from vrammon.settings import Settings
from vrammon.values.hardware import Host, Measure, Process
from vrammon.values.reports import Status


class Examination(NamedTuple):
    settings: Settings
    planner: Planner
    status: Status
    host: Host | None
    setup: Setup
    running_servers: list[Process]
    hidden_processes: int  # whose fdinfo may not be read

    @property
    def gpus(self) -> list[Measure]:
        return [watch.gpu for watch in self.planner.watches.values()]


def examine(files: Files, settings: Settings) -> Examination:
    async def look() -> Engine:
        async with Engine(files, settings, None, watching=False) as engine:
            return engine

    engine = asyncio.run(look())
    return Examination(
        settings,
        engine.planner,
        engine.status(),
        read_host(files),
        read_setup(files),
        Lineages(files).servers() if files.is_live else [],
        engine.observer.holders.denied,
    )
