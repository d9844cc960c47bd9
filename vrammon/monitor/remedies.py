"""Adds to the policy's view what to do about each GPU that is gone or cannot be measured.

The drivers know the remedies, and the policy knows no driver.
"""

from msgspec import structs

from vrammon.machine.drivers import DRIVERS
from vrammon.policy.inputs.observations import GONE
from vrammon.policy.view import View
from vrammon.values.hardware import Measure

IF_GONE = "Look in `dmesg`. If it was removed, reload vrammon."


def with_remedies(view: View) -> View:
    if all(gpu.pressure is not None for gpu in view.measures):
        return view
    remedies = {gpu.card.id: _remedy_for(gpu) for gpu in view.measures}
    gpus = tuple(structs.replace(gpu, remedy=remedies[gpu.id]) for gpu in view.status.gpus)
    return structs.replace(view, status=structs.replace(view.status, gpus=gpus))


def _remedy_for(gpu: Measure) -> str | None:
    if gpu.cause == GONE:
        return IF_GONE
    if gpu.pressure is not None or gpu.state == "asleep" or gpu.card.withheld:
        return None
    return DRIVERS[gpu.card.vendor].remedy(gpu)
