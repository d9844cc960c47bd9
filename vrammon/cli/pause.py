import click

from vrammon.cli.by_hand import DURATION, give
from vrammon.cli.common import Here, works_here
from vrammon.values.demands import Pause


@click.command("pause")
@click.argument("duration", type=DURATION, default="1h")
@works_here()
def command(here: Here, duration: float) -> None:
    """Pause automatic eviction for DURATION (1h). The host_floor limit and the emergency level still evict."""
    give(here, Pause(duration))
