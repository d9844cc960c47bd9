"""What the port and the socket see of the daemon."""

from typing import Protocol

from vrammon.monitor.watcher import Watcher
from vrammon.service.trend import Trend
from vrammon.values.reports import Status


class Service(Protocol):
    watcher: Watcher
    trend: Trend
    config: str | None  # as given
    caption: str | None

    def status(self) -> Status: ...

    async def reload(self) -> str | None: ...
