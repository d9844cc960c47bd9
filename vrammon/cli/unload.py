import os

import click

from vrammon.cli.by_hand import report
from vrammon.cli.choosing import gpu_option
from vrammon.cli.common import NAME, WRONG_CALL, Here, fail, remark, works_here
from vrammon.launch import asking, devices
from vrammon.launch.granting import choices_in
from vrammon.machine.reader import Reader
from vrammon.values.demands import UnloadDemand


@click.command("unload")
@click.argument("names", nargs=-1, type=NAME, metavar="[NAME]...")
@click.option("--all", "every", is_flag=True, help="Every model.")
@gpu_option
@works_here()
def command(here: Here, names: tuple[str, ...], every: bool, gpu: tuple[str, ...]) -> None:
    """Unload models now. A server's name means all of its models. Busy and pinned models stay."""
    if names and every:
        fail(WRONG_CALL, "Give names or --all, not both.")
    if not (names or every):
        fail(WRONG_CALL, "Name the models or servers to unload, or give --all. `vrammon status` lists them.")
    removal = UnloadDemand(names, _ids(here, choices_in(gpu)))
    report(lambda: asking.removal(here.files, here.settings, removal, remark))


def _ids(here: Here, choices: list[str]) -> tuple[str, ...]:
    if not choices:
        return ()
    with Reader(here.files, here.settings) as reader:
        seen = devices.look(reader, here.settings, os.environ)
    try:
        found = (devices.candidates(seen, here.settings, None, [choice], runtime=False) for choice in choices)
        return tuple(dict.fromkeys(device.gpu for each in found for device in each))
    except devices.NoSuchGpu as error:
        fail(WRONG_CALL, *error.lines)
