"""The logger. It writes to the standard library's `vrammon` logger and configures nothing global."""

import logging
from collections.abc import Hashable, MutableMapping
from typing import Any

import structlog

from vrammon.values.text import printable

LOGGER = logging.getLogger("vrammon")
LOGGER.addHandler(logging.NullHandler())

_render_fields = structlog.processors.KeyValueRenderer()


def _to_record(logger: object, method: str, entry: MutableMapping[str, Any]) -> dict[str, Any]:
    """A program that embeds vrammon gets a plain message, and the daemon's formatter gets the fields."""
    failure, event = entry.pop("exc_info", None), entry.pop("event")
    message = printable(f"{event} {_render_fields(logger, method, entry)}".rstrip())
    return {"msg": message, "extra": {"entry": {"event": event, **entry}}, "exc_info": failure}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    LOGGER, [_to_record], structlog.stdlib.BoundLogger, dict, cache_logger_on_first_use=True
)


class Fault:
    """Logs a fault when it starts, changes or ends, and nothing while it lasts."""

    def __init__(self, failing: str, recovered: str, **fields: object) -> None:
        self._failing, self._recovered, self._fields = failing, recovered, fields
        self._kind: Hashable = None
        self.cause: str | None = None

    def report(self, cause: str | None, kind: Hashable = None, **more: Any) -> None:
        """`kind` tells faults apart where their wording changes from one time to the next."""
        kind = cause and (kind or cause)
        if kind != self._kind:
            if cause:
                log.warning(self._failing, **self._fields, cause=cause, **more)
            else:
                log.info(self._recovered, **self._fields)
        self.cause, self._kind = cause, kind
