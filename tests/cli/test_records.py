"""What a running daemon records of loads, and how commands, metrics and hooks show it. The GPU is simulated."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.product import http, quick
from tests.support.standins import LlamaCpp, Ollama, Webhook
from tests.support.waiting import PATIENCE_S, eventually
from vrammon.cli.top_view import frame
from vrammon.control.client import ask_daemon
from vrammon.control.messages import AskOverview
from vrammon.settings import Settings
from vrammon.values.text import GIB

CHAT = "/v1/chat/completions"


class Household:
    """An Ollama and a llama.cpp behind their gates. Only one large model fits on their GPU."""

    def __init__(self, product, commands, card, standins):
        self.product = product
        self.commands = commands
        self.ollama = standins.start(Ollama, card)
        self.ollama.offered |= {"chat": 14, "writer": 15}
        self.llama = standins.start(LlamaCpp, card)
        self.llama.offered |= {"coder": 16}

    def start(self, **settings):
        servers = [server.entry(gate="127.0.0.1:0") for server in (self.ollama, self.llama)]
        self.daemon = self.product.start(quick(servers=servers, **settings))
        eventually(lambda: all(server["up"] and server["gate"] for server in self.daemon.status()["servers"]))
        self.daemon.wait_for_samples(2)
        self.gates = {server["url"]: server["gate"] for server in self.daemon.status()["servers"]}
        return self.daemon

    def ask(self, server, model, path=CHAT, **body):
        return http(self.gates[server.url] + path, {"model": model, **body})[0]

    def load(self, server, model):
        """Asks for the model at its gate, and waits until its load has been recorded."""
        before = len(self.daemon.logged("loaded"))
        status = self.ask(server, model)
        self.daemon.wait_for("loaded", before + 1)
        return status

    def loads(self):
        return self.commands.json("history", "--all")["loads"]

    def models(self):
        return {model["model"]: model for model in self.commands.json("models")["models"]}

    def top(self):
        overview = ask_daemon(Settings(), AskOverview(str(self.product.root)))
        return " ".join(frame(overview, "", 160, 50, True).plain.split())

    def screens(self):
        return self.commands.words("status"), self.top()


@pytest.fixture
def home(product, commands, card, standins):
    return Household(product, commands, card, standins)


def test_swaps_are_in_the_history_the_summary_and_the_metrics(home, commands):
    daemon = home.start()
    for server, model in (home.ollama, "chat"), (home.llama, "coder"), (home.ollama, "chat"), (home.ollama, "writer"):
        assert home.load(server, model) == 200

    loads = home.loads()
    assert [(load["model"], load["evicted"], load["dropped"]) for load in loads] == [
        ("chat", [], []),
        ("coder", ["chat"], []),
        ("chat", ["coder"], []),
        ("writer", [], ["chat"]),
    ]
    assert {(load["outcome"], load["gated"], load["client"]) for load in loads} == {("whole", True, "127.0.0.1")}
    assert [load["took_bytes"] / GIB for load in loads[:2]] == [14, 16]
    # The counters may not tell what a load took while its server dropped another model.
    assert loads[3]["took_bytes"] in (None, 15 * GIB)
    assert loads[2]["expected_bytes"] == 14 * GIB
    assert all(load["load_s"] >= home.ollama.load_s for load in loads)

    summary = commands.json("history", "--summary")
    assert (summary["loads"]["whole"], summary["gated"], summary["room_made"]["whole"]) == (4, 4, 2)
    assert summary["swaps"] == [{"models": ["chat", "coder"], "count": 2}, {"models": ["chat", "writer"], "count": 1}]
    assert summary["freed_bytes"] == 30 * GIB
    assert "vrammon made room for 2: 2 whole on the GPU" in commands.words("history", "--summary")

    assert daemon.metric("vrammon_loads_total", server="ollama", outcome="whole", gated="true") == 3
    assert daemon.metric("vrammon_loads_total", server="ollama", outcome="whole", gated="false") == 0
    assert daemon.metric("vrammon_load_seconds_bucket", server="llama.cpp", le="+Inf") == 1
    assert daemon.metric("vrammon_load_seconds_sum", server="llama.cpp") == loads[1]["load_s"]
    for screen in (*home.screens(), commands.words("history", "--all")):
        assert loads[3]["message"] in screen
    assert not any("around its gate" in screen for screen in home.screens())

    daemon.stop()
    assert home.loads() == loads
    assert commands.json("history", "--summary") == summary


def test_a_wait_is_shown_while_it_lasts_and_recorded_with_its_load(home, commands):
    daemon = home.start()
    home.load(home.ollama, "chat")
    home.ollama.may_answer.clear()
    may_load = threading.Event()
    bring_up = home.llama.bring_up
    home.llama.bring_up = lambda name: may_load.wait(PATIENCE_S) and bring_up(name)
    with ThreadPoolExecutor() as pool:
        pool.submit(home.ask, home.ollama, "chat")
        eventually(lambda: home.ollama.running)
        waiting = pool.submit(home.load, home.llama, "coder")
        try:
            eventually(lambda: re.search(r"has waited ([2-9]|\d\d) s", commands.words("status")))
            assert all("at the gate of llama.cpp, 4 min left" in screen for screen in home.screens())
        finally:
            home.ollama.may_answer.set()
        try:
            eventually(lambda: daemon.status()["loading"])
            assert all("coder loading on llama.cpp for" in screen for screen in home.screens())
        finally:
            may_load.set()
        assert waiting.result() == 200

    load = home.loads()[-1]
    assert load["waited_s"] >= 1.5
    assert "chat" in load["reason"]
    assert daemon.logged("loaded")[-1]["waited_s"] == load["waited_s"]
    assert "Asked for by a request from 127.0.0.1. It was waiting for chat" in commands.words("history", "--all")
    assert commands.json("history", "--summary")["waits"]["longest_s"] == load["waited_s"]


def test_a_dry_run_rehearses_the_gate_and_claims_no_help(home, commands):
    home.ollama.load("chat", 14)
    daemon = home.start(eviction={"dry_run": True})
    assert home.load(home.llama, "coder") == 500
    assert home.ollama.unloaded == []
    (receipt,) = daemon.receipts()
    assert (receipt["outcome"], receipt["model"], receipt["demanded_by"]) == ("dry_run", "chat", "coder")

    summary = commands.json("history", "--summary")
    assert (summary["loads"]["failed"], summary["evictions"]["dry_run"]) == (1, 1)
    assert (sum(summary["room_made"].values()), summary["freed_bytes"], summary["swaps"]) == (0, 0, [])
    assert "would have made 1 eviction, but unloaded nothing" in commands.words("history", "--summary")

    (finding,) = commands.json("doctor")["findings"]
    assert finding["problem"] == "coder failed to load."
    for advice in (finding["remedy"], *home.screens()):
        assert "Send its clients" not in advice
        assert "A gate would" not in advice


def test_a_model_that_could_not_be_unloaded_is_not_recorded_as_evicted(home, commands):
    home.llama.load("coder", 16)
    home.llama.overrides["/models/unload"] = lambda handler: handler.reply(500)
    home.start()
    home.load(home.ollama, "chat")
    assert [(load["outcome"], load["evicted"]) for load in home.loads()] == [("spilled", [])]
    assert "vrammon made room for none of them" in commands.words("history", "--summary")


def test_a_client_that_goes_around_a_gate_is_named_with_the_address_to_use(home, commands):
    daemon = home.start()
    assert http(home.ollama.url + CHAT, {"model": "chat"})[0] == 200
    daemon.wait_for("loaded")
    (load,) = home.loads()
    assert (load["model"], load["gated"], load["client"], load["waited_s"]) == ("chat", False, None, None)
    assert daemon.metric("vrammon_loads_total", server="ollama", outcome="whole", gated="false") == 1
    for screen in (*home.screens(), commands.words("doctor")):
        assert "A client of ollama bypassed its gate" in screen
        assert f"Send its clients to {home.gates[home.ollama.url]} instead of {home.ollama.url}" in screen
        assert "A client of llama.cpp" not in screen


def test_models_lists_and_forgets_sizes_with_and_without_a_daemon(home, commands):
    daemon = home.start(models=[{"match": "writer", "needs": "17GiB"}])
    home.load(home.ollama, "chat")
    home.load(home.llama, "coder")
    known = home.models()
    assert {name: (model["state"], model["needs"] / GIB, model["source"]) for name, model in known.items()} == {
        "chat": ("unloaded", 14, "measured"),
        "writer:latest": ("unloaded", 17, "configured"),
        "coder": ("resident", 16, "measured"),
    }
    assert known["chat"]["load_s"] >= home.ollama.load_s
    assert "chat ollama unloaded 14.0 GiB measured" in commands.words("models")

    daemon.stop()
    assert home.models() == known
    assert commands.run("models", "--forget", "nobody").returncode == 2
    assert commands.out("models", "--forget", "CODER").startswith("Forgot")
    home.start()
    assert (home.models()["coder"]["needs"], home.models()["chat"]["needs"]) == (None, 14 * GIB)
    commands.out("models", "--forget", "ollama")
    home.daemon.stop()
    assert "chat" not in home.models()


def test_hooks_get_loads_and_recoveries_and_other_payloads_gain_no_load_fields(home, standins, folder):
    webhook = standins.start(Webhook)
    hooks = [
        {"events": ["loaded", "evicted", "server_down", "server_up"], "webhook": webhook.url},
        {"events": ["loaded"], "command": ["sh", "-c", 'env > "$0.new"; mv "$0.new" "$0"', str(folder / "env")]},
    ]
    home.ollama.load("chat", 14)
    daemon = home.start(hooks=hooks)
    home.load(home.llama, "coder")
    home.ollama.overrides["*"] = lambda handler: handler.reply(503)
    daemon.wait_for("server is down")
    home.ollama.overrides.clear()
    eventually(lambda: len(webhook.requests) == 4)

    sent = {request.body["event"]: request.body for request in webhook.requests}
    assert sent["loaded"] == home.loads()[0]
    assert sent["server_up"]["server"] == "ollama"
    assert sent["server_up"].keys() == sent["server_down"].keys()
    assert not {"gated", "waited_s", "evicted"} & (sent["evicted"].keys() | sent["server_down"].keys())
    eventually((folder / "env").exists)
    variables = set((folder / "env").read_text().splitlines())
    assert {"VRAMMON_OUTCOME=whole", "VRAMMON_GATED=true", 'VRAMMON_EVICTED=["chat"]'} <= variables
    for screen in home.screens():
        assert "Server ollama answers again" in screen
        assert "is down" not in screen


def test_nothing_that_a_request_says_is_kept_but_a_confirmed_name(home, commands, folder):
    daemon = home.start(eviction={"max_wait": "1s"})
    options = {"num_ctx": 4096, "canary": 1, "stop": ["canary"], "num_batch": "canary"}
    secrets = {"prompt": "canary", "options": options, "user": "canary", "keep_alive": "canary"}
    assert home.ask(home.ollama, "chat", "/api/generate?canary=canary", **secrets) == 200
    assert [home.ask(server, "canary", **secrets) for server in (home.ollama, home.llama)] == [404, 404]
    home.ollama.may_answer.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(home.ask, home.ollama, "chat", "/api/generate", **secrets)
        try:
            eventually(lambda: home.ollama.running)
            assert home.ask(home.llama, "coder", **secrets) == 503
            # A server that cannot be asked confirms no name.
            home.ollama.overrides["/api/show"] = lambda handler: handler.reply(500, {"error": "canary"})
            assert home.ask(home.ollama, "canary-2", **secrets) == 404
        finally:
            home.ollama.may_answer.set()
    assert home.ask(home.llama, "coder", **secrets) == 200
    daemon.wait_for("loaded", 2)

    shown = [daemon.get(path)[1] for path in ("/metrics", "/page/data.json")]
    shown += [json.dumps(home.models()), commands.words("history", "--all")]
    daemon.stop()
    stored = {path.name: path.read_text() for path in (folder / "state/vrammon").glob("*.json*")}
    assert {"loads.jsonl", "sizes.json", "events.jsonl", "history.jsonl"} <= stored.keys()
    assert [text for text in (daemon.text, *shown, *stored.values()) if "canary" in text] == []


def test_doctor_names_a_server_whose_loads_take_no_gpu(home, commands):
    home.llama.card = None
    home.start(models=[{"match": "coder", "needs": "16GiB"}])
    home.load(home.llama, "coder")
    assert home.loads()[0]["outcome"] == "cpu"
    (finding,) = commands.json("doctor")["findings"]
    assert finding["problem"] == "The last load of llama.cpp had room on the GPU, but ran on the CPU."
    assert "Restart it" in finding["remedy"]


def test_doctor_names_a_load_that_hangs(home, commands):
    daemon = home.start(eviction={"max_wait": "1s"})
    home.llama.load("coder", 2, status="loading")
    eventually(lambda: daemon.status()["servers"][1]["hanging_loads"])
    for screen in (commands.words("doctor"), *home.screens()):
        assert "The load of coder on llama.cpp seems to hang." in screen
        assert "`vrammon unload` with its name clears it" in screen


def test_a_refused_reload_is_shown_until_one_succeeds(home, product):
    daemon = home.start()
    good = product.config.read_text()
    product.configure(good + "intervall: 1s\n")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.status()["reload_refused"])
    product.configure(good)
    for screen in home.screens():
        assert "The last reload was refused, so the old settings still hold" in screen
        assert "intervall" in screen
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "refused" not in home.top())


def test_a_server_that_wants_a_key_is_not_told_to_start(home, commands, product):
    home.llama.key = "s3cret"
    product.configure(quick(servers=[home.llama.entry()]))
    for screen in (commands.words("status"), commands.words("doctor")):
        assert "answered 401" in screen
        assert "Give its entry an `api_key_file`" in screen
        assert "Start it" not in screen
