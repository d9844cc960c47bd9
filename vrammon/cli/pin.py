import click

from vrammon.cli.by_hand import DURATION, give
from vrammon.cli.common import NAME, Here, works_here
from vrammon.values.demands import PinOrder


@click.command("pin")
@click.argument("name", type=NAME)
@click.option("--for", "seconds", type=DURATION, help="How long. Default: until it is unpinned.")
@works_here()
def command(here: Here, name: str, seconds: float | None) -> None:
    """Keep a model, or all of a server's, from being evicted."""
    give(here, PinOrder(name, seconds))
