"""The daemon's log on stderr. A reader that stops reading costs lines, and never stalls the loop."""

import logging
import os
import select
import threading
from contextlib import suppress
from queue import Full, Queue

from structlog import processors
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict

from vrammon.plumbing.log import LOGGER, log
from vrammon.plumbing.redaction import redact_output

STDERR = 2
MAX_WAITING_LINES = 1000
FLUSH_S = 1.0


class Stderr(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: Queue[bytes | None] = Queue(MAX_WAITING_LINES)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="vrammon-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Full:
            self._dropped += 1

    def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._writer.join(FLUSH_S)
        super().close()

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                while line:
                    select.select([], [STDERR], [])
                    line = line[os.write(STDERR, line) :]
            if self._dropped and self._lines.empty():
                dropped, self._dropped = self._dropped, 0
                log.warning("log lines were dropped while stderr was blocked", lines=dropped)


def _with_fields(_logger: object, severity: str, entry: EventDict) -> EventDict:
    # A GPU's `level` is a field of many lines, so the line's own is `severity`.
    return {"time": entry["time"], "severity": severity, **entry, **getattr(entry["_record"], "entry", {})}


def _formatter() -> logging.Formatter:
    if os.isatty(STDERR):
        return ProcessorFormatter(
            lambda _logger, severity, entry: f"{severity:<7} {entry['event']}",
            fmt="%(asctime)s %(message)s",
            datefmt="%H:%M:%S",
            keep_exc_info=True,
        )
    steps = processors.TimeStamper("iso", key="time"), _with_fields, processors.format_exc_info
    return ProcessorFormatter(
        processors=[*steps, ProcessorFormatter.remove_processors_meta, processors.JSONRenderer(default=str)]
    )


def log_to_stderr() -> Stderr:
    handler = Stderr()
    handler.setFormatter(_formatter())
    redact_output(handler)
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    LOGGER.setLevel(logging.INFO)
    return handler
