"""What pick, make-room and exec share: from the options to granted devices, or a failure that says why."""

import os
from typing import NamedTuple

import click

from vrammon.cli.common import NO, WRONG_CALL, Callback, Here, Typed, fail, remark, vendor_option
from vrammon.control.client import DaemonError
from vrammon.launch import asking, devices
from vrammon.launch.devices import NoSuchGpu, View
from vrammon.policy.masks import masks_for
from vrammon.settings import units
from vrammon.values.launches import Grant, Request

SIZE = Typed("size", units.size)

gpu_option = click.option("--gpu", default="auto", metavar="auto|N|ID", help="A device index, PCI address or UUID.")


class Choice(NamedTuple):
    view: View
    grants: tuple[Grant, ...]

    @property
    def masks(self) -> dict[str, str]:
        return masks_for([grant.device for grant in self.grants], self.view.sample.cards, self.view.environment)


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


def choose(here: Here, vendor: str | None, gpu: str, wish: Request, *, runtime: bool = True) -> Choice:
    """`wish` is the request without its devices. Without `runtime`, nothing is launched, so no index is needed."""
    vendor = vendor or devices.vendor_of(here.files, here.settings, gpu)
    view = devices.look(here.files, here.settings, os.environ, vendor, wake=True)
    try:
        found = devices.candidates(view, here.settings, vendor, gpu, runtime=runtime)
    except NoSuchGpu as error:
        fail(WRONG_CALL, *error.lines)
    if not found:
        fail(
            NO,
            f"There is no {f'{vendor.upper()} ' if vendor else ''}GPU that can be used from here.",
            *devices.remarks(view, vendor),
        )
    try:
        answer = asking.room(here.files, here.settings, wish.on(found), remark)
    except DaemonError as error:
        fail(NO, f"Nothing was done: {error}.")
    if not answer.grants:
        fail(NO, *answer.refusal)
    chosen_vendor = answer.grants[0].device.vendor
    if runtime:
        remark(*devices.remarks(view, chosen_vendor), *devices.fallback_remarks(view, found, answer.grants))
        if chosen_vendor == "nvidia" and (order := devices.order_remark(view, launching=wish.launch)):
            remark(order)
    return Choice(view, answer.grants)
