"""The logger. It writes to the standard library's `vrammon` logger and configures nothing global."""

import logging
from collections.abc import Hashable, MutableMapping
from typing import Any

import structlog

from vrammon.values.text import printable

LOGGER = logging.getLogger("vrammon")
LOGGER.addHandler(logging.NullHandler())


def _to_record(_logger: object, _method: str, entry: MutableMapping[str, Any]) -> dict[str, Any]:
    failure = entry.pop("exc_info", None)
    fields = " ".join(f"{key}={value!r}" for key, value in entry.items() if key != "event")
    return {"msg": printable(f"{entry['event']} {fields}".rstrip()), "extra": {"entry": entry}, "exc_info": failure}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    LOGGER, [_to_record], structlog.stdlib.BoundLogger, dict, cache_logger_on_first_use=True
)


class Trouble:
    """Logs a fault when it starts, changes or ends, and nothing while it lasts."""

    def __init__(self, failing: str, recovered: str, **fields: object) -> None:
        self._failing, self._recovered, self._fields = failing, recovered, fields
        self._kind: Hashable = None
        self.cause: str | None = None

    def report(self, cause: str | None, kind: Hashable = None) -> None:
        """`kind` tells faults apart where their wording changes from one time to the next."""
        kind = cause and (kind or cause)
        if kind != self._kind:
            if cause:
                log.warning(self._failing, **self._fields, cause=cause)
            else:
                log.info(self._recovered, **self._fields)
        self.cause, self._kind = cause, kind
