import pytest

from tests.machine.asking import doctor, launch, sample
from tests.support.machines import DGPU, DGPU2, add_arc
from vrammon.machine.drivers.intel import AFFINITY, PCI_ORDER
from vrammon.values.text import GIB

IGPU = "0000:00:02.0"


def test_size_and_use_come_from_the_root_of_the_dmem_cgroup(machine):
    add_arc(machine, DGPU, used=11.25)
    add_arc(machine, DGPU2, used=6, size=24)
    seen = [(gpu.vendor, gpu.unified, gpu.pressure, gpu.available, gpu.level) for gpu in sample(machine).values()]
    assert seen == [("intel", False, 0.9375, 0.75 * GIB, "critical"), ("intel", False, 0.25, 18 * GIB, "ok")]
    assert launch(machine, 8) == {AFFINITY: "1"} and doctor(machine).findings == []


def test_a_cards_tiles_add_up(machine):
    add_arc(machine)
    machine.put("sys/fs/cgroup/dmem.capacity", f"drm/{DGPU}/vram0 {8 * GIB}\ndrm/{DGPU}/vram1 {8 * GIB}")
    machine.put("sys/fs/cgroup/dmem.current", f"drm/{DGPU}/vram0 {GIB}\ndrm/{DGPU}/vram1 {3 * GIB}")
    assert sample(machine)[DGPU].pressure == 0.25


@pytest.mark.parametrize("missing", [["capacity", "current"], ["capacity"]], ids=["no dmem", "a container's cgroup"])
def test_without_dmems_root_it_is_unknown_and_doctor_says_what_it_needs(machine, missing):
    add_arc(machine)
    for name in missing:
        (machine.root / f"sys/fs/cgroup/dmem.{name}").unlink()
    gpu, (finding,) = sample(machine)[DGPU], doctor(machine).findings
    assert (gpu.state, gpu.level, gpu.available) == ("unreadable", "unknown", None)
    assert "6.14" in finding.remedy and "CONFIG_CGROUP_DMEM" in finding.remedy


@pytest.mark.parametrize("driver", ["xe", "i915"])
def test_an_integrated_gpu_and_its_virtual_functions_stay_out(machine, driver):
    for gpu in (IGPU, "0000:00:02.1"):
        add_arc(machine, gpu, size=0, driver=driver)
    add_arc(machine)
    assert list(sample(machine)) == [DGPU] and doctor(machine).findings == []


def test_a_sleeping_card_says_so_and_can_be_launched_on(machine):
    add_arc(machine)
    machine.set_power(DGPU, "suspended")
    gpu = sample(machine)[DGPU]
    assert (gpu.state, gpu.pressure, launch(machine, 8)) == ("asleep", None, {AFFINITY: "0"})


@pytest.mark.parametrize(
    ("inherited", "index", "mask"),
    [
        ({}, "1", "1"),
        ({AFFINITY: "2,1"}, "0", "1"),
        ({PCI_ORDER: "1"}, "2", "2"),
        ({PCI_ORDER: "1", AFFINITY: "0,2"}, "1", "2"),
    ],
)
def test_the_mask_counts_every_gpu_that_level_zero_does(machine, monkeypatch, inherited, index, mask):
    add_arc(machine, IGPU, size=0)
    add_arc(machine, DGPU, size=0, driver="i915")
    add_arc(machine, DGPU2)
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    assert launch(machine, 1) == launch(machine, 1, index) == {AFFINITY: mask}
    assert [(each.subject, "Bind it to xe" in each.remedy) for each in doctor(machine).findings] == [(DGPU, True)]


def test_a_card_whose_render_node_a_container_lacks_has_no_number(machine):
    (machine.root / "dev/dri" / add_arc(machine, DGPU, size=24)).unlink()
    add_arc(machine, DGPU2)
    assert launch(machine, 1) == {AFFINITY: "0"} and sample(machine)[DGPU].ordinals == ()
    assert "No device has" in launch(machine, 16)
