import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import vrammon
from tests.support.machines import APU, DGPU, DGPU2, HOSTILE, NvidiaSmi, add_discrete, add_halo, gib
from tests.support.product import REPOSITORY, VRAMMON
from tests.support.standins import Lemonade, Ollama, Vllm
from tests.support.waiting import free_port
from vrammon.doctor.diagnosis import diagnose
from vrammon.machine.files import Files
from vrammon.machine.snapshot import Replay
from vrammon.simulation.machine import KFD_NODES
from vrammon.values.text import GIB

SNAPSHOT_1 = REPOSITORY / "tests/history/format-1/simulated-snapshot.json"


def test_version():
    assert re.fullmatch(r"vrammon \d+\.\d+\.\d+\n", subprocess.check_output([VRAMMON, "--version"], text=True))


@pytest.mark.parametrize("command", ["run", "check-config", "status", "history", "count", "pick", "doctor"])
def test_a_bad_configuration_exits_2_and_names_the_file_and_the_key(product, command):
    product.configure("eviction: {min_idel: 5s}")
    done = product.run(command)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"{product.config}: eviction.min_idel: unknown key; did you mean min_idle?")


def test_check_config_says_what_will_have_no_effect(product, card):
    product.configure("thresholds: {warning: {above: 95%, available_below: 30G}}")
    done = product.run("check-config")
    assert done.returncode == 0 and "No critical level" in done.stderr and f"ignored for {DGPU}" in done.stderr


def test_a_pin_that_cannot_count_and_a_program_that_cannot_run_are_named(product, folder):
    (folder / "hook").symlink_to(sys.executable)
    hooks = [{"events": ["ok"], "command": [program]} for program in ("./hook", "echo hi")]
    product.configure({"models": [{"match": "*"}, {"match": "a*", "pinned": True}], "hooks": hooks})
    pin, program = product.run("check-config").stderr.splitlines()
    assert "'*' matches first" in pin and "'echo hi' cannot be run" in program


def test_doctor_finds_a_pin_that_lacks_the_models_tag(machine, card, standins):
    server = standins.start(Ollama)
    server.load("qwen3:8b", 1)
    (found,) = findings(machine, servers=[server.entry()], models=[{"match": "qwen3", "pinned": True}])
    assert "does not cover 'qwen3:8b'" in found


def test_count_loads_none_of_the_daemons_dependencies(product, card):
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *product.argv("count")], capture_output=True, text=True
    )
    assert imports.stdout == "1\n" and not re.search(
        r"\| +(aiohttp|asyncio|rich|structlog)$", imports.stderr, re.MULTILINE
    )


def test_status_shows_the_bar_the_limit_the_holders_and_who_is_next(product, machine, standins):
    add_halo(machine, gtt=(100, 124), host=(125, 8))
    machine.add_process(10, "blender", {APU: gib(0, 60)}, cgroup="/render.service")
    server = standins.start(Ollama)
    server.load("qwen", 30)
    server.load("embed", 1)
    product.configure({"servers": [server.entry()], "models": [{"match": "embed", "pinned": True}]})
    assert product.out("status", COLUMNS="200", PYTHONIOENCODING="ascii").splitlines() == [
        "Strix Halo  0000:c5:00.0  device 0  gfx1151  unified                    critical",
        "  #########################################|####|#....  93%   warn 80%  crit 90%",
        "  8.0 GiB available, limited by free host RAM",
        "  carve-out 2.0 GiB of 2.0 GiB, GTT 100.0 GiB of 124.0 GiB, combined 81%",
        "   60.0 GiB  blender  pid 10, render.service",
        "   30.0 GiB  qwen  ollama",
        "             next to be evicted; for now, nothing has taken memory since the",
        "             last load",
        "    1.0 GiB  embed  ollama",
        "             stays: pinned",
        "   11.0 GiB  no known process",
    ]


def test_status_of_eight_gpus_fits_80_columns_and_names_stay_text(product, machine):
    for bus in range(8):
        add_discrete(machine, f"0000:1{bus}:00.0", used=3 * bus, partitions=8)
    machine.add_process(10, HOSTILE, {"0000:17:00.0": gib(9, 0)}, cgroup=f"/{'long' * 30}.service")
    lines = product.out("status").splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) <= 42
    assert "[bold red]\\x1b[31m" in "".join(lines) and "\x1b" not in "".join(lines)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_needs_a_terminal_and_respects_no_color(product, card, terminal, no_color, coloured):
    ours, theirs = terminal
    subprocess.run(
        product.argv("status"), stdout=theirs, env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}, check=True
    )
    assert (b"32m" in os.read(ours, 4096)) == coloured


def findings(machine, files=Files, **settings):
    found = diagnose(files(machine.root), vrammon.Settings.from_dict(settings)).findings
    return [f"{finding.problem} {finding.remedy}" for finding in found]


def test_doctor_explains_a_sound_machine_and_exits_0(product, machine):
    add_halo(machine)
    text = " ".join(product.out("doctor").split())
    assert "Unified memory: KFD reports gfx1151, an APU" in text and "nearly full is normal" in text


@pytest.mark.parametrize(
    ("harm", "finding"),
    [
        (lambda machine: machine.set_host(*gib(64, 60)), "larger than RAM"),
        (lambda machine: machine.put("sys/module/ttm/parameters/pages_limit", 2**24), "ttm.pages_limit=32505856"),
        (
            lambda machine: machine.put(f"{KFD_NODES}/1/mem_banks/0/properties", f"size_in_bytes {62 * GIB}"),
            "KFD's pool",
        ),
        (lambda machine: machine.set_host(*gib(125, 100), CmaTotal=9 * GIB), "cma=64M"),
        (lambda machine: machine.put("proc/mounts", "lxcfs /proc/meminfo fuse.lxcfs rw 0 0"), "made up"),
        (
            lambda machine: machine.put("sys/devices/system/node/node0/meminfo", f"Node 0 MemTotal: {2**28} kB"),
            "made up",
        ),
        (lambda machine: (machine.root / KFD_NODES / "1/properties").unlink(), "PrivateDevices="),
        (lambda machine: (machine.root / "dev/kfd").unlink(), "/dev/kfd"),
        (lambda machine: machine.add_function(DGPU, 0x8086, 0xE20B, "xe"), "CONFIG_CGROUP_DMEM"),
        (lambda machine: machine.add_function(DGPU, 0x8086, 0x56A0, "i915"), "only on xe"),
        (
            lambda machine: machine.add_function(DGPU, 0x8086, 0x56A0, "i915"),
            "i915.force_probe=!56a0 xe.force_probe=56a0",
        ),
        (lambda machine: machine.add_function(DGPU, 0x10DE, 0x2684, "nouveau"), "nouveau"),
        (lambda machine: machine.add_function(DGPU, 0x1002, 0x744C, "vfio-pci"), "virtual machine"),
    ],
)
def test_doctor_finds_each_fault_of_the_machine(machine, harm, finding):
    add_halo(machine)
    harm(machine)
    (found,) = findings(machine)
    assert finding in found


def test_doctor_suggests_the_drop_in_when_fdinfo_is_denied(machine):
    class Denied(Files):
        def names(self, path):
            if path.startswith("proc/10/"):
                raise PermissionError
            return super().names(path)

    add_discrete(machine, used=8)
    machine.add_process(10, "theirs", {DGPU: gib(8, 0)})
    (found,) = findings(machine, Denied)
    assert "holders.conf" in found


def test_doctor_finds_each_fault_of_a_server(machine, standins):
    add_discrete(machine)
    add_discrete(machine, DGPU2)
    ollama, vllm = standins.start(Ollama), standins.start(Vllm)
    ollama.load("model", 1)
    vllm.load("old", 1)
    vllm.version = "0.16.0"
    servers = [
        {"kind": "comfyui", "url": f"127.0.0.1:{free_port()}", "gpus": ["99:00.0"]},
        standins.start(Lemonade).entry(kind="ollama", name="imitation"),
        ollama.entry(),
        vllm.entry(gpus=[DGPU]),
    ]
    expected = ["Connection refused", "kind: lemonade", "0000:99:00.0", "unknown GPU", "0.17.0"]
    assert all(words in found for words, found in zip(expected, findings(machine, servers=servers), strict=True))


def test_doctor_gives_lines_for_an_unlisted_server_that_work_and_does_not_contact_it(product, machine, card, standins):
    server = standins.start(Ollama)
    machine.add_process(10, "llama-server", arguments=["--port", str(server.port)])
    machine.add_process(11, "llama-server", arguments=["--port", "1", "--model", "a.gguf"], parent=10)
    machine.add_process(12, "llama-server", arguments=["--port", "2", "-m", "b.gguf"], cgroup="/b.service")
    assert product.run("doctor").returncode == 1 and server.requests == []
    one_model, router = product.json("doctor")["findings"]
    assert "(pid 12) serves one model" in one_model["problem"]
    assert "offers to make it a service" in one_model["remedy"]
    (entry,) = vrammon.Settings.from_dict(yaml.safe_load(router["remedy"].partition("\n")[2])).servers
    assert (entry.kind, entry.url) == ("llama.cpp", server.url)


def test_a_snapshot_gives_the_same_answers_and_holds_no_secret(product, machine, folder):
    add_halo(machine, gtt=(40, 124), host=(100, 50))
    smi = NvidiaSmi(machine).add(apps=[(20, "/home/s3cret/app --key s3cret", 500)])
    machine.add_process(
        10, "llama-server", {APU: gib(0, 30)}, arguments=["--api-key", "s3cret"], cgroup="/s3cret/a.service"
    )
    machine.add_process(11, "s3cret")
    machine.put("proc/mounts", "s3cret:/ /mnt nfs rw 0 0")
    file = folder / "snapshot.json"
    product.out("snapshot", file)
    live = product.json("status")["gpus"], product.json("pick"), product.json("doctor")["gpus"]
    calls = smi.calls()

    saved = (product.json(command, "--snapshot", file) for command in ("status", "pick", "doctor"))
    assert (next(saved)["gpus"], next(saved), next(saved)["gpus"]) == live and smi.calls() == calls
    assert "s3cret" not in file.read_text()


@pytest.mark.parametrize("call", ["status", "status --json", "count", "count --help"])
def test_an_answer_that_meets_a_full_disk_ends_in_one_line(product, card, call):
    with open("/dev/full", "w") as full:
        buffered = os.environ | {"PYTHONUNBUFFERED": ""}
        done = subprocess.run(product.argv(*call.split()), stdout=full, stderr=subprocess.PIPE, text=True, env=buffered)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write: No space left on device\n")


def test_a_snapshot_of_format_1_opens(product):
    gpus = product.json("status", "--snapshot", SNAPSHOT_1)["gpus"]
    assert [(gpu["name"], gpu["available"] >> 20, gpu["holders"][0]["name"]) for gpu in gpus] == [
        ("NVIDIA GeForce RTX 4080", 14468, "app"),
        ("Strix Halo", 51200, "llama-server"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cannot be read"),
        ('{"format": 2}', "upgrade vrammon"),
        ('{"format": 1, "files": []}', "cannot be read"),
        pytest.param('{"x":' + "[" * 100_000, "cannot be read", id="deep"),
        pytest.param(" " * (16 * 2**20 + 1), "larger than 16 MiB", id="large"),
    ],
)
def test_a_bad_snapshot_exits_2(product, folder, content, message):
    (folder / "bad.json").write_text(content)
    done = product.run("status", "--snapshot", folder / "bad.json")
    assert done.returncode == 2 and message in done.stderr


@given(st.data())
def test_a_tampered_snapshot_is_safe_to_open(folder, data):
    snapshot = json.loads(SNAPSHOT_1.read_text())
    words = st.sampled_from(["../../etc/passwd", "0", "9" * 30, "-1", "\x1b[2J", "", "0000:c5:00.0"])
    for section, values in (("files", words), ("links", words), ("folders", st.lists(words, max_size=3))):
        changes = st.dictionaries(st.sampled_from(sorted(snapshot[section])), values | st.integers(), max_size=3)
        snapshot[section] |= data.draw(changes)
    (folder / "tampered.json").write_text(json.dumps(snapshot))
    assert len(diagnose(Replay(str(folder / "tampered.json")), vrammon.Settings()).gpus) <= 5
