"""A stand-in for nvidia-smi's CSV queries. Like the real one, it prints its errors on stdout."""

import json
import os
import sys
import time

HERE = os.path.dirname(sys.argv[0])


def card_row(index, gpu, card):
    total, reserved, used = card["memory"]
    return {
        "pci.bus_id": f"0000{gpu.upper()}",
        "uuid": f"GPU-{index + 1:08x}-aaaa-bbbb-cccc-000000000000",
        "name": card["name"],
        "memory.total": total,
        "memory.used": used,
        "memory.free": total if isinstance(total, str) else total - reserved - used,
        "mig.mode.current": card.get("mig", "[N/A]"),
        "compute_mode": card.get("compute_mode", "Default"),
    }


def answer(options):
    with open(f"{HERE}/state.json") as file:
        state = json.load(file)
    if state["mode"] == "no driver":
        print("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
        sys.exit(9)
    if state["mode"] == "hang":
        time.sleep(120)
    while state["mode"] == "garbage":
        sys.stdout.buffer.write(b"\xff\x00,,,,,,,\x1b[2J" * 1000)
    for index, (gpu, card) in enumerate(state["cards"].items()):
        if card.get("hidden") or gpu not in options.get("--id", gpu):
            continue
        if card.get("lost"):
            print(f"Unable to determine the device handle for GPU{index}: {gpu}: Unknown Error")
            sys.exit(15)
        if "--query-gpu" in options:
            print(", ".join(str(card_row(index, gpu, card)[field]) for field in options["--query-gpu"].split(",")))
        else:
            for pid, name, size in card.get("apps", []):
                app = {"gpu_bus_id": f"0000{gpu.upper()}", "pid": pid, "used_gpu_memory": size, "process_name": name}
                print(", ".join(str(app[field]) for field in options["--query-compute-apps"].split(",")))
    sys.stdout.flush()


if __name__ == "__main__":
    with open(f"{HERE}/calls", "a") as calls:
        calls.write(f"{os.getpid()} {' '.join(sys.argv[1:])}\n")
    given = dict(argument.split("=") for argument in sys.argv[1:])
    answer(given)
    while "--loop-ms" in given:
        time.sleep(int(given["--loop-ms"]) / 1000)
        answer(given)
