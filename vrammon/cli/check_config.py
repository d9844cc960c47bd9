import click

from vrammon.cli.common import Here, remark, works_here
from vrammon.machine.survey import survey
from vrammon.policy.levels import ignored_limits
from vrammon.policy.pressure import measure
from vrammon.settings import places
from vrammon.settings.schema import thresholds_for
from vrammon.values.text import printable, size_text


@click.command("check-config")
@works_here(snapshots=True)
def command(here: Here) -> None:
    """Validate the configuration."""
    settings, path = here.settings, places.config_file(here.config)
    if all(threshold.level == "warning" for threshold in settings.thresholds.levels):
        remark("No critical level is in force, so only host_floor evicts. A warning above 90% drops the default one.")
    for server in settings.servers:
        if server.kind == "command" and not server.busy and not server.interrupt:
            remark(f"{server.name} is never evicted until it has a `busy` command or `interrupt: true`.")
    sample = survey(here.files, settings, nvidia=False)
    for reading in sample.readings:
        gpu = measure(reading, sample.host, settings)
        for threshold in ignored_limits(thresholds_for(settings, gpu.card.id), gpu):
            remark(
                f"{threshold.level}.available_below is ignored for {gpu.card.id}, whose pool is {size_text(gpu.pool)}."
            )
    click.echo(printable(f"{path} is valid.") if path else "There is no configuration file, so the defaults apply.")
