import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrammon.machine.drivers import DRIVERS
from vrammon.machine.drivers.amd import CUDA, HIP, ROCR
from vrammon.machine.drivers.intel import AFFINITY
from vrammon.values.hardware import Card, Partition


def cards(vendor):
    uuids = ("GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44")
    return [Card(id=str(n), vendor=vendor, name="", partitions=(Partition(n, uuid),)) for n, uuid in enumerate(uuids)]


@pytest.mark.parametrize(
    ("vendor", "environment", "seen"),
    [
        ("amd", {}, "0123"),
        ("amd", {ROCR: ""}, ""),
        ("amd", {ROCR: "3,1"}, "31"),
        ("amd", {ROCR: "1,2,9,3"}, "12"),
        ("amd", {ROCR: "1,2,1,3"}, "12"),
        ("amd", {ROCR: "gpu-BB,0,GPU-aa,1"}, "20"),
        ("amd", {HIP: ""}, ""),
        ("amd", {HIP: "1,1,2,x,3"}, "12"),
        ("amd", {HIP: "GPU-bb33,gpu-aa11"}, "2"),
        ("amd", {HIP: "-1"}, ""),
        ("amd", {ROCR: "3,2", HIP: "1"}, "2"),
        ("amd", {CUDA: "2"}, "2"),
        ("amd", {CUDA: "2", HIP: "1"}, "1"),
        ("nvidia", {ROCR: "", HIP: ""}, "0123"),
        ("nvidia", {CUDA: ""}, ""),
        ("nvidia", {CUDA: "2, 0,-1,1"}, "20"),
        ("nvidia", {CUDA: "0,1,0"}, ""),
        ("nvidia", {CUDA: "GPU-bb,GPU-aa2,GPU-aa"}, "21"),
        ("intel", {AFFINITY: ""}, "0123"),
        ("intel", {AFFINITY: "3,9,1.0"}, "13"),
    ],
)
def test_masks_apply_as_in_the_runtimes(vendor, environment, seen):
    assert "".join(device.gpu for device in DRIVERS[vendor].visible(cards(vendor), environment)) == seen


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
@pytest.mark.parametrize("inherited", [{}, {ROCR: "3,1,2"}, {HIP: "3,1"}, {CUDA: "2,3"}, {ROCR: "2,0", CUDA: "1"}])
def test_the_masks_to_set_select_that_very_device_and_never_conflict(vendor, inherited):
    for device in DRIVERS[vendor].visible(cards(vendor), inherited):
        environment = inherited | DRIVERS[vendor].mask([device], cards(vendor), inherited)
        assert [seen.gpu for seen in DRIVERS[vendor].visible(cards(vendor), environment)] == [device.gpu]
        assert vendor == "nvidia" or environment.get(CUDA, environment[HIP]) == environment[HIP]


@pytest.mark.parametrize("vendor", DRIVERS)
@given(st.dictionaries(st.sampled_from([ROCR, HIP, CUDA, AFFINITY]), st.text("0123,- GPUab\x00٣", max_size=12)))
def test_any_mask_gives_each_device_at_most_once(vendor, environment):
    gpus = [device.gpu for device in DRIVERS[vendor].visible(cards(vendor), environment)]
    assert len(gpus) == len(set(gpus))
