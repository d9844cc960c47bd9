"""The shipped scrape job, alerts and dashboard, against a real Prometheus."""

import json
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.machines import APU, DGPU, DGPU2, Card, add_discrete, add_halo
from tests.support.product import REPOSITORY, Product, http, quick
from tests.support.real_servers import serving
from tests.support.standins import LlamaCpp, Ollama, Webhook
from tests.support.waiting import eventually, free_port, program
from vrammon.simulation.machine import SimulatedMachine, device_folder
from vrammon.values.text import GIB

SHIPPED = REPOSITORY / "config/prometheus"
DASHBOARD = json.loads((REPOSITORY / "config/grafana/vrammon.json").read_text())
RULES = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]
QUERIES = {rule["alert"]: rule["expr"] for rule in RULES} | {
    f"{panel['title']} {target['refId']}".removesuffix(" A"): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}


@pytest.mark.parametrize(
    "arguments",
    [("check", "config", SHIPPED / "prometheus.yml"), ("test", "rules", Path(__file__).with_name("alert-cases.yml"))],
    ids=["config", "rules"],
)
def test_promtool_accepts(arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus:
    def __init__(self, url):
        self.url = url

    def ask(self, path, **parameters):
        status, text = http(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def values(self, query, *labels, instance=".*", gpu=".*"):
        found = self.ask("query", query=query.replace("$instance", instance).replace("$gpu", gpu))["result"]
        return {" ".join(each["metric"][label] for label in labels): float(each["value"][1]) for each in found}

    def wait_for_history(self, targets):
        eventually(lambda: self.values("sum(count_over_time(up[1m]) > bool 20)") == {"": targets})

    def check(self, expected):
        for name, (labels, values) in expected.items():
            tolerance = 0.25 if "increase(" in QUERIES[name] else 1e-9  # increase() extrapolates
            assert self.values(QUERIES[name], *labels) == pytest.approx(values, rel=tolerance), name

    def choices(self, variable, instance=".*"):
        query = next(each["query"] for each in DASHBOARD["templating"]["list"] if each["name"] == variable)
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query.replace("$instance", instance)).groups()
        return set(self.ask(f"label/{label}/values", **{"match[]": series}))


def scraping(folder, targets):
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
    config["scrape_configs"][0] |= {"scrape_interval": "200ms", "static_configs": [{"targets": targets}]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(SHIPPED / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    argv = [program("prometheus"), f"--config.file={folder}/prometheus.yml", f"--web.listen-address={address}"]
    argv.append(f"--storage.tsdb.path={folder}/tsdb")
    return Prometheus(f"http://{address}"), serving(argv, {}, f"http://{address}/-/ready", folder / "prometheus.log")


def test_the_operators_rules_are_the_same():
    copied = yaml.safe_load((REPOSITORY / "config/kubernetes/monitoring/rules.yaml").read_text())
    assert copied["spec"] == yaml.safe_load((SHIPPED / "alerts.yml").read_text())


ON_TWO_MACHINES = {
    "VrammonEvictionsNotWorking": (("server", "outcome"), {"stubborn failed": 1}),
    "VrammonGpuUnreadable": (("gpu",), {DGPU2: 1}),
    "VrammonNothingToEvict": (("gpu",), {DGPU: 1}),
    "VrammonServerDown": (("server",), {"gone": 0}),
    "VrammonStalled": ((), {}),
    "VrammonDown": ((), {}),
    "Contended GPUs": ((), {"": 1}),
    "Unreadable GPUs": ((), {"": 1}),
    "Servers down": ((), {"": 1}),
    "Daemons down": ((), {"": 0}),
    "Pressure": (("gpu",), {DGPU: 23 / 24, APU: 116 / 122}),
    "Pressure B": (("level",), {"warning": 0.8, "critical": 0.9}),
    "Available": (("gpu",), {DGPU: GIB, APU: 6 * GIB}),
    "Holders": (("holder",), {"kept": 8 * GIB, "stubborn": 2 * GIB, "vllm": 114 * GIB}),
    "Pools in use": (
        ("gpu", "pool"),
        {
            f"{DGPU} vram": 23 * GIB,
            f"{DGPU} gtt": 0,
            f"{DGPU2} gtt": 0,
            f"{APU} vram": 2 * GIB,
            f"{APU} gtt": 114 * GIB,
        },
    ),
    "Evictable": (("gpu",), {DGPU: 0, APU: 0}),
    "Evictions": (("outcome",), {"freed": 1, "failed": 1, "no_effect": 0, "dry_run": 0}),
    "Freed by evictions": (("server",), {"ollama": 4 * GIB, "stubborn": 0, "gone": 0}),
}
ON_A_BAD_DAY = {
    "VrammonGpuLost": (("gpu",), {DGPU2: 1}),
    "VrammonGpuUnreadable": ((), {}),
    "VrammonModelSpilled": (("server",), {"ollama": 3 * GIB}),
    "VrammonLoadsFailing": (("server",), {"llama.cpp": 1}),
    "VrammonGateDown": (("server",), {"ollama": 0}),
    "VrammonGateRefusing": (("server",), {"llama.cpp": 1}),
    "VrammonConfigRefused": ((), {"": 0}),
    "Lost GPUs": ((), {"": 1}),
    "Gates down": ((), {"": 1}),
    "Requests at gates": (("outcome",), {"passed": 1, "waited": 0, "expired": 1, "abandoned": 0}),
    "Waiting at gates": (("server",), {"ollama": 0, "llama.cpp": 0}),
    "Wait at gates": (("server",), {"llama.cpp": 2.5 + 0.95 * 2.5}),  # in the bucket from 2.5 to 5 s
    "Spilled to the CPU": (("server",), {"ollama": 3 * GIB, "llama.cpp": 0}),
    "Failed loads": (("server",), {"ollama": 0, "llama.cpp": 1}),
    "VrammonLoadsFallingShort": (("server", "outcome"), {"llama.cpp failed": 1}),
    "VrammonPolicyFault": ((), {}),
    "Loads": (("outcome", "gated"), {"failed false": 1, "whole true": 1}),
    "Load time": (("server",), {"llama.cpp": 1 + 0.95 * 1.5}),  # in the bucket from 1 to 2.5 s
    "Internal errors": ((), {"": 0}),
    "Reserved": (("gpu",), {DGPU: 15 * GIB, DGPU2: 0}),
}


def test_every_query_is_tried():
    assert ON_TWO_MACHINES.keys() | ON_A_BAD_DAY.keys() == QUERIES.keys()


def test_queries_give_what_two_machines_imply(folder, machine, product, standins):
    """On the desktop a game displaces one model and another refuses to go. The Halo is full, and healthy."""
    card = Card(machine)
    ollama, stubborn, gone = (standins.start(Ollama, card) for _ in range(3))
    stubborn.load("stubborn", 2)
    stubborn.overrides["/api/generate"] = lambda handler: time.sleep(1) or handler.reply(500)
    ollama.load("idle", 4)
    ollama.load("kept", 8)
    gone.overrides["*"] = lambda handler: handler.reply(503)
    add_discrete(machine, DGPU2)
    machine.put(f"{device_folder(DGPU2)}/mem_info_vram_used", "garbage")
    servers = [ollama.entry(gpus=[DGPU]), stubborn.entry(name="stubborn", gpus=[DGPU]), gone.entry(name="gone")]
    desktop = product.start(quick(servers=servers, models=[{"match": "kept", "pinned": True}]))
    desktop.wait_for_models(3)

    halo_machine = SimulatedMachine(folder / "halo/root")
    add_halo(halo_machine, vram=(2, 2), gtt=(114, 120), host=(125, 10))
    halo_machine.add_process(500, "vllm", {APU: (0, 114 * GIB)})
    with Product(folder / "halo", halo_machine.root) as second:
        halo = second.start(quick(control_socket=str(folder / "halo.sock"), state_dir=str(folder / "halo")))
        here, there = (daemon.url.removeprefix("http://") for daemon in (desktop, halo))
        prometheus, running = scraping(folder, [here, there])
        with running:
            prometheus.wait_for_history(2)
            card.hold("game", 9)
            desktop.wait_for("evicted")
            card.hold("game", 13)
            # Nothing is left to evict from the moment that the last model is asked, so wait for its refusal too.
            eventually(lambda: prometheus.values(QUERIES["VrammonEvictionsNotWorking"]))
            eventually(lambda: prometheus.values(QUERIES["VrammonNothingToEvict"]))

            prometheus.check(ON_TWO_MACHINES)
            assert prometheus.values(QUERIES["VrammonNothingToEvict"], "instance") == {here: 1}
            assert prometheus.choices("instance") == {here, there}
            assert prometheus.choices("gpu") == {DGPU, DGPU2, APU}
            assert prometheus.choices("gpu", instance=there) == {APU}
            assert prometheus.values(QUERIES["Contended GPUs"], instance=there) == {"": 0}
            assert prometheus.values(QUERIES["Available"], "gpu", gpu=DGPU) == {DGPU: GIB}
            assert len(prometheus.ask("rules")["groups"][0]["rules"]) == len(RULES)

            halo.stop()
            eventually(lambda: prometheus.values(QUERIES["VrammonDown"], "instance") == {there: 0})
            assert prometheus.values(QUERIES["Daemons down"]) == {"": 1}


def test_queries_give_what_a_bad_day_implies(folder, machine, card, product, standins):
    """A model has spilled, a gate's port is taken, a job holds the rest of the GPU, and a second GPU falls off."""
    ollama, llama = standins.start(Ollama, card), standins.start(LlamaCpp, card)
    llama.offered |= {"too large": 40, "modest": 6, "tiny": 0.5}
    llama.load_s = 1.01
    add_discrete(machine, DGPU2)
    taken = standins.start(Webhook).url
    servers = [ollama.entry(gpus=[DGPU], gate=taken), llama.entry(gpus=[DGPU], gate="127.0.0.1:0")]
    models = [{"match": "split", "pinned": True}, {"match": "modest", "needs": "6GiB"}]
    models.append({"match": "tiny", "needs": "512MiB", "pinned": True})
    daemon = product.start(quick(servers=servers, models=models, eviction={"max_wait": "2.7s"}))
    gate = daemon.status()["servers"][1]["gate"]
    prometheus, running = scraping(folder, [daemon.url.removeprefix("http://")])
    with running, ExitStack() as jobs:
        card.hold("game", 16)
        daemon.wait_for_samples(2)
        ollama.load("split", 8, size_vram=8 * GIB)
        ollama.models["split"].size = 11 * GIB
        daemon.wait_for("spilled")
        card.hold("game", 0)
        prometheus.wait_for_history(1)

        assert http(f"{gate}/v1/models")[0] == 404
        product.out("load", "tiny")
        daemon.wait_for("loaded", 2)
        llama.drop("tiny")
        llama.infer("too large")
        daemon.wait_for("load_failed")
        job = jobs.enter_context(
            subprocess.Popen(
                product.argv("exec", "--gpu", DGPU, "--need", "15GiB", "--hold", "cat"), stdin=subprocess.PIPE
            )
        )
        eventually(lambda: job.poll() is not None or daemon.gpu(DGPU)["reserved"])
        assert http(f"{gate}/v1/chat/completions", {"model": "modest"})[0] == 503
        shutil.rmtree(machine.root / device_folder(DGPU2))
        eventually(lambda: daemon.gpu(DGPU2)["lost"])
        product.configure("thresholds: [")
        daemon.process.send_signal(signal.SIGHUP)

        eventually(lambda: prometheus.values(QUERIES["VrammonConfigRefused"]))
        prometheus.check(ON_A_BAD_DAY)
