import os
from collections.abc import Iterable
from pathlib import Path

import click

from vrammon.cli.common import NO, WRONG_CALL, config_option, fail, remark, root_option
from vrammon.machine.files import Files
from vrammon.settings import ConfigError, places
from vrammon.values.text import printable


@click.command("setup")
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--print", "only_print", is_flag=True, help="Only print the configuration that it would write.")
@click.option("--no-gates", is_flag=True, help="Give the servers no gates.")
@config_option
@root_option
def command(yes: bool, only_print: bool, no_gates: bool, config: str | None, root: str | None) -> None:
    """Find the servers, write the configuration, and start the service."""
    from vrammon.setup import editing, starting, telling, units
    from vrammon.setup.proposal import propose

    files, named, is_root = Files(root or "/"), places.named_config(config), os.geteuid() == 0
    path = Path(os.path.abspath(named or (places.system_config() if is_root else places.user_config())))
    try:
        proposal = propose(files, path, gates=not no_gates)
    except ConfigError as error:
        fail(WRONG_CALL, *str(error).splitlines())
    except OSError as error:
        fail(WRONG_CALL, _explained(error))
    if only_print:
        remark(*telling.findings(proposal, gates=not no_gates))
        click.echo(proposal.after, nl=False)
        return

    _say(telling.findings(proposal, gates=not no_gates))
    try:
        start = starting.start_for(files, proposal.settings, path, is_named=bool(named))
    except (OSError, units.ServiceError) as error:
        fail(NO, *f"Nothing was done: {_explained(error)}".splitlines())
    plan = [*telling.changes(proposal), *start.plan]
    _say(["", *plan] if plan else [])
    if plan and not yes and not _is_confirmed():
        fail(NO, "Nothing was done. `--yes` goes on without asking.")
    try:
        start.before_writing()
        editing.write_privately(path, proposal.before, proposal.after, units.group())
        start.after_writing()
    except (OSError, ConfigError, units.ServiceError) as error:
        fail(NO, *f"It did not finish: {_explained(error)}".splitlines())
    _say(["", *start.result, *telling.next_steps(proposal, for_the_service=bool(units.group()))])


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line))


def _explained(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def _is_confirmed() -> bool:
    try:
        return click.confirm("Go on?", default=True)
    except click.Abort:  # Ctrl-C, or nobody is there to answer
        click.echo()
        return False
