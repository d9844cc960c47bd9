import click

from vrammon.cli.by_hand import give
from vrammon.cli.common import Here, works_here
from vrammon.values.demands import Pause


@click.command("resume")
@works_here()
def command(here: Here) -> None:
    """End a pause."""
    give(here, Pause(None))
