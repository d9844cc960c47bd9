import os

import click

from vrammon.cli.common import NO, Here, fail, remark, vendor_option, works_here
from vrammon.launch import devices
from vrammon.machine.reader import Reader


@click.command("count")
@vendor_option
@click.option("--physical", is_flag=True, help="Count PCI functions, whatever the runtimes see.")
@click.option("--at-least", type=click.IntRange(0), default=0, metavar="N", help="Exit 1 if there are fewer devices.")
@works_here(snapshots=True)
def command(here: Here, vendor: str | None, physical: bool, at_least: int) -> None:
    """Print how many devices HIP, CUDA or Level Zero sees."""
    with Reader(here.files, here.settings) as reader:
        reader.only_vendor = vendor
        if physical:
            reader.discover()
            count = sum(vendor in (None, card.vendor) for card in reader.cards)
        else:
            seen = devices.look(reader, here.settings, os.environ)
            vendor = vendor or devices.preferred_vendor(seen)
            count = len(seen.of_vendor(vendor))
            remark(*devices.remarks(seen, vendor))
    click.echo(count)
    if count < at_least:
        fail(NO, f"Too few GPUs: found {count}, and need at least {at_least}.")
