import click

from vrammon.cli.common import Here, remark, works_here
from vrammon.doctor.setting_checks import idle_settings, ignored_thresholds, open_gates
from vrammon.machine.reader import Reader
from vrammon.policy.gpus.levels import ignored_limits
from vrammon.policy.gpus.pressure import measure
from vrammon.settings import places
from vrammon.settings.schema import thresholds_for
from vrammon.values.text import printable, size_text


@click.command("check-config")
@works_here(snapshots=True, strict=True)
def command(here: Here) -> None:
    """Validate the configuration."""
    settings, path = here.settings, places.config_file(here.config)
    levels = settings.thresholds.levels
    if settings.eviction.when != "running_out" and all(threshold.level == "warning" for threshold in levels):
        why = " The warning level is above the default critical level, which is therefore dropped." * (
            "critical" in settings.thresholds.overtaken
        )
        remark(f"No critical level is in force, so pressure evicts only below host_floor.{why}")
    findings = [*idle_settings(settings), *ignored_thresholds(settings), *open_gates(settings)]
    remark(*(f"{finding.problem} {finding.remedy}" for finding in findings))
    sample = Reader(here.files, settings).read_without_asking()
    for reading in sample.readings:
        gpu = measure(reading, sample.host, settings)
        for threshold in ignored_limits(thresholds_for(settings, gpu.card.id), gpu):
            remark(
                f"{threshold.level}.available_below is ignored for {gpu.card.id}, whose pool is {size_text(gpu.pool)}."
            )
    click.echo(printable(f"{path} is valid.") if path else "There is no configuration file, so the defaults apply.")
