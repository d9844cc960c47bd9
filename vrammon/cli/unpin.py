import click

from vrammon.cli.by_hand import give
from vrammon.cli.common import NAME, Here, works_here
from vrammon.values.demands import Unpin


@click.command("unpin")
@click.argument("name", type=NAME)
@works_here()
def command(here: Here, name: str) -> None:
    """Undo a pin."""
    give(here, Unpin(name))
