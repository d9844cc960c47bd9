import asyncio

import click
from msgspec import structs

from vrammon.cli.common import NO, WRONG_CALL, Here, fail, load_settings, works_here
from vrammon.settings import Settings, units


@click.command("run")
@click.option("--listen", metavar="HOST:PORT", help="Where to serve /metrics and the page, or off.")
@click.option("--dry-run", is_flag=True, help="Decide and report, but unload nothing.")
@works_here()
def command(here: Here, listen: str | None, dry_run: bool) -> None:
    """Run the daemon."""
    from vrammon.service.control_socket import AlreadyRunning
    from vrammon.service.daemon import serve
    from vrammon.service.logs import log_to_stderr
    from vrammon.service.systemd import keep_capabilities_from_children

    def with_flags(settings: Settings) -> Settings:
        eviction = structs.replace(settings.eviction, dry_run=dry_run or settings.eviction.dry_run)
        address = settings.listen if listen is None else units.listen_address(listen)
        return structs.replace(settings, listen=address, eviction=eviction)

    try:
        settings = with_flags(here.settings)
    except ValueError as error:
        fail(WRONG_CALL, f"--listen: {error}")
    keep_capabilities_from_children()
    log = log_to_stderr()
    try:
        asyncio.run(serve(here.files, settings, lambda: with_flags(load_settings(here.config))))
    except AlreadyRunning as error:
        fail(NO, f"Not starting: {error}.")
    finally:
        log.close()
