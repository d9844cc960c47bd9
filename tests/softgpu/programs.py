"""`game` and `train`, two commands that take memory on the first card of a software GPU."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from tests.softgpu.pool import Client, Pool
from vrammon.values.text import GIB, MIB

# Both grow by 1 GiB a second, as a program does that reads its data from an SSD.
STEP_MIB = 128
STEP_S = 0.125

SCRIPT = """#!{python} -IB
import sys

sys.path.insert(0, {repository!r})
from tests.softgpu import programs

programs.{name}({pool!r})
"""


def install(folder, pool, python):
    """Writes both commands into the folder."""
    repository = str(Path(__file__).resolve().parents[2])
    for name in ("game", "train"):
        (folder / name).write_text(
            SCRIPT.format(python=python, repository=repository, name=name, pool=str(pool.folder))
        )
        (folder / name).chmod(0o755)


def game(pool_folder):
    """A simulated game. As under amdgpu, what does not fit spills into GTT, and moves back when there is room."""
    arguments = parse_arguments(game)
    vram = Client(Pool(Path(pool_folder)), os.getpid())
    gtt = Client(Pool(Path(pool_folder, "gtt")), os.getpid())
    on_card = 0
    spilled_s = 0
    for wanted in growth(arguments):
        while on_card < wanted and can_hold(vram, on_card + STEP_MIB):
            on_card += STEP_MIB
        gtt.hold(wanted - on_card)
        if on_card < wanted:
            spilled_s += STEP_S
    print(f"game: ran for {arguments.seconds:g} s, and was short of GPU memory for {spilled_s:.0f} s")


def train(pool_folder):
    """A simulated training job. As PyTorch does, it fails if its memory does not fit."""
    arguments = parse_arguments(train)
    vram = Client(Pool(Path(pool_folder)), os.getpid())
    for wanted in growth(arguments):
        if not can_hold(vram, wanted):
            sys.exit("train: out of GPU memory")
    print("train: done")


def parse_arguments(program):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = argparse.ArgumentParser(description=program.__doc__)
    parser.add_argument("--gib", type=float, default=6, help="how much memory it takes (default: 6)")
    parser.add_argument("--seconds", type=float, default=15, help="how long it runs (default: 15)")
    return parser.parse_args()


def growth(arguments):
    """Yields the MiB that the program wants at each step, until its time is over."""
    last_step = int(arguments.gib * GIB / MIB / STEP_MIB)
    for step in range(1, int(arguments.seconds / STEP_S) + 1):
        yield min(step, last_step) * STEP_MIB
        time.sleep(STEP_S)


def can_hold(client, mib):
    try:
        client.hold(mib)
    except MemoryError:
        return False
    return True
