"""What pick, make-room and exec share."""

from collections.abc import Callable, Sequence

import click
from msgspec import structs

from vrammon.cli.common import NO, WRONG_CALL, Callback, Here, Typed, fail, remark, vendor_option
from vrammon.launch.devices import NoSuchGpu, Refusal
from vrammon.launch.granting import Granted, choices_in, grant
from vrammon.settings import units
from vrammon.values.launches import Request

SIZE = Typed("size", units.size)
EVERYTHING = "all"


def _size_or_all(text: str) -> int | str:
    return EVERYTHING if text.strip().lower() == EVERYTHING else units.size(text)


SIZE_OR_ALL = Typed("size", _size_or_all)

gpu_option = click.option(
    "--gpu", multiple=True, metavar="auto|N|ID", help="A device index, PCI address or UUID; or a list, for all of them."
)


def pick_options(*, evicts: bool) -> Callable[[Callback], Callback]:
    """Returns the options that choose devices. Only a command that `evicts` can need all of one."""
    need_help = "Memory needed on each device, such as 20GiB."
    if evicts:
        need_help = "Memory needed on each device, such as 20GiB; or `all`, to clear one GPU."
    options = (
        click.option("--engine", type=click.Choice(["vllm"], case_sensitive=False), help="Add advice for this engine."),
        click.option("--count", type=click.IntRange(1, 4096), default=1, metavar="N", help="How many devices."),
        click.option("--need", type=SIZE_OR_ALL if evicts else SIZE, default="0", help=need_help),
        gpu_option,
        vendor_option,
    )

    def decorate(callback: Callback) -> Callback:
        for option in options:
            callback = option(callback)
        return callback

    return decorate


def needing(request: Request, need: int | str) -> Request:
    """Returns the request with the need that the user gave: a size, or `all`."""
    if isinstance(need, int):
        return structs.replace(request, need=need)
    return structs.replace(request, everything=True)


def choose(here: Here, vendor: str | None, gpu: Sequence[str], wish: Request, *, runtime: bool = True) -> Granted:
    try:
        return grant(here.files, here.settings, vendor, choices_in(gpu), wish, remark, runtime=runtime)
    except Refusal as refusal:
        fail(WRONG_CALL if isinstance(refusal, NoSuchGpu) else NO, *refusal.lines)
