"""A discrete card that cannot be measured may hold a model, so no other GPU is the obvious one."""

import pytest

from tests.support.machines import APU, DGPU, DGPU2, add_discrete, add_halo
from vrammon.machine.files import Files
from vrammon.machine.reader import Reader
from vrammon.policy.state.ownership import obvious_gpu
from vrammon.settings import Settings

INTEL = 0x8086
NVIDIA = 0x10DE
AMD = 0x1002
ASPEED = 0x1A03


def obvious(machine):
    with Reader(Files(machine.root), Settings.from_dict({})) as reader:
        return obvious_gpu(reader.read().cards)


@pytest.mark.parametrize(
    ("address", "vendor", "driver", "expected"),
    [
        (DGPU, INTEL, "i915", []),
        (DGPU, NVIDIA, "nouveau", []),
        (DGPU, AMD, "radeon", []),
        (DGPU, NVIDIA, "vfio-pci", []),
        (DGPU, ASPEED, "ast", [APU]),
        ("0000:00:02.0", INTEL, "i915", [APU]),
    ],
)
def test_an_integrated_gpu_beside_another_display_function(machine, address, vendor, driver, expected):
    add_halo(machine)
    machine.add_function(address, vendor, 0x56A0, driver)
    assert obvious(machine) == expected


@pytest.mark.parametrize(("driver", "expected"), [("i915", []), ("vfio-pci", [DGPU2])])
def test_a_measured_card_beside_one_that_is_not(machine, driver, expected):
    add_discrete(machine, DGPU2)
    machine.add_function(DGPU, INTEL, 0x56A0, driver)
    assert obvious(machine) == expected
