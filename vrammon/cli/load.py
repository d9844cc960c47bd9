import click

from vrammon.cli.by_hand import NO_DAEMON, report
from vrammon.cli.common import NAME, Here, remark, works_here
from vrammon.control.client import ask_daemon
from vrammon.control.messages import AskLoad
from vrammon.values.launches import Answer


@click.command("load")
@click.argument("name", type=NAME)
@works_here()
def command(here: Here, name: str) -> None:
    """Load a model or start a service. The daemon makes room first, as it does for a request."""

    def ask() -> Answer:
        done = ask_daemon(here.settings, AskLoad(here.files.root, name), remark)
        return done.answer if done else Answer(refusal=(NO_DAEMON,))

    report(ask)
