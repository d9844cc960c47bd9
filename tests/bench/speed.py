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
from tests.support.standins import Ollama, StandIns
from tests.support.waiting import eventually, free_port
from vrammon.simulation.machine import device_folder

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
        for place, gpu in enumerate(add_cards(machine, 8)):
            _add_what_node_exporter_reads(machine, place, gpu)
        daemon = product.start()
        ports = [int(daemon.url.rpartition(":")[2]), *([free_port()] if exporter else [])]
        peer = exporter and _start_node_exporter(exporter, machine, ports[1])
        try:
            ours, *theirs = _median_scrapes_ms(ports)
        finally:
            if peer:
                peer.kill()
                peer.wait()
        daemon.status()
        resident = resident_mib(daemon.process.pid)
    if theirs:
        measured = f"{ours:.2f} ms; node_exporter {theirs[0]:.2f} ms"
        yield Row("Scrape of eight GPUs", measured, "twice node_exporter", ours <= 2 * theirs[0])
    else:
        yield Row("Scrape of eight GPUs", f"{ours:.2f} ms; node_exporter is not installed", "twice node_exporter")
    yield Row("Resident memory, eight GPUs", f"{resident:.1f} MiB", "55 MiB", resident <= 55)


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


def _median_scrapes_ms(ports):
    """Turn about, each on one kept connection."""
    connections = {HTTPConnection("127.0.0.1", port): [] for port in ports}
    for _ in range(SCRAPES):
        for connection, times in connections.items():
            started = time.perf_counter()
            connection.request("GET", "/metrics")
            connection.getresponse().read()
            times.append(1000 * (time.perf_counter() - started))
    return [statistics.median(times) for times in connections.values()]
