"""Checks vrammon against a real GPU, with tensors of known sizes, and prints a table for a report."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu.checks import MOST_TAKEN, Checks, Row
from tests.gpu.finding_torch import Skip, find_torch
from tests.gpu.rig import Failed, Rig
from vrammon.values.text import size_text
from vrammon.values.version import VERSION

LEFT_SHARE = 0.15  # with less, a daemon of the user's might evict one of their models for this test's sake


def choose_gpu(rig, torch, choice):
    gpus = [gpu for gpu in json.loads(rig.run("status", "--json"))["gpus"] if gpu["vendor"] == torch.vendor]
    if not gpus:
        raise Skip(f"{torch.version} sees a GPU that vrammon does not measure; `vrammon doctor` says why")
    (device,) = json.loads(rig.run("pick", "--vendor", torch.vendor, "--gpu", choice, "--json"))["devices"]
    if device["available"] < (wanted := int(MOST_TAKEN + LEFT_SHARE * device["total"])):
        has = f"{device['id']} has {size_text(device['available'])} available"
        raise Skip(f"{has}, and this test wants {size_text(wanted)} so that it crowds nothing out")
    return next(gpu for gpu in gpus if gpu["id"] == device["id"])


def describe(gpu):
    kind = {True: "unified", False: "discrete", None: "not classified"}[gpu["unified"]]
    return f"{gpu['name']} ({', '.join(filter(None, (gpu['id'], gpu['gfx'], kind)))})"


def show(row):
    cells = (*row[:3], "ok" if row.passed else "**FAILED**")
    print(f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |", flush=True)
    return row.passed


def run(rig, choice, is_simulated):
    if not int(rig.run("count", "--physical")):
        raise Skip("there is no GPU here that vrammon measures; `vrammon doctor` says why")
    torch, started = find_torch(), time.monotonic()
    gpu = choose_gpu(rig, torch, choice)
    label = "**Simulated: no GPU was used.** " * is_simulated
    print(f"{label}vrammon {VERSION} on {describe(gpu)}, Linux {platform.release()}, {torch.version}\n")
    print(f"| Check{' (simulated)' * is_simulated} | Expected | Seen | Result |\n|---|---|---|---|", flush=True)
    results = []
    try:
        for row in Checks(rig, torch, gpu["id"]).rows():
            results.append(show(row))
    except (Failed, OSError, subprocess.TimeoutExpired) as error:
        results.append(show(Row("The remaining checks", "they run", str(error), False)))
    print(f"\n{sum(results)} of {len(results)} passed in {time.monotonic() - started:.0f} s.")
    if not all(results):
        print("Please report this table, with the file that `vrammon snapshot FILE` saves.")
        for name in rig.processes:
            print(
                f"\nThe end of the {name} process's output:",
                *rig.log(name).splitlines()[-15:],
                sep="\n",
                file=sys.stderr,
            )
    return all(results)


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("--gpu", default="auto", help="a device index or PCI address; by default, as `pick` chooses")
    parser.add_argument("--simulated", metavar="ROOT", help="read a simulated machine, and label the table so")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="vrammon-") as folder, Rig(Path(folder), options.simulated or "/") as rig:
        try:
            return 0 if run(rig, options.gpu, bool(options.simulated)) else 1
        except Skip as skip:
            print(f"Skipped: {skip}.")
            return 0
        except (Failed, subprocess.TimeoutExpired) as error:
            return f"Failed: {error}"


if __name__ == "__main__":
    sys.exit(main())
