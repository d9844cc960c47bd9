"""What unload, pause, resume, pin and unpin share."""

from collections.abc import Callable

import click

from vrammon.cli.common import NO, WRONG_CALL, Here, Typed, fail
from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import GiveOrder
from vrammon.settings.section import duration_between
from vrammon.values.demands import Order
from vrammon.values.launches import Answer
from vrammon.values.text import printable

DURATION = Typed("duration", duration_between("100ms", "365d"))
NO_DAEMON = "No daemon is watching this machine; `vrammon setup` starts one."


def give(here: Here, order: Order) -> None:
    def ask() -> Answer:
        done = ask_daemon(here.settings, GiveOrder(here.files.root, order))
        return done.answer if done else Answer(refusal=(NO_DAEMON,))

    report(ask)


def report(ask: Callable[[], Answer]) -> None:
    try:
        answer = ask()
    except DaemonError as error:
        fail(NO, error.sentence)
    for line in answer.lines:
        click.echo(printable(line))
    if answer.refusal:
        fail(WRONG_CALL if answer.unknown_name else NO, *answer.refusal)
