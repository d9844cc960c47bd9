"""What `status`, `doctor` and `exec` would find on a simulated machine, without the cost of starting a command."""

import vrammon
from vrammon.doctor.diagnosis import diagnose
from vrammon.launch.devices import Refusal
from vrammon.launch.granting import grant
from vrammon.machine.files import Files
from vrammon.values.launches import Request
from vrammon.values.text import GIB


def sample(machine, **settings):
    return {gpu.id: gpu for gpu in vrammon.sample(vrammon.Settings.from_dict(settings), root=machine.root)}


def doctor(machine, **settings):
    return diagnose(Files(machine.root), vrammon.Settings.from_dict(settings))


def launch(machine, need=0, *choices, **settings):
    """The variables that it would set for `need` GiB, or the text of its refusal."""
    wish = Request(need=int(need * GIB))
    try:
        return grant(Files(machine.root), vrammon.Settings.from_dict(settings), None, choices, wish, print).masks
    except Refusal as refusal:
        return str(refusal)
