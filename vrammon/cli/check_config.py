import click

from vrammon.cli.common import Here, remark, works_here
from vrammon.doctor.setting_checks import idle_settings
from vrammon.machine.survey import survey
from vrammon.policy.levels import ignored_limits
from vrammon.policy.pressure import measure
from vrammon.settings import places
from vrammon.settings.schema import thresholds_for
from vrammon.settings.thresholds import CRITICAL_ABOVE
from vrammon.values.text import printable, size_text


@click.command("check-config")
@works_here(snapshots=True)
def command(here: Here) -> None:
    """Validate the configuration."""
    settings, path = here.settings, places.config_file(here.config)
    if all(threshold.level == "warning" for threshold in settings.thresholds.levels):
        explicit = any(each.above and each.above >= CRITICAL_ABOVE for each in settings.thresholds.levels)
        why = f" A warning of {CRITICAL_ABOVE:.0%} or more drops the default one." if explicit else ""
        remark(f"No critical level is in force, so only host_floor evicts.{why}")
    remark(*(f"{finding.problem} {finding.remedy}" for finding in idle_settings(settings)))
    sample = survey(here.files, settings, nvidia=False)
    for reading in sample.readings:
        gpu = measure(reading, sample.host, settings)
        for threshold in ignored_limits(thresholds_for(settings, gpu.card.id), gpu):
            remark(
                f"{threshold.level}.available_below is ignored for {gpu.card.id}, whose pool is {size_text(gpu.pool)}."
            )
    click.echo(printable(f"{path} is valid.") if path else "There is no configuration file, so the defaults apply.")
