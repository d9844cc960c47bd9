"""A stand-in for nvidia-smi's CSV queries. Like the real one, it prints its errors on stdout.

Its state has a `mode`, the cards, and these quirks: `start_s`, how long a start takes while no other holds the driver
open; `warnings`, lines to print before each answer; and `one_id`, to refuse a list of bus ids.
"""

import fcntl
import json
import os
import sys
import time

HERE = os.path.dirname(sys.argv[0])
NO_DEVICES = 6, "No devices were found"
FAILURES = {
    "no driver": (9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."),
    "mismatch": (18, "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 535.161"),
    "no library": (12, "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system."),
    "no permission": (4, "Failed to initialize NVML: Insufficient Permissions"),
    "devices taken away": (255, "Failed to initialize NVML: Unknown Error"),
}
HANDLE = "Unable to determine the device handle for GPU"
# How a card can be `lost`: the exit status and the message. With a status, no card gets a row.
LOSSES = {
    "by address": (15, HANDLE + " {gpu}: GPU is lost.  Reboot the system to recover this GPU"),
    "run together": (255, HANDLE + "{gpu}: Unknown Error"),
    "by index": (255, HANDLE + "{index}: Unknown Error"),
    "not found": (255, HANDLE + " {gpu}: Not Found"),
    "undetected": (255, "Unable to detect the device handle for GPU{gpu}: Unknown Error"),
    "in new words": (255, "Words that no driver has used yet"),
    "among the rows": (None, HANDLE + "{index}: {gpu}: Unknown Error"),
    "in silence": (None, ""),
}


def state():
    with open(f"{HERE}/state.json") as file:
        return json.load(file)


def fail(status, message):
    print(message)
    sys.exit(status)


def hang_while(condition):
    for _ in range(1200):
        if not condition(state()):
            return
        time.sleep(0.1)
    sys.exit(1)


def open_cards(options):
    """What a start does. It returns the cards that it will answer for."""
    now, ids = state(), options["--id"].split(",") if "--id" in options else None
    if now["mode"] == "no loader":
        print("nvidia-smi: error while loading shared libraries: libdl.so.2", file=sys.stderr)
        sys.exit(127)
    if now["mode"] in FAILURES:
        fail(*FAILURES[now["mode"]])
    found, said = [], False
    for index, (gpu, card) in enumerate(now["cards"].items()):
        if card.get("hidden") or gpu not in (ids or [gpu]):
            continue
        status, message = LOSSES.get(card["lost"], LOSSES["run together"]) if card.get("lost") else (None, None)
        if message:
            print(message.format(gpu=gpu.upper(), index=index))
            said = True
        if status:
            sys.exit(status)
        found += [gpu] * (message is None)
    if not found or (ids and not said and len(found) < len(ids)) or (now.get("one_id") and len(ids or ()) > 1):
        fail(*NO_DEVICES)
    return found


def card_row(index, gpu, card):
    total, reserved, used = card["memory"]
    row = {
        "uuid": f"GPU-{index + 1:08x}-aaaa-bbbb-cccc-000000000000",
        "name": card["name"],
        "memory.total": total,
        "memory.used": used,
        "memory.free": total if isinstance(total, str) else total - reserved - used,
        "mig.mode.current": card.get("mig", "[N/A]"),
        "compute_mode": card.get("compute_mode", "Default"),
    }
    if card.get("lost"):  # a stream outlives its card
        row = dict.fromkeys(row, "[GPU is lost]" if card["lost"] == "by address" else "[Unknown Error]")
    return row | {"pci.bus_id": f"0000{gpu.upper()}"}


def answer(options, gpus):
    hang_while(lambda now: now["mode"] == "hang" or any(now["cards"][gpu].get("hangs") for gpu in gpus))
    now = state()
    if now["mode"] == "no driver":  # the others leave a running stream alone
        fail(*FAILURES["no driver"])
    while now["mode"] == "garbage":
        sys.stdout.buffer.write(b"\xff\x00,,,,,,,\x1b[2J" * 1000)
    for index, (gpu, card) in enumerate(now["cards"].items()):
        if gpu in gpus and "--query-gpu" in options:
            print(", ".join(str(card_row(index, gpu, card)[field]) for field in options["--query-gpu"].split(",")))
        elif gpu in gpus:
            for pid, name, size in card.get("apps", []):
                app = {"gpu_bus_id": f"0000{gpu.upper()}", "pid": pid, "used_gpu_memory": size, "process_name": name}
                print(", ".join(str(app[field]) for field in options["--query-compute-apps"].split(",")))
    sys.stdout.flush()


def open_driver():
    driver = os.open(f"{HERE}/driver", os.O_CREAT | os.O_RDONLY)
    try:
        fcntl.flock(driver, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(driver, fcntl.LOCK_UN)
        time.sleep(state().get("start_s", 0))
    except BlockingIOError:
        pass
    fcntl.flock(driver, fcntl.LOCK_SH)


def warn():
    for warning in state().get("warnings", ()):
        print(warning)


if __name__ == "__main__":
    with open(f"{HERE}/calls", "a") as calls:
        calls.write(f"{os.getpid()} {' '.join(sys.argv[1:])}\n")
    given = dict(argument.split("=") for argument in sys.argv[1:])
    open_driver()
    warn()
    opened = open_cards(given)
    answer(given, opened)
    while "--loop-ms" in given:
        time.sleep(int(given["--loop-ms"]) / 1000)
        warn()
        answer(given, opened)
