import asyncio
import time
from pathlib import Path

import pytest

import vrammon
from tests.machine.asking import doctor, launch, sample
from tests.support.machines import APU, DGPU, DGPU2, RTX, RTX2, NvidiaSmi, add_discrete, add_halo, add_zfs, gib
from tests.support.waiting import require, soon
from vrammon.machine import pci
from vrammon.machine.drivers.amd import HIP
from vrammon.machine.files import Files
from vrammon.simulation.machine import KFD_NODES, SimulatedMachine, device_folder
from vrammon.values.text import GIB


@pytest.mark.parametrize(
    ("halo", "pressure", "combined", "available", "limit", "level"),
    [
        pytest.param({}, 0.016, 0.016, 120, "host", "ok", id="a full carve-out"),
        pytest.param({"gtt": (104, 110), "host": (125, 16)}, 0.946, 0.946, 6, "gtt", "critical", id="GTT runs out"),
        pytest.param({"gtt": (98, 124), "host": (125, 5)}, 0.951, 0.793, 5, "host", "critical", id="RAM runs out"),
        pytest.param({"vram": (92, 96), "gtt": (0, 16)}, 0.958, 0.821, 4, "vram", "critical", id="a large carve-out"),
        pytest.param({"vram": (24, 96), "gtt": (0, 16), "host": (31, 2)}, 0.25, 0.214, 72, "vram", "ok", id="roomy"),
        pytest.param({"vram": (1, 96), "gtt": (15, 16)}, 0.938, 0.143, 1, "gtt", "critical", id="kernel 6.14"),
        pytest.param({"gtt": (70, 124), "host": (125, 9), "CmaFree": 8}, 0.986, 0.571, 1, "host", "critical", id="CMA"),
        pytest.param({"gtt": (80, 124), "host": (125, 4), "GPUReclaim": 23}, 0.748, 0.651, 27, "host", "ok", id="pool"),
        pytest.param({"host": (125, 0.5)}, 0.016, 0.016, 0.5, "host", "critical", id="managed memory"),
        pytest.param({"gtt": (125, 124)}, 1, 1, 0, "gtt", "critical", id="used passes total"),
    ],
)
def test_an_apus_pressure(machine, halo, pressure, combined, available, limit, level):
    add_halo(machine, **halo)
    gpu = sample(machine)[APU]
    assert (gpu.pressure, gpu.combined) == pytest.approx((pressure, combined), abs=0.001)
    assert (gpu.name, gpu.gfx, gpu.available, gpu.limit, gpu.level) == (
        "Strix Halo",
        "gfx1151",
        available * GIB,
        limit,
        level,
    )


def test_settings_change_the_measure(machine):
    add_halo(machine, vram=(92, 96), gtt=(0, 16), host=(31, 10))
    assert sample(machine, pressure="combined")[APU].pressure == pytest.approx(92 / 112)
    assert sample(machine, gpus={APU: {"pool": "gtt"}}, host_reserve="4G")[APU].available == 6 * GIB
    assert sample(machine, gpus={APU: {"unified": False}})[APU].combined is None
    assert sample(machine, gpus={APU: {"ignore": True}}) == {}


@pytest.mark.parametrize(
    ("vram", "gtt", "offered", "available", "limit"),
    [
        pytest.param((1, 96), (0.5, 15.5), 15.5, 15, "gtt", id="kernel 6.14 passes over the carve-out"),
        pytest.param((1, 96), (12, 15.5), 96, 95, "vram", id="a later one does not, whatever is in GTT"),
        pytest.param((1, 8), (1, 12), 8, 7, "vram", id="kernel 6.1 keeps to a small one"),
        pytest.param((0.5, 0.5), (61, 124), 62, 1, "gtt", id="pages_limit below GTT"),
        pytest.param((0.5, 0.5), (70, 124), 62, 0, "gtt", id="Vulkan has gone past it"),
        pytest.param((0.5, 0.5), (10, 60), 120, 50, "gtt", id="pages_limit above GTT"),
        pytest.param((1, 32), (1, 60), 31, 30, "gtt", id="pages_limit near the carve-out"),
        pytest.param((1, 32), (1, 32), 16, 15, "gtt", id="pages_limit below two equal pools"),
        pytest.param((2, 32), (1, 32), 32, 30, "vram", id="two equal pools"),
        pytest.param((1, 96), (0.5, 15.5), 0, 95, "vram", id="KFD is silent"),
        pytest.param((1, 96), (0.5, 15.5), 2**30, 95, "vram", id="KFD is absurd"),
    ],
)
def test_the_size_that_kfd_offers_settles_the_pool_and_its_end(machine, vram, gtt, offered, available, limit):
    add_halo(machine, vram, gtt, offered=offered)
    gpu = sample(machine)[APU]
    assert (gpu.available, gpu.limit, gpu.level) == (available * GIB, limit, "ok" if available > 1 else "critical")
    assert "No device has" in launch(machine, available + 1)
    assert launch(machine, available) == {HIP: "0"}


def test_the_settings_overrule_the_pool_that_kfd_gives(machine):
    add_halo(machine, (1, 96), (15, 15.5), offered=15.5)
    assert sample(machine, gpus={APU: {"pool": "vram"}})[APU].available == 95 * GIB


@pytest.mark.parametrize("settings", [{"pressure": "combined"}, {"gpus": {APU: {"pool": "gtt"}}}])
def test_the_settings_overrule_the_end_that_kfd_gives(machine, settings):
    add_halo(machine, (0, 1), (61, 124), offered=62)
    gpu = sample(machine, **settings)[APU]
    assert (gpu.available, gpu.level) == (63 * GIB, "ok")


@pytest.mark.parametrize(
    ("vram", "gtt", "pages_limit", "offered", "remedies"),
    [
        (96, 15.5, 15.5, 15.5, []),
        (96, 31, 15.5, 96, []),
        (0.5, 124, 62, 62, ["ttm.pages_limit=32505856"]),
        (0.5, 124, 0, 62, ["ttm.pages_limit=32505856"]),
    ],
)
def test_doctor_says_that_vulkan_is_not_bound_by_kfds_size(machine, vram, gtt, pages_limit, offered, remedies):
    add_halo(machine, (0, vram), (0, gtt), offered=offered)
    machine.put("sys/module/ttm/parameters/pages_limit", int(pages_limit * GIB) // 4096)
    diagnosis = doctor(machine)
    assert "Vulkan is not bound" in " ".join(diagnosis.gpus[0].notes)
    assert [finding.remedy.split()[2].rstrip(",") for finding in diagnosis.findings] == remedies


@pytest.mark.parametrize(
    ("cache", "gtt_size", "is_named"), [(31, 48, True), (1, 48, False), (31, 28, False)], ids=["large", "small", "GTT"]
)
def test_a_large_zfs_cache_is_named_where_host_ram_is_the_limit(machine, cache, gtt_size, is_named):
    add_halo(machine, gtt=(26, gtt_size), host=(63, 4))
    add_zfs(machine, cache)
    assert sample(machine)[APU].available == min(4, gtt_size - 26) * GIB
    for text in (launch(machine, 10), " ".join(f"{each.problem} {each.remedy}" for each in doctor(machine).findings)):
        assert ("ZFS's cache holds 31.0 GiB" in text, "zfs_arc_max" in text) == (is_named, is_named)


@pytest.mark.parametrize("power", ["suspended", "suspending", "resuming"])
def test_a_card_in_runtime_suspend_says_so_and_offers_what_will_be_left_on_waking(machine, power):
    machine.add_amd(DGPU, 0x744C, 110000, gib(0, 24), gib(10, 32))
    add_halo(machine)
    for gpu in (DGPU, APU):
        machine.set_power(gpu, power)
    card, apu = sample(machine).values()
    assert (card.state, card.pressure, card.available, card.vram.used, apu.level) == ("asleep", None, None, None, "ok")
    assert "asleep" in card.cause and doctor(machine).findings == []
    assert (launch(machine, 14), launch(machine, 15)) == ({HIP: "0"}, {HIP: "1"})


@pytest.mark.parametrize("counter", ["vram_used", "gtt_used", "vram_total"])
def test_a_sleeping_card_without_its_counter_is_not_taken_for_empty(machine, counter):
    add_discrete(machine)
    machine.set_power(DGPU, "suspended")
    (machine.root / device_folder(DGPU) / f"mem_info_{counter}").unlink()
    assert "its memory is unknown: it is asleep" in launch(machine, 1)


async def test_a_sleeping_cards_figures_set_no_baseline(machine):
    async def move(power, vram, gtt, state):
        machine.set_power(DGPU, "suspending")
        await soon(lambda: monitor.gpus[0].state == "asleep")
        machine.set_used(DGPU, "vram", vram * GIB)
        machine.set_used(DGPU, "gtt", gtt * GIB)
        machine.set_power(DGPU, power)
        await asyncio.sleep(0.3)
        await soon(lambda: (monitor.gpus[0].state, monitor.gpus[0].level) == state)

    add_discrete(machine, used=22)
    settings = vrammon.Settings.from_dict({"interval": "100ms", "thresholds": {"critical": {"for": 0}}})
    async with vrammon.Monitor(settings, root=machine.root) as monitor:
        await move("suspended", 0, 22, ("asleep", "unknown"))
        await move("active", 22, 0, ("active", "critical"))
        assert monitor.gpus[0].contended is False
        machine.set_used(DGPU, "vram", 23.5 * GIB)
        await soon(lambda: monitor.gpus[0].contended)


PCI_IDS = """1002  Advanced Micro Devices, Inc. [AMD/ATI]
# A comment
\t7448  Navi 31 [Radeon Pro W7900]
\t\t1002 fe01  A board
\tfe01  Navi 99 [Radeon RX 9999/9999 XT]
\tfe02  Navi 98
10de  NVIDIA Corporation
\tfe03  Another maker's
"""


@pytest.mark.parametrize(
    ("device", "revision", "name"),
    [
        (0xFE01, "0xc8", "AMD Radeon RX 9999 XT"),
        (0xFE01, "0xcc", "AMD Radeon RX 9999"),
        (0xFE01, "0x01", "Radeon RX 9999/9999 XT"),
        (0xFE02, "0x01", "Navi 98"),
        (0xFE03, "0x01", "AMD GPU fe03"),
    ],
)
def test_a_radeons_name_comes_from_the_id_lists(machine, device, revision, name):
    machine.put(pci.RADEON_NAMES, "1.0.0\nFE01,\tC8,\tAMD Radeon RX 9999 XT\nFE01,\tCC,\tAMD Radeon RX 9999")
    machine.put(pci.PCI_NAMES[1], PCI_IDS)
    machine.add_amd(DGPU, device, 110000, gib(0, 24), gib(0, 32))
    machine.put(f"{device_folder(DGPU)}/revision", revision)
    assert sample(machine)[DGPU].name == name


def test_this_systems_own_list_names_a_card_under_another_root(machine):
    require(Path("/", pci.RADEON_NAMES).exists(), "libdrm's amdgpu.ids")
    machine.add_amd(DGPU, 0x73BF, 100300, gib(0, 16), gib(0, 32))
    machine.put(f"{device_folder(DGPU)}/revision", "0xc1")
    assert sample(machine)[DGPU].name == "AMD Radeon RX 6800 XT"


def test_gpus_are_listed_by_vendor_in_the_order_of_their_devices(machine):
    add_halo(machine)
    add_discrete(machine, DGPU2)
    add_discrete(machine, DGPU)
    NvidiaSmi(machine).add(RTX).add(RTX2)
    listed = [(gpu.id, *gpu.ordinals) for gpu in sample(machine).values()]
    assert listed == [(RTX, 0), (RTX2, 1), (APU, 0), (DGPU2, 1), (DGPU, 2)]


def test_a_discrete_cards_gtt_does_not_dilute_its_vram(machine):
    machine.add_amd(DGPU, 0x7480, 110002, gib(7.8, 8), gib(0.1, 16))
    gpu = sample(machine)[DGPU]
    assert (gpu.gfx, gpu.unified, gpu.combined, round(gpu.pressure, 3)) == ("gfx1102", False, None, 0.975)


@pytest.mark.parametrize(
    ("gfx", "device", "kernel", "evidence", "unified"),
    [
        (110500, 1, "6.1.0", {}, True),
        (90012, 1, "6.1.0", {}, True),
        (110001, 1, "7.2.0", {}, False),
        (None, 1, "6.1.0", {"gc": "11.0.1"}, True),
        (None, 1, "7.2.0", {"gc": "11.0.3"}, False),
        (None, 0x1638, "5.15.0", {}, True),
        (130100, 1, "7.2.0", {}, True),
        (130100, 1, "7.2.0", {"board_info": "type : cem"}, False),
        (130100, 1, "6.1.0", {"uma/carveout": 1}, True),
        (130100, 1, "6.1.0", {"mem_info_vram_vendor": "unknown"}, False),
        (130100, 1, "6.1.0", {"mem_info_vram_total": 0}, True),
        (90402, 0x74A0, "6.12.0", {}, True),
        (90402, 0x74B5, "6.12.0", {}, False),
        (130100, 1, "6.1.0", {}, None),
    ],
)
def test_unified_memory_is_recognised_from_whatever_evidence_there_is(folder, gfx, device, kernel, evidence, unified):
    machine = SimulatedMachine(folder / "other", kernel=kernel)
    machine.add_amd(DGPU, device, gfx, gib(0.49, 0.5), gib(1, 32))
    if "gc" in evidence:
        parts = zip(("major", "minor", "revision"), evidence["gc"].split("."), strict=True)
        evidence = {f"ip_discovery/die/0/GC/0/{part}": number for part, number in parts}
    for name, value in evidence.items():
        machine.put(f"{device_folder(DGPU)}/{name}", value)
    gpu = sample(machine)[DGPU]
    assert (gpu.unified, gpu.level) == (unified, {True: "ok", False: "critical", None: "unknown"}[unified])


def test_an_apu_with_no_vram_files_has_a_carve_out_of_zero(machine):
    machine.add_amd("0001:02:00.0", 0x74A0, 90402, None, gib(10, 40))
    (gpu,) = sample(machine).values()
    assert (gpu.vram.size, gpu.pressure, gpu.ordinals) == (0, 0.25, (0,))


@pytest.mark.parametrize("content", [None, "", "N/A", "-1", "1e9", "9" * 5000])
def test_an_unreadable_counter_is_unknown_for_that_gpu_alone(machine, content):
    add_discrete(machine, DGPU)
    add_discrete(machine, DGPU2, used=12)
    counter = machine.root / device_folder(DGPU) / "mem_info_vram_used"
    counter.unlink() if content is None else counter.write_text(content)
    broken, sound = sample(machine).values()
    assert (broken.state, broken.level, broken.pressure, broken.available) == ("unreadable", "unknown", None, None)
    assert "mem_info_vram_used" in broken.cause and sound.pressure == 0.5


def test_without_meminfo_an_apu_is_unknown_and_a_card_is_not(machine):
    add_discrete(machine)
    add_halo(machine)
    (machine.root / "proc/meminfo").unlink()
    assert [gpu.level for gpu in sample(machine).values()] == ["ok", "unknown"]


def test_ordinals_follow_kfd_with_partitions_and_skip_what_the_container_lacks(machine):
    for gpu, partitions in (("0000:63:00.0", 8), ("0000:43:00.0", 1), ("0000:03:00.0", 4)):
        add_discrete(machine, gpu, partitions=partitions)
    assert [gpu.ordinals for gpu in sample(machine).values()] == [tuple(range(8)), (8,), (9, 10, 11, 12)]
    (machine.root / "dev/dri/renderD136").unlink()
    assert [gpu.ordinals for gpu in sample(machine).values()] == [tuple(range(8)), (8, 9, 10, 11), ()]
    (machine.root / KFD_NODES).rename(machine.root / "gone")
    assert [gpu.ordinals for gpu in sample(machine).values()] == [None] * 3


async def test_a_slow_machine_does_not_pass_for_one_without_a_gpu(machine, monkeypatch):
    read = Files.read

    def read_slowly(files, path):
        time.sleep(1.2 * path.endswith("/class"))
        return read(files, path)

    add_discrete(machine)
    monkeypatch.setattr(Files, "read", read_slowly)
    async with vrammon.Monitor(root=machine.root) as monitor:
        assert [gpu.id for gpu in monitor.gpus] == [DGPU]
