import click

from vrammon.cli.choosing import SIZE, choose, gpu_option
from vrammon.cli.common import Here, vendor_option, works_here
from vrammon.values.launches import Request
from vrammon.values.text import size_text


@click.command("make-room")
@click.argument("size", type=SIZE)
@vendor_option
@gpu_option
@click.option("--dry-run", is_flag=True, help="Say what would go, and unload nothing.")
@works_here()
def command(here: Here, size: int, vendor: str | None, gpu: tuple[str, ...], dry_run: bool) -> None:
    """Evict idle models until SIZE is available, or none if it cannot be."""
    for grant in choose(here, vendor, gpu, Request(need=size, evict=True, dry_run=dry_run), runtime=False).grants:
        if grant.available >= size:
            click.echo(f"{size_text(grant.available)} available on {grant.device.gpu}")
        else:
            click.echo(f"{size_text(size)} could be made available on {grant.device.gpu}")
