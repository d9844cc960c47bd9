"""Nothing that a request or a reply says reaches the log, whoever does the logging."""

import json
import subprocess
import sys

import pytest

from vrammon.plumbing.redaction import LIBRARY_EVENT

# The secret is an argument, because a traceback shows the lines of the program.
DAEMON = """
import asyncio, atexit, logging, sys, threading, warnings
from vrammon.plumbing.log import log
from vrammon.service.logs import log_to_stderr

handler = log_to_stderr()
atexit.register(handler.close)
secret = sys.argv[1]

def fail():
    try:
        {}[secret]
    except KeyError as error:
        raise ExceptionGroup(secret, [OSError(2, secret, secret), error])

def caught():
    try:
        fail()
    except Exception as error:
        return error

async def fail_in_a_callback():
    asyncio.get_running_loop().call_soon(int, secret)

class Finalised:
    def __del__(self):
        int(secret)
"""


def stderr_of(statement):
    argv = [sys.executable, "-c", DAEMON + statement, "s3cret"]
    text = subprocess.run(argv, capture_output=True, text=True, timeout=60).stderr
    assert "s3cret" not in text
    return text


def logged_by(statement):
    return [json.loads(line) for line in stderr_of(statement).splitlines()]


def test_a_librarys_line_keeps_its_logger_and_loses_its_text():
    lines = logged_by(
        "logging.getLogger('aiohttp.websocket').warning('protocols %r', secret)\n"
        "logging.getLogger('other').error(secret, exc_info=caught(), stack_info=True)\n"
        "warnings.warn(secret)\n"
        "asyncio.run(fail_in_a_callback())"
    )
    assert [line["logger"] for line in lines] == ["aiohttp.websocket", "other", "py.warnings", "asyncio"]
    assert {line["event"] for line in lines} == {LIBRARY_EVENT}


@pytest.mark.parametrize(
    "statement",
    [
        "log.error('internal error', exc_info=caught())",
        "t = threading.Thread(target=fail); t.start(); t.join()",
    ],
    ids=["logged", "in a thread"],
)
def test_a_traceback_keeps_its_types_and_frames_and_loses_its_texts(statement):
    (line,) = logged_by(statement)
    assert "FileNotFoundError: No such file or directory" in line["exception"]
    assert "in fail\n" in line["exception"]
    assert line["exception"].endswith("ExceptionGroup: text withheld")


def test_the_exception_that_ends_the_daemon_is_shown_after_the_log_has_closed():
    assert stderr_of("handler.close(); fail()").endswith("ExceptionGroup: text withheld\n")


def test_an_exception_in_a_finaliser_loses_its_text():
    (line,) = logged_by("Finalised()")
    assert line["exception"].endswith("ValueError: text withheld")
