"""The daemon beside servers that show less than they hold."""

from tests.support.machines import DGPU, gib
from tests.support.product import quick
from tests.support.standins import ComfyUi, Lemonade, Ollama, Vllm
from tests.support.waiting import eventually
from vrammon.values.text import GIB


def test_a_comfyui_whose_weights_pytorch_does_not_count_is_listed_by_its_process_and_freed(product, card, standins):
    server = standins.start(ComfyUi, card)
    server.pages_weights = True
    server.load("checkpoint", 15)
    card.machine.add_process(10, "python", {DGPU: gib(15, 0)}, arguments=["/opt/ComfyUI/main.py"])
    daemon = product.start(quick(servers=[server.entry()]))
    daemon.wait_for_models(1)
    card.hold("game", 8.5)
    eventually(lambda: server.unloaded)
    card.machine.add_process(10, "python", {DGPU: gib(0.3, 0)}, arguments=["/opt/ComfyUI/main.py"])
    assert daemon.wait_for("evicted")["outcome"] == "freed" and daemon.gpu()["models"] == []


def test_where_its_process_is_hidden_such_a_comfyui_is_listed_by_its_jobs(product, card, standins):
    server = standins.start(ComfyUi, card)
    server.pages_weights, server.weights = True, 15
    daemon = product.start(quick(servers=[server.entry()]))
    eventually(lambda: daemon.status()["servers"][0]["up"])
    assert daemon.gpu()["models"] == []
    server.submit()
    eventually(lambda: server.history)
    daemon.wait_for_models(1)
    assert product.run("make-room", "20GiB").returncode == 0 and daemon.receipts()[0]["freed_bytes"] == 15 * GIB


def test_a_lemonade_model_that_loads_unlisted_evicts_nothing_while_it_fits(product, card, standins):
    idle, lemonade = standins.start(Ollama, card), standins.start(Lemonade, card)
    idle.load("idle", 8)
    card.machine.add_process(10, "lemond")
    daemon = product.start(quick(servers=[idle.entry(), lemonade.entry()]))
    daemon.wait_for_models(1)
    for size in (4, 14.5):
        card.machine.add_process(11, "llama-server", {DGPU: gib(size, 0)}, parent=10)
        lemonade.hold("new", size)
        eventually(lambda size=size: size * GIB in (each["bytes"] for each in daemon.gpu()["holders"]))
    daemon.wait_for_samples(10)
    lemonade.load("new", 14.5, pid=11)
    daemon.wait_for_models(2)
    assert (daemon.gpu()["level"], idle.unloaded) == ("critical", [])


def test_a_vllm_that_sleeps_without_freeing_is_woken_at_once_and_left_alone(product, card, standins):
    server = standins.start(Vllm, card)
    server.sleep_mode = server.shows_its_flags = False
    server.load("engine", 15)
    daemon = product.start(quick(servers=[server.entry()], eviction={"settle": "300ms"}))
    daemon.wait_for_models(1)
    card.hold("game", 8.5)
    eventually(lambda: any("--enable-sleep-mode" in (each["reason"] or "") for each in daemon.gpu()["models"]))
    assert (server.unloaded, list(server.models), daemon.receipts()[0]["outcome"]) == (
        ["engine"],
        ["engine"],
        "no_effect",
    )
