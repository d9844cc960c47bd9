"""`exec --hold`, for a program that is already running."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from os import PathLike

from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import GiveOrder
from vrammon.launch import asking
from vrammon.launch.devices import NoSuchGpu, Refusal
from vrammon.launch.granting import choices_in, grant
from vrammon.machine.files import Files
from vrammon.plumbing.log import LOGGER
from vrammon.settings import places, units
from vrammon.values.demands import Amend
from vrammon.values.launches import Request
from vrammon.values.reports import Gpu


def program_name() -> str:
    name = os.path.basename(sys.argv[0]) if sys.argv else ""
    return name[:200] if name.isprintable() and name[:1] not in "-" else "python"


def _is_a_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@contextmanager
def reserve(
    size: int | str, *, gpu: int | str | None = None, wait: float | str | None = None, root: str | PathLike[str] = "/"
) -> Iterator[Gpu]:
    """Make room for `size`, and keep it from gates and launches for as long as the block lasts. This blocks.

    Raises MemoryError if the room cannot be had within `wait`, and ValueError for a bad argument or configuration.
    """
    if not all(isinstance(each, str) or _is_a_number(each) for each in (size, wait or 0)):
        raise ValueError('size is a number of bytes or a text such as "16GiB", and wait is seconds or such as "1h"')
    if not os.path.isdir(root):
        raise ValueError(f"root: {os.fspath(root)!r} is not a directory")
    need = units.size(size if isinstance(size, str) else f"{int(size)}B")
    wait_s = units.duration(wait if isinstance(wait, str) else f"{wait or 0:f}")
    choices = choices_in([] if gpu is None else [str(gpu)])
    if len(choices) > 1:
        raise ValueError("gpu names one device; reserve each in a block of its own")
    files, settings = Files(root), places.load_settings(None, LOGGER.warning)
    request = Request(need=need, evict=True, launch=True, hold=True, wait_s=wait_s, who=program_name())
    try:
        granted = grant(files, settings, None, choices, request, LOGGER.info)
    except Refusal as refusal:
        raise (ValueError if isinstance(refusal, NoSuchGpu) else MemoryError)(str(refusal)) from None
    if not granted.reservation:
        LOGGER.warning("room was made, but with no daemon nothing keeps this memory from other programs")
    try:
        gpus = asking.status(files, settings, LOGGER.info).gpus
        yield next(each for each in gpus if each.id == granted.grants[0].device.gpu)
    finally:
        if granted.reservation:
            with suppress(DaemonError):
                ask_daemon(settings, GiveOrder(files.root, Amend(granted.reservation, released=True)))
