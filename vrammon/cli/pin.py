import click

from vrammon.cli.by_hand import DURATION, give
from vrammon.cli.common import NAME, Here, works_here
from vrammon.values.demands import PinOrder


@click.command("pin")
@click.argument("name", type=NAME)
@click.option("--for", "seconds", type=DURATION, help="How long the pin lasts. Default: until `vrammon unpin`.")
@works_here()
def command(here: Here, name: str, seconds: float | None) -> None:
    """Protect a model from eviction. A server's name means all of its models."""
    give(here, PinOrder(name, seconds))
