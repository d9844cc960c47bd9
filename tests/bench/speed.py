"""How long a reaction, a scrape and `count` take."""

import random
import shutil
import statistics
import subprocess
import time
from http.client import HTTPConnection

from tests.bench.rig import Row, add_cards, bench_machine, own_places, resident_mib
from tests.support.machines import Card
from tests.support.product import http
from tests.support.standins import Lemonade, LlamaCpp, Ollama, StandIns
from tests.support.waiting import eventually, free_port
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB, MIB

CROSSINGS, MODEL_GIB = 60, 0.25
SCRAPES, COUNTS = 500, 30


def latency():
    with bench_machine() as (machine, product), StandIns() as standins:
        card = Card(machine)
        ollama = standins.start(Ollama, card)
        for number in range(CROSSINGS):
            ollama.load(f"model{number}", MODEL_GIB)
        thresholds = {"critical": {"for": 0}, "hysteresis": "0%"}  # so that each crossing costs one model
        settings = {"servers": [ollama.entry()], "thresholds": thresholds, "eviction": {"min_idle": 0}}
        daemon = product.start(own_places(product) | settings)
        daemon.wait_for_models(CROSSINGS)
        game = 0.9 * 24 - CROSSINGS * MODEL_GIB - MODEL_GIB / 2
        card.hold("game", game)
        daemon.wait_for("level changed")
        delays, phases = [], random.Random(0)
        for crossing in range(1, CROSSINGS + 1):
            time.sleep(0.3 + phases.random() * 0.2)
            crossed = time.monotonic()
            card.hold("game", game + crossing * MODEL_GIB)
            daemon.wait_for("evicted", crossing)
            unloads = [request for request in ollama.requests if request.path == "/api/generate"]
            delays.append(1000 * (unloads[crossing - 1].at - crossed))
    p95 = statistics.quantiles(delays, n=20)[-1]
    measured = f"p95 {p95:.0f} ms, median {statistics.median(delays):.0f} ms"
    yield Row("From crossing critical to the unload request", measured, "p95 150 ms", p95 <= 150)


def scrape():
    exporter = shutil.which("prometheus-node-exporter") or shutil.which("node_exporter")
    with bench_machine() as (machine, product):
        gpus = add_cards(machine, 8)
        for place, gpu in enumerate(gpus):
            _add_what_node_exporter_reads(machine, place, gpu)
        daemon = product.start(own_places(product) | {"interval": "50ms"})
        ports = [int(daemon.url.rpartition(":")[2]), *([free_port()] if exporter else [])]
        peer = exporter and _start_node_exporter(exporter, machine, ports[1])
        try:
            ours, *theirs = _median_scrapes_ms(ports, machine, gpus)
        finally:
            if peer:
                peer.kill()
                peer.wait()
    if theirs:
        measured = f"{ours:.2f} ms; node_exporter {theirs[0]:.2f} ms"
        yield Row("Scrape of eight GPUs", measured, "node_exporter's", ours <= theirs[0])
    else:
        yield Row("Scrape of eight GPUs", f"{ours:.2f} ms; node_exporter is not installed", "node_exporter's")


def memory():
    for gates, target in ((0, 52), (3, 52)):
        with bench_machine() as (machine, product), StandIns() as standins:
            gpus = add_cards(machine, 8)
            servers = [standins.start(kind) for kind in (Ollama, LlamaCpp, Lemonade)[:gates]]
            entries = [server.entry(gate="127.0.0.1:0", gpus=gpus[:1]) for server in servers]
            daemon = product.start(own_places(product) | {"servers": entries})
            for server, state in zip(servers, daemon.status()["servers"], strict=True):
                server.offered["model"] = 1
                for _ in range(20):
                    assert http(f"{state['gate']}/v1/chat/completions", {"model": "model"})[0] == 200
            for _ in range(SCRAPES):
                daemon.get("/metrics")
            resident = resident_mib(daemon.process.pid)
        what = "Resident memory, eight GPUs" + f" and {gates} gates" * bool(gates)
        yield Row(what, f"{resident:.1f} MiB", f"{target} MiB", resident <= target)


def count():
    with bench_machine() as (machine, product):
        add_cards(machine, 8)
        times = []
        for _ in range(COUNTS):
            started = time.perf_counter()
            printed = subprocess.check_output(product.argv("count"))
            times.append(1000 * (time.perf_counter() - started))
            assert printed == b"8\n"
    median = statistics.median(times)
    yield Row("vrammon count, whole process", f"{median:.0f} ms", "150 ms", median <= 150)


def _add_what_node_exporter_reads(machine, place, gpu):
    machine.link(f"sys/class/drm/card{place}/device", f"../../../bus/pci/devices/{gpu}")
    machine.put(f"{device_folder(gpu)}/uevent", "DRIVER=amdgpu")
    for name in ("gpu_busy_percent", "mem_info_vis_vram_total", "mem_info_vis_vram_used", "unique_id"):
        machine.put(f"{device_folder(gpu)}/{name}", place)


def _start_node_exporter(exporter, machine, port):
    flags = ["--collector.disable-defaults", "--collector.drm", "--web.disable-exporter-metrics"]
    places = [f"--path.sysfs={machine.root}/sys", f"--web.listen-address=127.0.0.1:{port}"]
    peer = subprocess.Popen([exporter, *flags, *places], stderr=subprocess.DEVNULL)
    eventually(lambda: http(f"http://127.0.0.1:{port}/metrics")[1].count("node_drm_memory_vram_used_bytes{") == 8)
    return peer


def _median_scrapes_ms(ports, machine, gpus):
    """Turn about, each on one kept connection, and each time with new counters that the daemon has read."""
    connections = {HTTPConnection("127.0.0.1", port): [] for port in ports}
    for number in range(SCRAPES):
        for gpu in gpus:
            machine.set_used(gpu, "vram", 12 * GIB + number * MIB)
        for connection, times in connections.items():
            time.sleep(0.04)
            started = time.perf_counter()
            connection.request("GET", "/metrics")
            connection.getresponse().read()
            times.append(1000 * (time.perf_counter() - started))
    return [statistics.median(times) for times in connections.values()]
