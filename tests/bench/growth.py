"""Whether cost grows with the machine's size, or with time."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from tests.bench.rig import Row, add_cards, bench_machine, own_places, resident_mib
from tests.support.machines import Card
from tests.support.waiting import free_port, soon
from vrammon.machine.files import Files
from vrammon.machine.processes import Scanner
from vrammon.metrics.exposition import exposition
from vrammon.metrics.series import points
from vrammon.monitor.watcher import Watcher
from vrammon.policy.actions import ListModels
from vrammon.policy.state import accounts
from vrammon.servers.embedded import Embedded
from vrammon.service.daemon import Daemon
from vrammon.settings import Settings
from vrammon.values.demands import Refresh
from vrammon.values.models import Model, Wanted
from vrammon.values.text import GIB

SMALL, LARGE = (8, 20, 2000), (80, 200, 20_000)  # GPUs, models, processes
NOISE = 1.2  # ten times the size may measure as twelve times the cost
RULES, MANY_MODELS = 1000, 8000
SAMPLES = 1_000_000
WARM_UP_ROUNDS = 3000  # by then the receipts are at their most, and each log has been cut once


class Models:
    name = "simulated"

    def __init__(self, card=None):
        self.card, self.loaded = card, {}

    async def models(self):
        return list(self.loaded.values())

    async def unload(self, name):
        del self.loaded[name]
        self.card.hold("model", 0)


def scale():
    small, large = (asyncio.run(_costs_ms(*size)) for size in (SMALL, LARGE))
    for step in small:
        factor = large[step] / small[step]
        measured = f"{small[step]:.2f} ms to {large[step]:.1f} ms: {factor:.1f} times"
        yield Row(f"Ten times the size: {step}", measured, "about 10 times", factor <= 10 * NOISE)


async def _costs_ms(gpu_count, model_count, process_count):
    with bench_machine() as (machine, _):
        gpus, server = add_cards(machine, gpu_count), Models()
        for pid in range(2000, 2000 + process_count - gpu_count):
            if len(server.loaded) < model_count:
                machine.add_process(pid, "runner", {gpus[pid % gpu_count]: (GIB, 0)})
                server.loaded[pid] = Model(f"model{pid}", pid=pid)
            else:
                machine.link(f"proc/{pid}/fd/0", "/dev/null")
        files, uses = Files(machine.root), itertools.count()
        watcher = Watcher(files, Settings(), None)
        watcher.connections.add(adapter := Embedded(server))
        async with watcher:
            await soon(lambda: sum(len(gpu.models) for gpu in watcher.status().gpus) == model_count)
            await asyncio.sleep(5)  # the scans that follow the loads would be counted in the first steps

            async def list_models():
                server.loaded[2000] = Model("model2000", pid=2000, last_used=next(uses))
                await watcher.connections.list(ListModels(adapter.traits.address, Wanted()))

            async def scan():
                Scanner(files, watcher.reader.drivers).scan(watcher.reader.cards, thorough=True)

            async def scrape():
                exposition(points(watcher, watcher.status()))

            steps = {
                "a sample": watcher.next_reading,
                "a list of models": list_models,
                "a scan of every process": scan,
                "a scrape": scrape,
            }
            costs = {name: [] for name in steps}
            for _ in range(20):  # in rounds, since a host's speed drifts and one burst of tries sees only one speed
                for name, step in steps.items():
                    costs[name] += [await _cpu_ms(step) for _ in range(3)]
                await asyncio.sleep(0.5)
            return {name: min(tries) for name, tries in costs.items()}


async def _cpu_ms(step):
    started = time.process_time()
    await step()
    return 1000 * (time.process_time() - started)


def rules():
    """The longest that the loop is held up while it takes in the models, and then a reload."""
    stall_ms = asyncio.run(_longest_stall_ms())
    yield Row(f"Longest stall with {RULES:,} rules and {MANY_MODELS:,} models", f"{stall_ms:.0f} ms")


async def _longest_stall_ms():
    with bench_machine() as (machine, _):
        Card(machine)
        settings = {"models": [{"match": f"*rule{number}*", "priority": 1} for number in range(RULES)]}
        watcher, stalls = Watcher(Files(machine.root), Settings.from_dict(settings), None), []
        for number in range(MANY_MODELS // 1000):
            server = Models()
            server.name, server.loaded = f"server{number}", {each: Model(f"m{number}-{each}") for each in range(1000)}
            watcher.connections.add(Embedded(server))

        async def tick():
            while True:
                before = time.perf_counter()
                await asyncio.sleep(0.001)
                stalls.append(time.perf_counter() - before)

        ticking = asyncio.create_task(tick())
        async with watcher:
            await asyncio.sleep(5)
            watcher.configure(Settings.from_dict({"models": settings["models"][::-1]}))
            await asyncio.sleep(5)
            assert len(watcher.status().gpus[0].models) == MANY_MODELS
        ticking.cancel()
        return 1000 * max(stalls)


def soak():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        early, late, rounds = fresh_process.submit(_soak_here).result()
    yield Row(f"{SAMPLES:,} samples", f"{rounds:,} evictions, and as many reloads")
    for name, allowance in (("resident MiB", 2), ("descriptors", 0), ("threads", 2), ("series", 0)):
        measured = f"{early[name]:.4g} to {late[name]:.4g}"
        yield Row(f"  {name}", measured, "flat", late[name] <= early[name] + allowance)


def _soak_here():
    with bench_machine() as (machine, product):
        return asyncio.run(_soak(machine, own_places(product)))


async def _soak(machine, places):
    card, closed_port = Card(machine), free_port()
    server = Models(card)

    def settings(round_number):
        return Settings.from_dict(
            places
            | {
                "listen": "127.0.0.1:0",
                "thresholds": {"critical": {"for": 0}},
                "eviction": {"min_idle": 0},
                "servers": [{"kind": "ollama", "name": f"down{round_number}", "url": f"127.0.0.1:{closed_port}"}],
                "hooks": [{"events": ["evicted"], "command": ["true", str(round_number)]}],
            }
        )

    samples, rounds, early, quiet_s = 0, 0, None, accounts.QUIET_S
    accounts.QUIET_S = 0  # only to hurry the warm-up
    daemon = Daemon(Files(machine.root), settings(0), lambda: settings(rounds))
    watcher = daemon.watcher
    watcher.connections.add(Embedded(server))
    async with daemon:
        while not early or samples < SAMPLES:
            rounds += 1
            card.hold("game", 0)
            card.hold("model", 12)
            server.loaded[f"model{rounds}"] = Model(f"model{rounds}", size=12 * GIB)
            await daemon.reload()
            await watcher.ask(Refresh())
            card.hold("game", 11)
            while watcher.evictions.total() < rounds:
                await watcher.next_reading()
                samples += 1
            if rounds == WARM_UP_ROUNDS:
                samples, early, accounts.QUIET_S = 0, await _footprint(watcher), quiet_s
        return early, await _footprint(watcher), rounds - WARM_UP_ROUNDS


async def _footprint(watcher):
    await asyncio.sleep(1)  # for the last hook to end
    series = len(list(points(watcher, watcher.status())))
    gc.collect()
    descriptors, threads = (len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task"))
    return {"resident MiB": resident_mib(os.getpid()), "descriptors": descriptors, "threads": threads, "series": series}
