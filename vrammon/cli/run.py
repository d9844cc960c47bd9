import asyncio
import gc
import sys

import click
from msgspec import structs

from vrammon.cli.common import NO, WRONG_CALL, Here, fail, works_here
from vrammon.settings import Settings, places, units

COLLECT_AFTER = 700  # allocations, as Python has it: garbage must not add to what stays resident


@click.command("run")
@click.option("--listen", metavar="HOST:PORT", help="Where to serve /metrics and the page, or off.")
@click.option("--dry-run", is_flag=True, help="Decide and report, but unload nothing.")
@click.option("--watch-config", is_flag=True, help="Reload when the configuration changes, without a signal.")
@works_here(strict=True)
def command(here: Here, listen: str | None, dry_run: bool, watch_config: bool) -> None:
    """Run the daemon."""
    _do_without("rich")
    from vrammon.service.control_socket import AlreadyRunning
    from vrammon.service.daemon import serve
    from vrammon.service.logs import log_to_stderr
    from vrammon.service.systemd import keep_capabilities_from_children

    def with_flags(settings: Settings) -> Settings:
        eviction = structs.replace(settings.eviction, dry_run=dry_run or settings.eviction.dry_run)
        address = settings.listen if listen is None else units.listen_address(listen)
        return structs.replace(settings, listen=address, eviction=eviction)

    def load() -> Settings:
        return with_flags(places.load_settings(here.config))

    try:
        settings = with_flags(here.settings)
    except ValueError as error:
        fail(WRONG_CALL, f"--listen: {error}")
    keep_capabilities_from_children()
    gc.freeze()
    gc.set_threshold(COLLECT_AFTER)
    log = log_to_stderr()
    try:
        asyncio.run(serve(here.files, settings, load, here.config, watch_config=watch_config))
    except AlreadyRunning as error:
        fail(NO, f"Not starting: {error}.")
    finally:
        log.close()


def _do_without(module: str) -> None:
    """structlog imports rich if it can, for tracebacks that the daemon never draws. That is 5 MiB."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
