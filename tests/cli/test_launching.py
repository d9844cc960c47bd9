import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.support.machines import APU, DGPU, DGPU2, RTX, RTX2, Card, NvidiaSmi, add_discrete, add_halo, gib
from tests.support.product import quick
from tests.support.standins import LlamaCpp, Ollama, Vllm
from tests.support.waiting import eventually
from vrammon.values.text import GIB

SHOW_MASKS = ("sh", "-c", "env | grep -E '_DEVICE(S|_ORDER)=' | sort")


@pytest.fixture
def three_gpus(machine):
    """HIP's order is the APU, the fuller card, the emptier card."""
    add_halo(machine)
    add_discrete(machine, DGPU2, used=12)
    add_discrete(machine, DGPU, used=6)


def test_count_is_what_the_runtime_sees(commands, machine):
    assert commands.out("count") == "0"
    add_discrete(machine, DGPU, partitions=4)
    add_discrete(machine, DGPU2, partitions=4)
    (machine.root / "dev/dri/renderD128").unlink()
    assert (commands.out("count"), commands.out("count", "--physical")) == ("7", "2")
    assert commands.out("count", ROCR_VISIBLE_DEVICES="0,1,2", HIP_VISIBLE_DEVICES="2,3") == "1"
    too_few = commands.run("count", "--at-least", "8")
    assert too_few.returncode == 1 and "found 7" in too_few.stderr
    (machine.root / "dev/kfd").unlink()
    assert commands.out("count") == "0"


def test_without_kfd_count_says_that_it_counts_pci_functions(commands, machine):
    machine.add_amd(DGPU, 0x744C, None, gib(0, 24), gib(0, 32))
    done = commands.run("count")
    assert done.stdout == "1\n" and "no KFD" in done.stderr


def test_with_both_vendors_count_follows_pick_and_wakes_nothing(commands, machine):
    add_halo(machine)
    smi = NvidiaSmi(machine).add(RTX).add(RTX2)
    for gpu in (RTX, RTX2):
        smi.set_power("suspended", gpu)
    counts = [commands.out("count", *flags) for flags in ((), ("--vendor", "amd"), ("--physical",))]
    assert (counts, commands.json("pick", "--gpu", APU)["vendor"], smi.calls()) == (["2", "1", "3"], "amd", [])
    assert commands.json("pick")["env"] == {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_pick_prefers_discrete_cards_and_then_room(commands, three_gpus):
    picks = [commands.out("pick", *flags) for flags in ((), ("--count", 2), ("--need", "20G"), ("--gpu", "07:00.0"))]
    assert picks == ["2", "1,2", "0", "1"]


def test_pick_numbers_devices_within_the_mask(commands, three_gpus):
    answer = commands.json("pick", HIP_VISIBLE_DEVICES="1,0")
    (device,) = answer["devices"]
    assert (device["index"], device["id"], device["available"], device["uuid"]) == (
        0,
        DGPU2,
        12 * GIB,
        "GPU-abc0000000000700",
    )
    assert answer["env"] == {"HIP_VISIBLE_DEVICES": "1"}


def test_partitions_are_spread_across_cards_and_bound_the_need(commands, machine):
    add_discrete(machine, DGPU, size=192, partitions=8)
    add_discrete(machine, DGPU2, size=192, partitions=8)
    assert commands.out("pick", "--count", 3, "--need", "24G") == "0,1,8"
    refused = commands.run("pick", "--need", "25G")
    assert refused.returncode == 1 and "one partition holds 24.0 GiB" in refused.stderr


@pytest.mark.parametrize("choice", ["3", "0000:99:00.0", "first"])
def test_a_gpu_that_does_not_exist_lists_those_that_do(commands, three_gpus, choice):
    done = commands.run("pick", "--gpu", choice)
    assert (done.returncode, done.stdout) == (2, "") and f"2: {DGPU}" in done.stderr


def test_when_nothing_fits_pick_says_what_is_available_what_limits_it_and_who_holds_it(commands, machine):
    add_halo(machine, gtt=(100, 124), host=(125, 10))
    machine.add_process(10, "blender", {APU: gib(0, 90)})
    done = commands.run("pick", "--need", "20GiB")
    assert (done.returncode, done.stdout) == (1, "")
    assert "10.0 GiB available, limited by free host RAM" in done.stderr and "blender 90.0 GiB" in done.stderr


def test_vllms_fraction_is_of_the_total_that_it_will_see(commands, machine):
    NvidiaSmi(machine).add(memory=(10400, 400, 5000))
    add_halo(machine, gtt=(10, 100), host=(125, 30))
    assert "--gpu-memory-utilization 0.50" in commands.run("pick", "--engine", "vllm").stderr
    assert commands.json("pick", "--engine", "vllm", "--vendor", "amd")["gpu_memory_utilization"] == 0.3


def test_a_roomy_gpu_gets_no_warning(commands, card):
    assert commands.run("pick", "--engine", "vllm").stderr == ""


def test_exec_only_narrows_an_inherited_mask(product, three_gpus):
    masks = product.out("exec", *SHOW_MASKS, ROCR_VISIBLE_DEVICES="1,2,0", CUDA_VISIBLE_DEVICES="2,0")
    assert masks.split() == ["CUDA_VISIBLE_DEVICES=0", "HIP_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES=1,2,0"]


def test_exec_turns_a_uuid_mask_into_integers(product, machine):
    NvidiaSmi(machine).add(RTX).add(RTX2)
    masks = product.out("exec", "--", *SHOW_MASKS, CUDA_VISIBLE_DEVICES="GPU-00000002")
    assert masks.split() == ["CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=1"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--", "no-such-program"], 127),
        (["--", "/etc/passwd"], 126),
        (["--need", "1TiB", "--", "true"], 125),
        (["--gpu", "9", "--", "true"], 125),
        (["--need", "5", "--", "true"], 125),
        ([], 125),
    ],
)
def test_execs_own_failures_are_125_to_127(product, card, arguments, status):
    done = product.run("exec", *arguments)
    assert done.returncode == status and done.stderr


@pytest.mark.parametrize("engine", [(), ("--engine", "vllm")])
class TestPassingThrough:
    @pytest.mark.parametrize(("script", "status"), [("exit 2", 2), ("kill -TERM $$", -15), ("kill -PIPE $$", -13)])
    def test_the_exit_status(self, product, card, engine, script, status):
        assert product.run("exec", *engine, "--", "sh", "-c", script).returncode == status

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
    def test_signals_and_output_as_it_comes(self, product, card, engine, number):
        code = (
            f"import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [{number}]); print('up', flush=True)\n"
            f"raise SystemExit(signal.sigtimedwait([{number}], 30) and 42)"
        )
        argv = product.argv("exec", *engine, "--", sys.executable, "-c", code)
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
            assert command.stdout.readline() == b"up\n"
            command.send_signal(number)
            assert command.wait(30) == 42

    def test_the_terminal(self, product, card, terminal, engine):
        ours, theirs = terminal
        argv = product.argv("exec", *engine, "--", "sh", "-c", "test -t 0 -a -t 1 -a -t 2 && echo yes")
        subprocess.run(argv, stdin=theirs, stdout=theirs, stderr=theirs, check=True)
        assert os.read(ours, 100) == b"yes\r\n"


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("Free memory on device (1/24 GiB) on startup is less than desired GPU memory utilization", "Lower --gpu"),
        ("No available memory for the cache blocks", "Raise --gpu"),
        ("To serve at least one request with the model's max seq len", "Raise --gpu"),
        ("torch.OutOfMemoryError: CUDA out of memory occurred when warming up sampler", "--max-num-seqs."),
        ("HIP out of memory\nFailed to load model - not enough GPU memory", "The weights do not fit"),
        ("torch.OutOfMemoryError: HIP out of memory", "PyTorch ran out"),
        ("Error in memory profiling", "Another process freed"),
    ],
)
def test_vllms_memory_errors_get_their_advice(product, card, error, advice):
    done = product.run("exec", "--engine", "vllm", "--", "sh", "-c", 'echo "$0" >&2; seq 100000; exit 3', error)
    assert (done.returncode, done.stdout.count("\n")) == (3, 100000)
    assert done.stderr.startswith(error) and advice in done.stderr


@pytest.mark.parametrize("script", ["echo CUDA out of memory", "echo KeyError; exit 1"])
def test_success_and_other_failures_get_no_advice(product, card, script):
    assert product.run("exec", "--engine", "vllm", "--", "sh", "-c", script).stderr == ""


@pytest.mark.parametrize("with_daemon", [False, True])
class TestMakingRoom:
    @pytest.fixture
    def server(self, product, card, standins, with_daemon):
        server = standins.start(LlamaCpp, card)
        for name, size in (("large", 9), ("medium", 6), ("small", 3)):
            server.load(name, size)
        product.configure({"servers": [server.entry()]})
        if with_daemon:
            product.start().wait_for_models(3)
        return server

    def test_it_evicts_just_enough_and_shows_progress(self, product, server):
        rehearsal = product.run("make-room", "18GiB", "--dry-run")
        assert (rehearsal.returncode, rehearsal.stderr.count("Would unload"), server.unloaded) == (0, 2, [])
        done = product.run("make-room", "18GiB")
        assert (done.stdout, server.unloaded) == (f"21.0 GiB available on {DGPU}\n", ["large", "medium"])
        assert "Unloading large from llama.cpp (9.0 GiB)\nlarge freed 9.0 GiB\n" in done.stderr

    def test_a_request_that_a_busy_model_makes_hopeless_evicts_nothing(self, commands, server):
        server.models["small"].busy = True
        done = commands.run("make-room", "23GiB")
        assert (done.returncode, server.unloaded) == (1, []) and "small stays: busy" in done.stderr

    def test_nothing_is_evicted_for_pick_or_for_a_command_that_does_not_exist(self, product, commands, server):
        assert commands.run("pick", "--need", "10G").returncode == 1
        assert (product.run("exec", "--need", "10G", "no-such-program").returncode, server.unloaded) == (127, [])


def test_a_discrete_card_is_cleared_before_an_igpu_is_used(product, machine, card, standins):
    add_halo(machine)
    server = standins.start(Ollama, card)
    server.load("model", 20)
    product.configure({"servers": [server.entry()]})
    assert (product.out("exec", "--need", "10G", *SHOW_MASKS), server.unloaded) == ("HIP_VISIBLE_DEVICES=0", ["model"])


def test_without_a_daemon_nothing_is_stopped_that_would_need_restoring(product, commands, card, standins):
    server = standins.start(Vllm, card)
    server.load("model", 20)
    product.configure({"servers": [server.entry()]})
    done = commands.run("make-room", "10G")
    assert (done.returncode, server.unloaded) == (1, []) and "no daemon is running to restore it" in done.stderr


@pytest.mark.parametrize("need", [("--need", "20G"), ()])
def test_launches_at_the_same_moment_do_not_collide(product, commands, machine, card, need):
    Card(machine, DGPU2)
    product.start(quick())
    argv = product.argv("exec", *need, "--", "sh", "-c", "echo $HIP_VISIBLE_DEVICES; cat")
    launches = [subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(command.stdout.readline() for command in launches) == [b"0\n", b"1\n"]
    assert ("reserved for:" in commands.run("pick", "--need", "20G").stderr) == bool(need)
    for command in launches:
        command.communicate()
    assert commands.out("pick", "--need", "20G", "--count", 2) == "0,1"


def test_nothing_is_evicted_until_vllm_has_started(product, card, standins):
    server = standins.start(Ollama, card)
    server.load("model", 4)
    daemon = product.start(quick(servers=[server.entry()]))
    daemon.wait_for_models(1)
    argv = product.argv("exec", "--engine", "vllm", "--", "sh", "-c", "echo loading; cat")
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as command:
        command.stdout.readline()
        card.hold("vllm", 19.5)
        assert "vLLM is starting" in daemon.wait_for("nothing may be evicted")["reason"] and not server.unloaded
        command.stdin.write(b"INFO: Application startup complete.\n")
        daemon.wait_for("evicted")
        command.stdin.close()


def test_a_caller_who_gives_up_costs_no_further_model(product, card, standins):
    server, release = standins.start(Ollama, card), threading.Event()
    server.load("large", 12)
    server.load("small", 8)

    def unload_when_released(handler):
        release.wait(30)
        server.unload("large")
        handler.reply(200, {"done_reason": "unload"})

    server.overrides["/api/generate"] = unload_when_released
    daemon = product.start({"servers": [server.entry()]})
    with subprocess.Popen(product.argv("make-room", "23G")) as command:
        eventually(lambda: server.paths("POST"))
        command.kill()
    release.set()
    daemon.wait_for("evicted")
    daemon.wait_for_samples(2)
    assert server.paths("POST") == ["/api/generate"]


def test_an_igpu_is_a_fallback_that_exec_names_and_make_room_avoids(product, commands, machine, card):
    add_halo(machine)
    card.hold("game", 20)
    assert commands.run("make-room", "10G").returncode == 1
    assert APU in commands.out("make-room", "10G", "--gpu", APU) and APU in commands.out("make-room", "60G")
    done = product.run("exec", "--need", "10G", *SHOW_MASKS)
    assert done.stdout.strip() == "HIP_VISIBLE_DEVICES=1" and "is an integrated GPU" in done.stderr
