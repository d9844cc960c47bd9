"""The daemon's log on stderr. A reader that stops reading costs lines, and never stalls the loop."""

import json
import logging
import os
import select
import threading
from contextlib import suppress
from datetime import UTC, datetime
from queue import Full, Queue

from vrammon.plumbing.log import LOGGER

STDERR = 2
MAX_WAITING_LINES = 1000
FLUSH_S = 1.0


class Stderr(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: Queue[bytes | None] = Queue(MAX_WAITING_LINES)
        self._dropped, self._on_terminal = 0, os.isatty(STDERR)
        self._writer = threading.Thread(target=self._write, name="vrammon-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(self._render(record))
        except Full:
            self._dropped += 1

    def close(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._writer.join(FLUSH_S)
        super().close()

    def _render(self, record: logging.LogRecord) -> bytes:
        time, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._on_terminal:
            return f"{time.astimezone():%H:%M:%S} {level:<7} {self.format(record)}\n".encode(errors="backslashreplace")
        entry = getattr(record, "entry", {"event": record.getMessage()})
        if record.exc_info:
            entry = entry | {"exception": logging.Formatter().formatException(record.exc_info)}
        # A GPU's `level` is a field of many lines, so the line's own is `severity`.
        line = {"time": time.isoformat(timespec="milliseconds"), "severity": level, "event": entry["event"], **entry}
        return json.dumps(line, default=str).encode() + b"\n"

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                while line:
                    select.select([], [STDERR], [])
                    line = line[os.write(STDERR, line) :]
            if self._dropped and self._lines.empty():
                dropped, self._dropped = self._dropped, 0
                entry = {"event": "log lines were dropped while stderr was blocked", "lines": dropped}
                LOGGER.warning("%s lines=%d", entry["event"], dropped, extra={"entry": entry})


def log_to_stderr() -> Stderr:
    handler = Stderr()
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    LOGGER.setLevel(logging.INFO)
    return handler
