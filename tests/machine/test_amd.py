import time

import pytest

import vrammon
from tests.support.machines import APU, DGPU, DGPU2, add_discrete, add_halo, gib
from vrammon.machine.files import Files
from vrammon.simulation.machine import KFD_NODES, SimulatedMachine, device_folder
from vrammon.values.text import GIB


def sample(machine, **settings):
    return {gpu.id: gpu for gpu in vrammon.sample(vrammon.Settings.from_dict(settings), root=machine.root)}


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
