"""What pick, make-room and exec share."""

from collections.abc import Sequence

import click

from vrammon.cli.common import NO, WRONG_CALL, Callback, Here, Typed, fail, remark, vendor_option
from vrammon.launch.devices import NoSuchGpu, Refusal
from vrammon.launch.granting import Granted, choices_in, grant
from vrammon.settings import units
from vrammon.values.launches import Request

SIZE = Typed("size", units.size)

gpu_option = click.option(
    "--gpu", multiple=True, metavar="auto|N|ID", help="A device index, PCI address or UUID; or a list, for all of them."
)


def pick_options(callback: Callback) -> Callback:
    for option in (
        click.option("--engine", type=click.Choice(["vllm"], case_sensitive=False), help="Add advice for this engine."),
        click.option("--count", type=click.IntRange(1, 4096), default=1, metavar="N", help="How many devices."),
        click.option("--need", type=SIZE, default="0", help="Memory needed on each device, such as 20GiB."),
        gpu_option,
        vendor_option,
    ):
        callback = option(callback)
    return callback


def choose(here: Here, vendor: str | None, gpu: Sequence[str], wish: Request, *, runtime: bool = True) -> Granted:
    try:
        return grant(here.files, here.settings, vendor, choices_in(gpu), wish, remark, runtime=runtime)
    except Refusal as refusal:
        fail(WRONG_CALL if isinstance(refusal, NoSuchGpu) else NO, *refusal.lines)
