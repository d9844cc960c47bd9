"""Runs the whole of `make test-gpu` on simulated machines, with a stand-in for PyTorch."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.machines import APU, DGPU, DGPU2, RTX, RTX2, NvidiaSmi, add_arc, add_discrete, add_halo
from tests.support.product import REPOSITORY
from vrammon.settings import places
from vrammon.values.text import GIB

# A user has none of the tests' own dependencies.
WITHOUT_PYTEST = "import runpy, sys; sys.modules['pytest'] = None; runpy.run_module('tests.gpu', run_name='__main__')"


def run(machine, world=None, **variables):
    if world is not None:
        usual = {"root": str(machine.root), "total": 24 * GIB, "obeys": True, "scale": 1, "apu": False}
        standin = str(Path(__file__).with_name("standin"))
        variables = {"SIMULATED_GPUS": json.dumps(usual | world), "PYTHONPATH": standin} | variables
    argv = [sys.executable, "-c", WITHOUT_PYTEST, "--simulated", str(machine.root)]
    environment = os.environ | {"TORCH_PYTHON": sys.executable} | variables
    done = subprocess.run(argv, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=150)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def results(done):
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return [(row[0], row[-1]) for row in rows[1:]]


def two_radeons(machine):
    add_discrete(machine, DGPU, used=12)
    add_discrete(machine, DGPU2)
    return {"vendor": "amd", "gpus": [DGPU, DGPU2]}


def apu(machine):
    add_halo(machine, host=(64, 32), offered=124)
    return {"vendor": "amd", "gpus": [APU], "total": 124 * GIB, "apu": True}


def two_geforces(machine):
    NvidiaSmi(machine).add(RTX, (24576, 400, 12000)).add(RTX2, (24576, 400, 0))
    return {"vendor": "nvidia", "gpus": [RTX, RTX2]}


def arc(machine):
    add_arc(machine, size=24)
    return {"vendor": "intel", "gpus": [DGPU]}


@pytest.mark.parametrize(
    ("build", "mask"),
    [(apu, "HIP_VISIBLE_DEVICES=0"), (two_geforces, "CUDA_VISIBLE_DEVICES=1"), (arc, "ZE_AFFINITY_MASK=0")],
)
def test_every_check_passes_is_labelled_simulated_and_touches_nothing_of_the_users(machine, folder, build, mask):
    (folder / "vrammon.yaml").write_text("this would not load")
    places.user_socket().parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as users_daemon:
        users_daemon.bind(str(places.user_socket()))
        users_daemon.listen()
        done = run(machine, build(machine))
        users_daemon.setblocking(False)
        with pytest.raises(BlockingIOError):
            users_daemon.accept()
    assert done.returncode == 0, done.stdout + done.stderr
    assert [result for _, result in results(done)] == ["ok"] * 11 and mask in done.stdout
    assert done.stdout.startswith("**Simulated") and not places.user_state().exists()
    assert not [pid for pid in os.listdir(machine.root / "proc") if pid.isdigit() and os.path.exists(f"/proc/{pid}")]


def test_a_mask_that_has_no_effect_fails_before_anything_is_allocated(machine):
    done = run(machine, two_radeons(machine) | {"obeys": False})
    failed = [("`exec`'s mask", "**FAILED**"), ("The remaining checks", "**FAILED**")]
    assert (done.returncode, results(done)) == (1, failed)


@pytest.mark.parametrize(
    ("used", "world", "variables", "reason"),
    [
        (None, None, {}, "no GPU here"),
        (0, None, {}, "no PyTorch was found"),
        (0, None, {"TORCH_PYTHON": "/no/such/python"}, "does not run"),
        (0, {"vendor": "amd", "gpus": []}, {"TORCH_PYTHON": "", "VIRTUAL_ENV": sys.prefix}, "stand-in (no GPU)"),
        (19, {"vendor": "amd", "gpus": [DGPU]}, {}, "has 5.0 GiB available"),
    ],
)
def test_it_skips_with_a_reason(machine, used, world, variables, reason):
    if used is not None:
        add_discrete(machine, used=used)
    done = run(machine, world, **variables)
    assert done.returncode == 0 and done.stdout.startswith("Skipped: ") and reason in done.stdout
