"""`vrammon setup`: surveys the machine, asks, and then writes the configuration and starts the daemon."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vrammon.cli.common import NO, WRONG_CALL, config_option, fail, remark, root_option
from vrammon.machine.files import Files
from vrammon.settings import ConfigError, places
from vrammon.values.text import printable

if TYPE_CHECKING:
    from vrammon.setup.offers import Offer
    from vrammon.setup.proposal import Proposal
    from vrammon.setup.starting import Start

NOT_CONFIRMED = "Nothing was done. `--yes` continues without asking."


@click.command("setup")
@click.option("--yes", is_flag=True, help="Proceed without asking. Only --service adds a service.")
@click.option("--service", "names", multiple=True, metavar="NAME", help="Add this unit or container as a service.")
@click.option("--dry-run", is_flag=True, help="Start the daemon with dry_run: true, so that it evicts nothing.")
@click.option("--print", "only_print", is_flag=True, help="Only print the configuration that setup would write.")
@click.option("--no-gates", is_flag=True, help="Give the servers no gates.")
@config_option
@root_option
def command(
    yes: bool,
    names: tuple[str, ...],
    dry_run: bool,
    only_print: bool,
    no_gates: bool,
    config: str | None,
    root: str | None,
) -> None:
    """Find the servers, write the configuration, and start the daemon."""
    from vrammon.setup import starting, telling
    from vrammon.setup.proposal import propose, survey_of

    if names and no_gates:
        fail(WRONG_CALL, "A service needs a gate, so --service cannot be used with --no-gates.")
    files = Files(root or "/")
    named_config = places.named_config(config)
    usual_config = places.system_config() if os.geteuid() == 0 else places.user_config()
    path = Path(os.path.abspath(named_config or usual_config))
    gates = not no_gates
    with _failing_with(WRONG_CALL):
        survey = survey_of(files, path, services=gates)
        offers = [offer for offer in survey.offers if offer.entry]
        agreed = [offer for offer in offers if any(map(offer.is_called, names))]
        proposal = propose(survey, agreed, gates=gates, dry_run=dry_run)
    say = remark if only_print else _say
    say(*telling.findings(proposal, gates=gates))
    _check_names(names, proposal, agreed)
    if only_print:
        remark(*(telling.how_to_add(offer) for offer in offers if offer not in agreed))
        remark(*telling.gates_without_gpus(proposal, files))
        click.echo(proposal.after, nl=False)
        return

    with _failing_with(NO, "Nothing was done: "):
        start = starting.start_for(files, survey.settings, path, is_named=bool(named_config))
    if not yes:
        agreed = [offer for offer in offers if offer in agreed or _ask(telling.question(offer), default=False)]
        with _failing_with(WRONG_CALL):
            proposal = propose(survey, agreed, gates=gates, dry_run=dry_run)
    _say(*(telling.how_to_add(offer) for offer in offers if offer not in agreed))
    _carry_out(proposal, start, asks=not yes)
    _say(*telling.gates_without_gpus(proposal, files))


def _check_names(names: Iterable[str], proposal: "Proposal", agreed: Sequence["Offer"]) -> None:
    """Ends the command if a `--service` is neither offered nor in the configuration already."""
    from vrammon.discovery.sightings import names_in

    configured = names_in(proposal.survey.settings)
    for name in names:
        if not any(offer.is_called(name) for offer in agreed) and configured.isdisjoint((name, f"{name}.service")):
            remedy = "Start it, and give the name of its unit or container."
            fail(WRONG_CALL, f"Nothing was done: no service called {name} was found. {remedy}")


def _carry_out(proposal: "Proposal", start: "Start", *, asks: bool) -> None:
    """Shows every change, asks once, and makes them."""
    from vrammon.discovery.permission import NO_PERMISSION, needed_permission
    from vrammon.setup import editing, permitting, telling, units

    with _failing_with(NO, "Nothing was done: "):
        permission = needed_permission(proposal.settings) if start.is_systems_service else NO_PERMISSION
    plan = [*telling.changes(proposal), *permitting.plan(permission), *start.plan]
    if plan:
        _say("", *plan)
        if asks and not _ask("Continue?", default=True):
            fail(NO, NOT_CONFIRMED)
    with _failing_with(NO, "It did not finish: "):
        start.before_writing()
        editing.write_privately(proposal.survey.path, proposal.survey.before, proposal.after, units.group())
        permitting.install(permission)
        start.after_writing()
    _say("", *start.result, *permitting.remarks(permission))
    _say(*telling.next_steps(proposal, for_the_daemon=bool(units.group())))


@contextmanager
def _failing_with(status: int, prefix: str = "") -> Iterator[None]:
    """Turns an error that `setup` expects into its message and an exit status."""
    from vrammon.setup.units import ServiceError

    try:
        yield
    except (OSError, ConfigError, ServiceError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        fail(status, *f"{prefix}{cause}".splitlines())


def _say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def _ask(question: str, *, default: bool) -> bool:
    try:
        return click.confirm(printable(question), default=default)
    except click.Abort:  # The user pressed Ctrl-C, or nobody is there to answer.
        click.echo()
        fail(NO, NOT_CONFIRMED)
