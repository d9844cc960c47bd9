import asyncio
import os
import resource
import shutil

import pytest

import vrammon
from tests.machine.asking import doctor, launch, sample
from tests.support.fake_nvidia_smi import LOSSES
from tests.support.machines import RTX, RTX2, NvidiaSmi, add_arc, add_discrete, gib
from tests.support.waiting import is_running, soon
from vrammon.machine.drivers import nvidia_streams
from vrammon.machine.drivers.nvidia import CUDA, ORDER, PCI_ORDER
from vrammon.machine.drivers.nvidia_streams import QuietGaps
from vrammon.machine.files import Files
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB, MIB

RTX3 = "0000:af:00.0"
IDLE, HALF, FULL = (16376, 434, 2), (16376, 0, 8188), (16376, 434, 15800)


@pytest.fixture
def smi(machine):
    return NvidiaSmi(machine)


def watch(machine):
    return vrammon.Monitor(vrammon.Settings.from_dict({"interval": "100ms"}), root=machine.root)


def pressures(monitor):
    return {gpu.id: gpu.pressure for gpu in monitor.gpus}


def streams(smi):
    return [line for pid, line in smi.calls("--loop-ms") if is_running(pid)]


# Readings


def test_pressure_counts_what_the_driver_reserves(machine, smi):
    smi.add(name="Card, with a comma", apps=[(5022, "/usr/bin/ffmpeg -key secret", 503), (7, "x", "[N/A]")])
    (gpu,) = vrammon.sample(root=machine.root)
    assert (gpu.name, gpu.available, gpu.vram.used) == ("Card, with a comma", 14468 * MIB, 1908 * MIB)
    assert [(each.name, each.pid, each.bytes) for each in gpu.holders] == [("ffmpeg", 5022, 503 * MIB), ("x", 7, None)]


def test_the_reserve_is_shown_as_the_drivers_and_not_as_an_unknown_process(product, machine, smi):
    smi.add(memory=(16376, 512, 2048), apps=[(5022, "ffmpeg", 1024)])
    gpu = sample(machine)[RTX]
    assert (gpu.driver, gpu.unowned) == (512 * MIB, 1536 * MIB)
    rows = [" ".join(line.split()) for line in product.out("status").splitlines()]
    assert rows[-2:] == ["512 MiB driver", "1.0 GiB no known process"]
    assert "ffmpeg 1.0 GiB, driver 512 MiB, no known process 1.0 GiB" in launch(machine, 15)


@pytest.mark.parametrize(
    ("name", "device", "shown"),
    [
        ("NVIDIA GB10", 0x2E12, "[N/A]"),
        ("NVIDIA GB10", 0x2E12, "[Not Supported]"),
        ("NVIDIA GB10", 0x2E13, "[N/A]"),
        ("NVIDIA Thor", 0x2B00, "[N/A]"),
        ("NVIDIA Thor", 0x2B01, "N/A"),
    ],
)
def test_gb10_and_thor_are_unified(machine, smi, name, device, shown):
    smi.add("000f:01:00.0", [shown] * 3, name, device)
    machine.set_host(*gib(120, 90))
    (gpu,) = vrammon.sample(root=machine.root)
    assert (gpu.unified, gpu.pressure, gpu.available, gpu.limit) == (True, 0.25, 90 * GIB, "host")


@pytest.mark.parametrize(
    ("shown", "mig"),
    [("[N/A]", "[N/A]"), ("[N/A]", "Enabled"), ("[Insufficient Permissions]", "[N/A]"), ("ERR!", "")],
)
def test_any_other_card_without_figures_is_unknown_and_is_not_picked(machine, smi, shown, mig):
    smi.add(memory=[shown] * 3, mig=mig)
    gpu = sample(machine)[RTX]
    assert (gpu.state, gpu.available, bool(gpu.unified)) == ("unreadable", None, False) and shown in gpu.cause
    assert CUDA not in launch(machine, 1)


def test_a_process_with_a_thousand_open_files_still_reads_it(machine, smi):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[1], 4096), limits[1]))
    taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]
    try:
        smi.add(memory=HALF)
        assert sample(machine)[RTX].pressure == 0.5
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


# Lost cards


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_card_does_not_hide_the_others_however_it_is_told(machine, smi, loss):
    smi.add(RTX, HALF).add(RTX2, lost=loss).add(RTX3, HALF, apps=[(7, "python", 8000)])
    gpus = sample(machine)
    seen = [(gpus[gpu].pressure, gpus[gpu].lost) for gpu in (RTX, RTX2, RTX3)]
    assert seen == [(0.5, False), (None, True), (0.5, False)]
    assert [holder.pid for holder in gpus[RTX3].holders] == [7]


@pytest.mark.parametrize("loss", sorted(LOSSES.keys() - {"in new words"}))
def test_a_hosts_only_card_is_lost_and_not_taken_for_one_that_a_container_lacks(machine, smi, loss):
    smi.add(lost=loss)
    (finding,) = doctor(machine).findings
    assert finding.subject == RTX and "fallen off the bus" in finding.remedy


@pytest.mark.parametrize("loss", ["by address", "by index", "in silence"])
async def test_a_card_lost_under_a_stream_is_told_of_once_and_the_other_is_never_unknown(machine, smi, loss):
    smi.add(RTX).add(RTX2)
    async with watch(machine) as monitor:
        await soon(lambda: None not in pressures(monitor).values())
        events = []
        monitor.subscribe(events.append)
        smi.change(RTX, lost=loss)
        await soon(lambda: any(event.event == "gpu_lost" for event in events))
        smi.change(RTX2, memory=HALF, apps=[(7, "python", 8000)])
        await soon(lambda: pressures(monitor) == {RTX: None, RTX2: 0.5} and any(gpu.holders for gpu in monitor.gpus))
        assert {gpu.name for gpu in monitor.gpus} == {"NVIDIA GeForce RTX 4080"}
    assert sorted((event.event, event.gpu) for event in events) == [("gpu_lost", RTX), ("unknown", RTX)]


def test_a_card_that_hangs_the_query_does_not_hide_the_other(machine, smi, monkeypatch):
    monkeypatch.setattr(nvidia_streams, "SLOW_START_S", 1.5)
    smi.add(RTX, hangs=True).add(RTX2, HALF)
    gpus = sample(machine)
    assert "no answer" in gpus[RTX].cause and gpus[RTX2].pressure == 0.5
    assert not streams(smi)


async def test_a_lost_card_that_has_left_the_bus_too_does_not_hide_the_other(machine, smi):
    smi.add(RTX, lost=True).add(RTX2, HALF)
    shutil.rmtree(machine.root / device_folder(RTX))
    async with watch(machine) as monitor:
        await soon(lambda: pressures(monitor) == {RTX2: 0.5})


async def test_cards_that_come_back_one_by_one_were_not_lost_and_share_one_stream_again(machine, smi, monkeypatch):
    monkeypatch.setattr(nvidia_streams, "LAST_RETRY_S", 1.0)
    smi.add(RTX, HALF).add(RTX2, HALF, hangs=True).behave("mismatch")
    async with watch(machine) as monitor:
        events = []
        monitor.subscribe(events.append, events=["gpu_lost"])
        await soon(lambda: all("mismatch" in gpu.cause for gpu in monitor.gpus))
        smi.behave("fine")
        await soon(lambda: pressures(monitor) == {RTX: 0.5, RTX2: None})
        assert not any(gpu.lost for gpu in monitor.gpus)
        smi.change(RTX2, hangs=False)
        await soon(lambda: ["--id" in line for line in streams(smi)] == [False])
        assert pressures(monitor) == {RTX: 0.5, RTX2: 0.5} and events == []


def test_a_card_after_a_lost_one_is_named_by_uuid_because_its_number_is_in_doubt(machine, smi):
    smi.add(RTX, HALF).add(RTX2, lost=True).add(RTX3, IDLE)
    assert [gpu.ordinals for gpu in sample(machine).values()] == [(0,), (1,), (2,)]
    assert launch(machine, 0, RTX)[CUDA] == "0" and launch(machine, 12)[CUDA].startswith("GPU-00000003-")


def test_a_card_that_nvidia_smi_leaves_out_has_no_number(machine, smi):
    smi.add(RTX, lost="in silence").add(RTX2)
    assert launch(machine)[CUDA] == "0"


def test_a_snapshot_with_a_lost_card_gives_the_same_answer(product, smi, folder):
    smi.add(RTX, lost=True).add(RTX2, apps=[(7, "python", 800)])
    product.out("snapshot", folder / "saved")
    gpus = product.json("status", "--snapshot", folder / "saved")["gpus"]
    assert [(gpu["lost"], gpu["level"], len(gpu["holders"])) for gpu in gpus] == [
        (True, "unknown", 0),
        (False, "ok", 1),
    ]


# Containers


@pytest.mark.parametrize("warnings", [[], ["WARNING: infoROM is corrupted at gpu 0000:3B:00.0"]])
def test_cards_that_a_container_was_not_given_have_no_ordinal_and_no_finding(machine, smi, warnings):
    smi.add(RTX, hidden=True).add(RTX2).add(RTX3, hidden=True).behave(warnings=warnings)
    assert [(gpu.id, gpu.ordinals, gpu.lost) for gpu in sample(machine).values()] == [
        (RTX2, (0,), False),
        (RTX, (), False),
        (RTX3, (), False),
    ]
    assert doctor(machine).findings == []


def test_nor_have_those_that_a_jobs_cgroup_denies(machine, smi, monkeypatch):
    smi.add(RTX, hidden=True).add(RTX2)
    machine.put("dev/nvidia0", "")
    assert [finding.subject for finding in doctor(machine).findings] == [RTX]
    monkeypatch.setattr(Files, "permitted", lambda _, path: path != "dev/nvidia0")
    assert doctor(machine).findings == []


def test_a_fault_in_a_container_is_that_of_its_own_card(machine, smi):
    smi.add(RTX, hidden=True).add(RTX2).behave("mismatch")
    assert [finding.subject for finding in doctor(machine).findings] == [RTX2]


def test_without_nodes_or_nvidia_smi_only_a_host_is_told_to_install_it(machine, smi, monkeypatch):
    smi.add(hidden=True)
    (smi.folder / "nvidia-smi").unlink()
    monkeypatch.setenv("PATH", str(smi.folder))
    assert "Install nvidia-smi" in doctor(machine).findings[0].remedy
    machine.put(".dockerenv", "")
    assert [finding.problem for finding in doctor(machine).findings] == ["It was given none of the machine's GPUs."]
    add_discrete(machine)
    assert doctor(machine).findings == []


# Causes and remedies


@pytest.mark.parametrize(
    ("mode", "cause", "remedy"),
    [
        ("mismatch", "status 18: Failed to initialize NVML: Driver/library version mismatch", "Reboot"),
        ("no driver", "status 9: NVIDIA-SMI has failed", "kernel module"),
        ("no library", "libnvidia-ml.so", "NVIDIA_DRIVER_CAPABILITIES"),
        ("no permission", "Insufficient Permissions", "group"),
        ("devices taken away", "Unknown Error", "daemon-reload"),
        ("no loader", "error while loading shared libraries", "works as this user"),
        ("hang", "no answer", "persistence mode"),
        ("garbage", "other than its rows", "works as this user"),
    ],
)
def test_each_cause_is_kept_among_warnings_and_has_its_own_remedy(machine, smi, monkeypatch, mode, cause, remedy):
    monkeypatch.setattr(nvidia_streams, "SLOW_START_S", 1 if mode == "hang" else 45)
    smi.add().behave(mode, warnings=[f"WARNING: infoROM is corrupted at gpu {number}" for number in range(4)])
    (finding,) = doctor(machine).findings
    assert cause in finding.problem and remedy in finding.remedy


@pytest.mark.parametrize(
    ("shown", "mig", "remedy"),
    [
        ("[Insufficient Permissions]", "Enabled", "NVIDIA_MIG_MONITOR_DEVICES"),
        ("[Insufficient Permissions]", "[Insufficient Permissions]", "NVIDIA_MIG_MONITOR_DEVICES"),
        ("[N/A]", "Enabled", "NVIDIA_MIG_MONITOR_DEVICES"),
        ("[N/A]", "[N/A]", "unified: true"),
    ],
)
def test_so_has_a_row_without_figures(machine, smi, shown, mig, remedy):
    smi.add(memory=[shown] * 3, mig=mig)
    diagnosis = doctor(machine)
    assert remedy in diagnosis.findings[0].remedy and diagnosis.gpus[0].evidence


async def test_a_start_that_is_given_up_gets_more_time(machine, smi, monkeypatch):
    monkeypatch.setattr(nvidia_streams, "SLOW_START_S", 0.8)
    smi.add(memory=HALF).behave(start_s=1.0)
    async with watch(machine) as monitor:
        await soon(lambda: pressures(monitor) == {RTX: 0.5})


# Launches


def test_exec_starts_it_twice_at_most(product, smi):
    smi.add(RTX, FULL).add(RTX2, HALF)
    assert product.out("exec", "--need", "4GiB", "--", "printenv", CUDA) == "1"
    assert len(smi.calls()) <= 2 and not any(is_running(pid) for pid, _ in smi.calls())


@pytest.mark.parametrize("need", [0, 1])
@pytest.mark.parametrize(
    ("mode", "apps", "picked"),
    [
        ("Default", ["python"], "0"),
        ("Exclusive_Process", [], "0"),
        ("Exclusive_Process", ["python"], "1"),
        ("Exclusive_Process", ["/usr/bin/nvidia-cuda-mps-server", "python"], "0"),
        ("Prohibited", [], "1"),
    ],
)
def test_a_launch_goes_where_the_compute_mode_lets_it_in(machine, smi, mode, apps, picked, need):
    smi.add(RTX, compute_mode=mode, apps=[(pid, name, 300) for pid, name in enumerate(apps, 7)]).add(RTX2, HALF)
    assert launch(machine, need)[CUDA] == picked


def test_a_refusal_names_the_compute_mode(product, smi):
    smi.add(RTX, compute_mode="Exclusive_Process", apps=[(7, "trainer", 300)]).add(RTX2, compute_mode="Prohibited")
    done = product.run("exec", "--", "true")
    assert done.returncode == 125 and all(word in done.stderr for word in ("one process", "trainer", "Prohibited"))


@pytest.fixture
def unlike(smi):
    """CUDA puts the second first, unless it is told to go by PCI order."""
    return smi.add(RTX, (12288, 0, 0), "NVIDIA GeForce RTX 3060", 0x2504).add(RTX2, (24564, 0, 0), "RTX 4090", 0x2684)


@pytest.mark.parametrize(
    ("inherited", "masks"),
    [
        ({}, {CUDA: "1", ORDER: PCI_ORDER}),
        ({CUDA: "0"}, {CUDA: "0"}),
        ({CUDA: " +1"}, {CUDA: "1"}),
        ({CUDA: "0", ORDER: "FASTEST_FIRST"}, {CUDA: "0"}),
        ({CUDA: "0", ORDER: PCI_ORDER}, {CUDA: "0", ORDER: PCI_ORDER}),
        ({CUDA: "0,1"}, {CUDA: "1", ORDER: PCI_ORDER}),
        ({CUDA: "GPU-00000001"}, {CUDA: "0", ORDER: PCI_ORDER}),
    ],
)
def test_an_inherited_numeric_mask_keeps_its_meaning(machine, unlike, monkeypatch, inherited, masks):
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    assert launch(machine, 8) == masks


def test_under_such_a_mask_the_need_must_fit_whichever_card_it_means(machine, unlike, monkeypatch):
    monkeypatch.setenv(CUDA, "1")
    assert f"Set {ORDER}={PCI_ORDER}" in launch(machine, 20)


def test_what_is_reserved_on_any_card_that_it_may_mean_counts(machine, unlike, monkeypatch):
    monkeypatch.setenv(CUDA, "0")
    monkeypatch.setattr("vrammon.launch.asking.reserved", lambda *_: {RTX2: 22 * GIB})
    assert launch(machine, 8).startswith("Not every card that it may run on has 8.0 GiB available now.")


def test_a_refusal_names_a_lost_card(machine, smi):
    smi.add(RTX, HALF).add(RTX2, lost=True)
    assert f"{RTX2} is left out" in launch(machine, 40)


def test_twins_leave_no_doubt_even_if_one_was_not_asked(machine, smi, monkeypatch):
    smi.add(RTX).add(RTX2)
    monkeypatch.setenv(CUDA, "1")
    assert launch(machine, 8, gpus={RTX: {"ignore": True}}) == {CUDA: "1", ORDER: PCI_ORDER}


def test_an_inherited_mig_instance_stays(machine, smi, monkeypatch):
    smi.add(mig="Enabled")
    monkeypatch.setenv(CUDA, "MIG-1234")
    assert launch(machine, 1, "0") == {CUDA: "MIG-1234"}


# When it is not asked


def test_it_is_started_only_beside_a_usable_gpu_of_nvidias(machine, smi):
    add_discrete(machine)
    add_arc(machine, "0000:0b:00.0")
    machine.put("dev/nvidia0", "")
    machine.add_function(RTX, 0x10DE, 0x2684, "vfio-pci")
    machine.add_function("0000:01:00.1", 0x10DE, 0x22BA, "snd_hda_intel", 0x040300)
    machine.add_function("0000:02:00.0", 0x10DE, 0x1AF1, "nvidia", 0x068000)
    machine.add_function("0000:04:00.0", 0x1414, 0x008E, "nvidia", 0x030200)
    assert len(sample(machine)) == len(doctor(machine).gpus) == 2 and CUDA not in launch(machine, 1)
    assert smi.calls() == []


def test_a_sleeping_card_is_not_asked(machine, smi):
    smi.add().set_power("suspended")
    assert [gpu.state for gpu in vrammon.sample(root=machine.root)] == ["asleep"] and smi.calls() == []
    smi.add(RTX2)
    assert [gpu.state for gpu in vrammon.sample(root=machine.root)] == ["asleep", "active"]
    assert all(f"--id={RTX2}" in line for _, line in smi.calls())


def test_a_version_that_takes_one_id_is_asked_for_each_card(machine, smi):
    smi.add(RTX).add(RTX2, HALF).add(RTX3, HALF).behave(one_id=True)
    smi.set_power("suspended")
    assert [gpu.pressure for gpu in sample(machine).values()] == [None, 0.5, 0.5]


async def test_only_an_idle_card_that_can_really_sleep_gets_a_gap(machine, smi, monkeypatch):
    monkeypatch.setattr(nvidia_streams, "FIRST_WATCH_S", 0.3)
    cards = {
        RTX: (IDLE, "Enabled (fine-grained)"),
        RTX2: (IDLE, "Disabled by default"),
        "0000:5e:00.0": (IDLE, "Not supported"),
        RTX3: (HALF, "Enabled (fine-grained)"),
    }
    for gpu, (memory, runtime_d3) in cards.items():
        smi.add(gpu, memory).set_power("active", gpu, runtime_d3)
    async with watch(machine) as monitor:
        await soon(lambda: any("fall asleep" in (gpu.cause or "") for gpu in monitor.gpus))
        await asyncio.sleep(0.6)
        assert [gpu for gpu, pressure in pressures(monitor).items() if pressure is None] == [RTX]
        await soon(lambda: ["--id" in line and RTX not in line for line in streams(smi)] == [True])
        assert (await monitor.make_room(15 * GIB, RTX)).available == 15940 * MIB  # a demand ends the gap


def test_an_idle_card_gets_gaps_and_ever_fewer_if_it_does_not_sleep():
    gaps = QuietGaps()
    quiet = [second for second in range(1200) if gaps.update(awake=True, idle=True, now=second)]
    assert [second for second in quiet if second - 1 not in quiet] == [10, 210, 970]


def test_a_card_in_use_gets_no_gap():
    gaps = QuietGaps()
    assert not any(gaps.update(awake=True, idle=False, now=second) for second in range(1000))
