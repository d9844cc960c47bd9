"""The checks, in order. Sizes that are only asked for, and never allocated, force the evictions."""

import json
import time
from typing import NamedTuple

from tests.gpu.rig import Failed, call, wait_until
from vrammon.values.text import GIB, MIB, size_text

SMALL, LARGE = 512 * MIB, GIB
CONTEXT = GIB  # at most, for what a runtime takes before any tensor
MOST_TAKEN = LARGE + 2 * CONTEXT
NOISE, HOST_NOISE = 128 * MIB, 256 * MIB  # a desktop moves the counters, and every program moves MemAvailable
TOTAL_ERROR = 0.1  # a runtime keeps part of the memory from programs
PATIENCE_S, STEADY_S, STEADY_BYTES = 8, 0.4, 16 * MIB


class Row(NamedTuple):
    check: str
    expected: str
    seen: str
    passed: bool


def model(size):
    return f"{size // MIB}:mib"


def mib(size):
    return "unknown" if size is None else f"{size / MIB:.0f} MiB"


def used(gpu):
    """None for a GPU with no counters of its own."""
    pools = [gpu["vram"], gpu["gtt"]] if gpu["unified"] else [gpu["vram"]]
    return sum(pool["used"] for pool in pools) if all(pool and pool["used"] is not None for pool in pools) else None


def difference(larger, smaller):
    return None if larger is None or smaller is None else larger - smaller


class Checks:
    def __init__(self, rig, torch, gpu):
        self.rig, self.torch, self.id, self.noise = rig, torch, gpu, NOISE

    def rows(self):
        self.rig.start_daemon()
        yield from self.launch()
        yield from self.readings(SMALL)
        self.ask("first", SMALL, keep_alive=0)
        yield from self.readings(LARGE)
        yield from self.holder()
        yield from self.eviction()
        yield from self.gate()

    def launch(self):
        (device,) = json.loads(self.rig.run("pick", "--gpu", self.id, "--json"))["devices"]
        seen, _ = self.rig.start_servers(self.torch.python, self.id, "first", "second")
        masks = " ".join(f"{name}={value}" for name, value in seen["masks"].items())
        yield Row("`exec`'s mask", "PyTorch sees 1 device", f"{seen['devices']}, with {masks}", seen["devices"] == 1)
        if seen["devices"] != 1:
            raise Failed("it is not known which GPU the tensors would go to")
        is_near = abs(device["total"] - seen["total"]) <= TOTAL_ERROR * seen["total"]
        yield Row("Size", f"{mib(seen['total'])}, by PyTorch", mib(device["total"]), is_near)
        self.servers = [self.rig.server_entry("first"), self.rig.server_entry("second", gate=self.rig.ports["gate"])]
        # They speak Ollama's API, but unlike Ollama they would not move to a freer GPU.
        self.servers = [entry | {"gpus": [self.id]} for entry in self.servers]
        self.rig.reload(servers=self.servers)

    def readings(self, size):
        before = self.steady()
        self.noise = HOST_NOISE if before["limit"] == "host" else NOISE

        def changes():
            after = self.rig.gpu(self.id)
            rise = {} if used(before) is None else {"used rises": difference(used(after), used(before))}
            return rise | {"available falls": difference(before["available"], after["available"])}

        self.ask("first", size)
        seen = wait_until(changes, lambda seen: all(self.is_near(each, size) for each in seen.values()), PATIENCE_S)
        for what, change in seen.items():
            yield Row(f"Allocate {size_text(size)}: {what}", mib(size), mib(change), self.is_near(change, size))

    def holder(self):
        def look():
            return next((each for each in self.rig.gpu(self.id)["holders"] if each["pid"] == pid), None)

        def is_right(holder):
            is_named = holder and holder["name"] == model(LARGE)
            return bool(is_named) and LARGE <= (holder["bytes"] or 0) <= LARGE + CONTEXT

        pid = self.rig.processes["first"].pid
        holder = wait_until(look, is_right, PATIENCE_S)
        absent = "no holder has its pid (in a container, try --pid=host)"
        seen = f"{holder['name']}, {mib(holder['bytes'])}" if holder else absent
        yield Row("Holder", f"{model(LARGE)}, {mib(LARGE)} and a context", seen, is_right(holder))

    def eviction(self):
        self.rig.run("make-room", f"{(self.steady()['available'] + LARGE // 2) // MIB}MiB", "--gpu", self.id)
        left = len(call(self.rig.ports["first"], "/api/ps")["models"])
        yield Row("`make-room` evicts", "0 models left", f"{left} left", left == 0)
        yield self.receipt("Its receipt", 1, "make-room")

    def gate(self):
        self.ask("first", LARGE)
        wait_until(lambda: self.rig.gpu(self.id)["models"], bool, PATIENCE_S)
        needs = f"{(self.steady()['available'] + LARGE // 4) // MIB}MiB"
        self.rig.reload(servers=self.servers, models=[{"match": model(SMALL), "needs": needs}])
        asked_at = time.monotonic()
        self.ask("gate", SMALL)
        unloaded_at = call(self.rig.ports["first"], "/times")["unloaded_at"] or 0
        loaded_at = call(self.rig.ports["second"], "/times")["loaded_at"]
        in_order = asked_at < unloaded_at < loaded_at
        seen = f"it loaded after {loaded_at - asked_at:.1f} s, {'once the other had gone' if in_order else 'too soon'}"
        yield Row("A load through a gate", "another server's model goes first", seen, in_order)
        yield self.receipt("Its receipt", 2, model(SMALL))

    def receipt(self, check, number, demanded_by):
        receipts = wait_until(self.rig.receipts, lambda receipts: len(receipts) >= number, PATIENCE_S)
        expected = f"freed {mib(LARGE)} for {demanded_by}"
        if len(receipts) != number:
            return Row(check, expected, f"{len(receipts)} receipts, not {number}", False)
        last = max(receipts, key=lambda receipt: receipt["time"])
        is_right = (last["outcome"], last["demanded_by"]) == ("freed", demanded_by)
        seen = f"{last['outcome']} {mib(last['freed_bytes'])} for {last['demanded_by']}"
        return Row(check, expected, seen, is_right and self.is_near(last["freed_bytes"], LARGE))

    def ask(self, server, size, **more):
        call(self.rig.ports[server], "/api/generate", {"model": model(size), "prompt": "hello", "stream": False} | more)

    def is_near(self, seen, size):
        return seen is not None and abs(seen - size) <= self.noise

    def steady(self):
        def two_readings():
            if (first := self.rig.gpu(self.id))["available"] is None:
                self.rig.run("pick", "--gpu", self.id)  # ends the gap that a laptop's card is given to fall asleep in
            time.sleep(STEADY_S)
            second = self.rig.gpu(self.id)
            return difference(first["available"], second["available"]), second

        _, gpu = wait_until(two_readings, lambda seen: seen[0] is not None and abs(seen[0]) <= STEADY_BYTES, 3)
        if gpu["available"] is None:
            raise Failed(f"its memory is unknown: {gpu['cause']}")
        return gpu
