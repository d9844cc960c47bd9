import click

from vrammon.cli.choosing import SIZE_OR_ALL, choose, gpu_option, needing
from vrammon.cli.common import Here, vendor_option, works_here
from vrammon.values.launches import Request
from vrammon.values.text import size_text


@click.command("make-room")
@click.argument("size", type=SIZE_OR_ALL)
@vendor_option
@gpu_option
@click.option("--dry-run", is_flag=True, help="Say which models would be evicted, and unload nothing.")
@works_here()
def command(here: Here, size: int | str, vendor: str | None, gpu: tuple[str, ...], dry_run: bool) -> None:
    """Evict idle models until SIZE is available. If that is impossible, none is evicted. `all` clears one GPU."""
    request = needing(Request(evict=True, dry_run=dry_run), size)
    for grant in choose(here, vendor, gpu, request, runtime=False).grants:
        if grant.available >= request.need:
            click.echo(f"{size_text(grant.available)} available on {grant.device.gpu}")
        else:
            click.echo(f"{size_text(request.need)} could be made available on {grant.device.gpu}")
