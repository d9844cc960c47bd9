"""Keeps what requests and replies say out of the daemon's log.

A library's message or an exception's text may quote a header, a URL or a body, and there is no telling which do.
So the log gets only what comes from code: the logger's name, the line that logged, exception types and stack frames.
"""

import logging
import os
import sys
import threading
import traceback

from vrammon.plumbing.log import LOGGER, log

LIBRARY_EVENT = "a library reported a problem; its text is withheld"
MAX_CAUSES = 8  # Exceptions of one chain. The limit also ends a chain that runs in a circle.


def redact_output(handler: logging.Handler) -> None:
    """Redacts every record that the handler gets, and the exceptions that Python would print itself."""
    handler.addFilter(_redact)
    sys.excepthook = lambda _type, error, _traceback: _print_fatal(error)
    sys.unraisablehook = lambda report: _log_uncaught(report.exc_value)
    threading.excepthook = lambda report: _log_uncaught(report.exc_value)


def _print_fatal(error: BaseException) -> None:
    """Prints the exception that ends the daemon. By then the log's handler has been closed."""
    traceback.print_exception(_without_text(error, MAX_CAUSES))


def _log_uncaught(error: BaseException | None) -> None:
    log.error("internal error", exc_info=error)


def _redact(record: logging.LogRecord) -> bool:
    if record.name != LOGGER.name:
        source = f"{record.filename}:{record.lineno}"
        record.entry = {"event": LIBRARY_EVENT, "logger": record.name, "source": source}
        record.msg = f"{LIBRARY_EVENT} logger={record.name!r} source={source!r}"
        record.args = ()
    if record.exc_info and record.exc_info[1]:
        error = _without_text(record.exc_info[1], MAX_CAUSES)
        record.exc_info = type(error), error, error.__traceback__
        record.exc_text = None
    return True


def _without_text(error: BaseException, causes_left: int) -> BaseException:
    """Returns an exception that prints with the same type name, frames and causes, but without the text."""
    original = type(error)
    lookalike = type(original.__qualname__, (Exception,), {"__module__": original.__module__})
    text = "text withheld"
    if isinstance(error, OSError) and isinstance(error.errno, int):
        text = os.strerror(error.errno)
    redacted: BaseException = lookalike(text)
    cause = _cause_of(error)
    if cause is not None and causes_left:
        redacted.__cause__ = _without_text(cause, causes_left - 1)
    return redacted.with_traceback(error.__traceback__)


def _cause_of(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        first: BaseException = error.exceptions[0]
        return first
    if error.__suppress_context__:
        return error.__cause__
    return error.__context__
