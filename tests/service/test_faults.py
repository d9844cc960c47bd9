"""In every fault the other GPUs stay watched, nothing stale is served, the cause is logged once, and it recovers."""

import os
import shutil
import signal
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from tests.support.machines import DGPU, DGPU2, RTX, RTX2, Card, NvidiaSmi, add_discrete
from tests.support.product import REPOSITORY, quick
from tests.support.standins import Ollama
from tests.support.waiting import eventually, is_running, program, require
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB, MIB

BLIND, SEEING = "GPU cannot be measured", "GPU can be measured again"


@pytest.fixture
def private_mounts():
    prefix = [program("unshare"), "--mount", "--propagation", "private"]
    require(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "root, for a mount namespace")
    return prefix


@pytest.fixture
def on_fuse(product, folder, private_mounts):
    """Starts the daemon on a FUSE view of the machine, and gives it with the file that sets the fault."""
    require(os.access("/dev/fuse", os.W_OK) and find_library("fuse"), "/dev/fuse and libfuse2")
    source, product.root, fault = product.root, folder / "mounted", folder / "fault"
    product.root.mkdir()
    fault.touch()
    script = REPOSITORY / "tests/support/faulty_files.py"
    prefix = [*private_mounts, sys.executable, "-I", str(script), str(source), str(product.root), str(fault)]
    yield lambda: (product.start(quick(), prefix=prefix), fault)
    fault.write_text("")


def assert_blind_to(daemon, gpu, other, cause):
    assert cause in daemon.wait_for(BLIND)["cause"]
    other.hold("game", 12)
    eventually(lambda: daemon.gpu(other.id)["pressure"] == 0.5)
    assert (daemon.gpu(gpu)["state"], daemon.metric("vrammon_pressure_ratio", gpu=gpu)) == ("unreadable", None)


def assert_recovers(daemon, gpu):
    daemon.wait_for(SEEING)
    assert daemon.gpu(gpu)["level"] == "ok" and len(daemon.logged(BLIND)) == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [("EIO", "Input/output"), ("ENODEV", "No such device"), ("hang", "not return")]
)
def test_a_counter_that_fails_or_never_returns(machine, card, on_fuse, fault, cause):
    other = Card(machine, DGPU2)
    daemon, faults = on_fuse()
    faults.write_text(f"{DGPU}/mem_info_vram_used {fault}")
    assert_blind_to(daemon, DGPU, other, cause)
    daemon.wait_for_samples(20)
    assert len(os.listdir(f"/proc/{daemon.process.pid}/task")) < 10
    faults.write_text("")
    assert_recovers(daemon, DGPU)


def test_a_read_that_never_returns_does_not_block_the_stop(card, on_fuse):
    daemon, faults = on_fuse()
    faults.write_text("mem_info_vram_used hang")
    daemon.wait_for(BLIND)
    daemon.process.terminate()
    # The kernel keeps a process whose FUSE read is unanswered, so the main thread's end is what can be seen.
    eventually(lambda: not is_running(daemon.process.pid))
    assert daemon.logged("stopped")


def test_a_gpu_that_appears_is_rebound_and_is_unplugged(product, machine, card):
    def states():
        return {gpu["id"]: (gpu["state"], gpu["lost"]) for gpu in daemon.status()["gpus"]}

    here, gone, rebound = ("active", False), ("unreadable", True), Card(machine, "0000:0b:00.0").id
    daemon = product.start(quick())
    add_discrete(machine, DGPU2)
    machine.bind(rebound, "vfio-pci")
    eventually(lambda: states() == {DGPU: here, rebound: gone, DGPU2: here})
    machine.bind(rebound, "amdgpu")
    shutil.rmtree(machine.root / device_folder(DGPU2))
    eventually(lambda: states() == {DGPU: here, rebound: here, DGPU2: gone})
    daemon.wait_for("GPU is gone", 2)
    assert daemon.metric("vrammon_gpu_lost", gpu=DGPU2) == 1
    assert daemon.metric("vrammon_pressure_ratio", gpu=DGPU2) is None
    assert [each["event"] for each in product.json("history", "--all")["events"]].count("gpu_lost") == 2

    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: states() == {DGPU: here, rebound: here})
    assert DGPU2 not in daemon.get("/metrics")[1]


def test_one_nvidia_smi_streams_and_none_is_left_at_exit(product, machine):
    smi = NvidiaSmi(machine).add()
    daemon = product.start(quick())
    smi.change(memory=(16376, 434, 15800), apps=[(77, "python", 15000)])
    eventually(lambda: daemon.gpu()["level"] == "critical" and daemon.gpu()["holders"])
    daemon.wait_for_samples(10)
    assert len(smi.calls("--query-gpu")) == 1 and daemon.logged(BLIND) == []
    daemon.stop()
    assert not any(is_running(pid) for pid, _ in smi.calls())


@pytest.mark.parametrize(
    ("mode", "cause"),
    [("no driver", "status 9"), ("hang", "no answer"), ("garbage", "other than its rows"), (None, "cannot start")],
)
def test_nvidia_smi_dying_hanging_printing_garbage_or_missing(product, machine, card, mode, cause):
    smi = NvidiaSmi(machine).add()
    daemon = product.start(quick(), PATH=str(smi.folder))
    eventually(lambda: daemon.gpu(RTX)["level"] == "ok")
    first, _ = smi.calls("--loop-ms")[0]
    if mode:
        smi.behave(mode)
    else:
        (smi.folder / "nvidia-smi").unlink()
        os.kill(first, signal.SIGKILL)
    eventually(lambda: cause in (daemon.gpu(RTX)["cause"] or ""))
    assert_blind_to(daemon, RTX, card, "nvidia-smi")
    daemon.wait_for_samples(20)
    streams = smi.calls("--loop-ms")
    assert len(streams) <= 4 and sum(is_running(pid) for pid, _ in streams) <= 1 and not is_running(first)
    smi.behave("fine")
    smi.install()
    assert_recovers(daemon, RTX)


def test_a_lost_nvidia_card_leaves_the_other_watched(product, machine):
    smi = NvidiaSmi(machine).add(RTX).add(RTX2)
    daemon = product.start(quick())
    smi.change(RTX, lost=True)
    assert "Unable to determine" in daemon.wait_for(BLIND)["cause"]
    smi.change(RTX2, memory=(16376, 0, 8188))
    eventually(lambda: daemon.gpu(RTX2)["pressure"] == 0.5)
    assert [line["gpu"] for line in daemon.logged(BLIND)] == [RTX] and daemon.gpu(RTX)["pressure"] is None


def test_a_laptops_card_is_never_woken_and_gets_a_gap_to_fall_asleep(product, machine):
    smi = NvidiaSmi(machine).add(memory=(8151, 440, 2))
    smi.set_power("suspended")
    daemon = product.start(quick())
    daemon.wait_for_samples(10)
    assert product.json("status")["gpus"][0]["state"] == "asleep" and smi.calls() == []

    smi.set_power("active")
    eventually(lambda: daemon.gpu()["available"] == 7709 * MIB)
    eventually(lambda: daemon.gpu()["available"] is None and not any(is_running(pid) for pid, _ in smi.calls()))
    calls = smi.calls()
    smi.set_power("suspended")
    eventually(lambda: daemon.gpu()["state"] == "asleep")
    assert smi.calls() == calls and daemon.logged(BLIND) == []
    assert product.out("pick", "--need", "7GiB") == "0"


@pytest.mark.parametrize(("options", "cause"), [("size=4k", "No space left"), ("ro", "Read-only")])
def test_a_full_or_read_only_disk_never_stops_eviction(product, card, standins, folder, private_mounts, options, cause):
    server, disk = standins.start(Ollama, card), folder / "disk"
    server.load("model", 8)
    disk.mkdir()
    script = f'mount -t tmpfs -o {options} disk "$0"; head -c 8192 /dev/zero 2>&- > "$0/filler"; exec "$@"'
    settings = quick(servers=[server.entry()], state_dir=str(disk))
    daemon = product.start(settings, prefix=[*private_mounts, "sh", "-c", script, str(disk)])
    daemon.wait_for_models(1)
    card.hold("game", 15.5)
    assert daemon.wait_for("evicted")["freed_bytes"] == 8 * GIB and len(daemon.receipts()) == 1

    repair = ["nsenter", "--mount", f"--target={daemon.process.pid}", "mount", "-o", "remount,rw,size=1m", str(disk)]
    subprocess.run(repair, check=True)
    history = Path(f"/proc/{daemon.process.pid}/root{disk}/history.jsonl")
    eventually(lambda: history.exists() and '"model":"model"' in history.read_text())
    (line,) = daemon.logged("cannot use the state directory")
    assert cause in line["cause"]
