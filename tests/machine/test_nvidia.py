import pytest

import vrammon
from tests.support.machines import RTX, RTX2, NvidiaSmi, add_discrete, gib
from vrammon.machine.drivers import nvidia_streams
from vrammon.machine.drivers.nvidia_streams import QuietGaps
from vrammon.values.text import GIB, MIB


@pytest.fixture
def smi(machine):
    return NvidiaSmi(machine)


def test_pressure_counts_what_the_driver_reserves(machine, smi):
    smi.add(name="Card, with a comma", apps=[(5022, "/usr/bin/ffmpeg -key secret", 503), (7, "x", "[N/A]")])
    (gpu,) = vrammon.sample(root=machine.root)
    assert (gpu.name, gpu.available, gpu.vram.used) == ("Card, with a comma", 14468 * MIB, 1908 * MIB)
    assert [(each.name, each.pid, each.bytes) for each in gpu.holders] == [("ffmpeg", 5022, 503 * MIB), ("x", 7, None)]


def test_a_gpu_without_memory_figures_is_unified(machine, smi):
    smi.add("000f:01:00.0", ["[N/A]"] * 3, "NVIDIA GB10")
    machine.set_host(*gib(120, 90))
    (gpu,) = vrammon.sample(root=machine.root)
    assert (gpu.unified, gpu.pressure, gpu.available, gpu.limit) == (True, 0.25, 90 * GIB, "host")


@pytest.mark.parametrize(
    ("shown", "mig"), [("[N/A]", "Enabled"), ("[Insufficient Permissions]", "[N/A]"), ("ERR!", "")]
)
def test_any_other_non_number_is_unknown(machine, smi, shown, mig):
    smi.add(memory=[shown] * 3, mig=mig)
    (gpu,) = vrammon.sample(root=machine.root)
    assert (gpu.state, gpu.pressure, bool(gpu.unified)) == ("unreadable", None, False) and shown in gpu.cause


def test_a_lost_card_that_ends_the_answer_does_not_hide_the_others(machine, smi):
    smi.add(RTX, lost=True).add(RTX2)
    assert [(gpu.state, gpu.ordinals) for gpu in vrammon.sample(root=machine.root)] == [
        ("unreadable", (0,)),
        ("active", (1,)),
    ]


def test_a_card_that_the_container_lacks_has_no_ordinal(machine, smi):
    smi.add(RTX, hidden=True).add(RTX2)
    assert [gpu.ordinals for gpu in vrammon.sample(root=machine.root)] == [(0,), ()]


@pytest.mark.parametrize(
    ("mode", "cause"), [("no driver", "status 9"), ("hang", "no answer"), ("garbage", "no answer")]
)
def test_a_failing_nvidia_smi_is_unknown_with_its_cause(machine, smi, monkeypatch, mode, cause):
    monkeypatch.setattr(nvidia_streams, "SLOW_START_S", 1)
    smi.add().behave(mode)
    (gpu,) = vrammon.sample(root=machine.root)
    assert gpu.level == "unknown" and cause in gpu.cause


def test_it_is_not_started_for_functions_that_are_no_usable_gpu(machine, smi):
    add_discrete(machine)
    machine.add_function(RTX, 0x10DE, 0x2684, "vfio-pci")
    machine.add_function("0000:01:00.1", 0x10DE, 0x22BA, "snd_hda_intel", 0x040300)
    machine.add_function("0000:02:00.0", 0x10DE, 0x1AF1, "nvidia", 0x068000)
    assert len(vrammon.sample(root=machine.root)) == 1 and smi.calls() == []


def test_a_sleeping_card_is_not_asked(machine, smi):
    smi.add().set_power("suspended")
    assert [gpu.state for gpu in vrammon.sample(root=machine.root)] == ["asleep"] and smi.calls() == []
    smi.add(RTX2)
    assert [gpu.state for gpu in vrammon.sample(root=machine.root)] == ["asleep", "active"]
    assert all(f"--id={RTX2}" in line for _, line in smi.calls())


def test_an_idle_card_gets_gaps_and_ever_fewer_if_it_does_not_sleep():
    gaps = QuietGaps()
    quiet = [second for second in range(1200) if gaps.update(awake=True, idle=True, now=second)]
    assert [second for second in quiet if second - 1 not in quiet] == [10, 210, 970]


def test_a_card_in_use_gets_no_gap():
    gaps = QuietGaps()
    assert not any(gaps.update(awake=True, idle=False, now=second) for second in range(1000))
