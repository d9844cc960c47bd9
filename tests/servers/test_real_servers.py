"""Real programs on a simulated GPU whose counters follow their RSS."""

import json

import pytest

from tests.support.product import quick
from tests.support.real_servers import MODEL_MIB
from tests.support.waiting import eventually
from vrammon.values.text import MIB

# Any one model is enough to bring the GPU back from 400 MiB available.
TIGHT = {"critical": {"available_below": "450MiB", "for": 0}, "warning": "off", "host_floor": 0, "hysteresis": "1%"}


def test_the_idler_of_two_ollama_models_goes_when_other_memory_grows(product, ollama, rss_gpu):
    rss_gpu.servers = [ollama]
    ollama.use("first")
    ollama.use("second")
    daemon = product.start(quick(servers=[ollama.entry], thresholds=TIGHT, eviction={"settle": "15s"}))
    daemon.wait_for_models(2)
    rss_gpu.leave(400 * MIB)

    daemon.wait_for("evicted")
    daemon.wait_for_samples(10)
    assert ollama.loaded() == ["second:latest"] and daemon.gpu()["level"] == "ok"
    assert daemon.metric("vrammon_evictions_total", outcome="freed") == 1
    assert MODEL_MIB * MIB < daemon.metric("vrammon_evicted_bytes_total") < 2 * MODEL_MIB * MIB


def test_the_right_model_goes_across_servers_and_a_stream_is_never_cut(product, ollama, router, rss_gpu):
    rss_gpu.servers = [ollama, router]
    daemon = product.start(quick(servers=[ollama.entry, router.entry], thresholds=TIGHT, eviction={"settle": "15s"}))
    eventually(lambda: [server["up"] for server in daemon.status()["servers"]] == [True, True])
    daemon.wait_for_samples(25)
    assert (ollama.loaded(), router.loaded()) == ([], [])

    router.use("first")
    daemon.wait_for_models(1)
    ollama.use("second")
    daemon.wait_for_models(2)
    # The router's model has been idle for longer, as far as any list shows, but it is streaming.
    with router.stream("first", 80) as stream:
        stream.readline()
        rss_gpu.leave(400 * MIB)
        assert daemon.wait_for("evicted")["model"] == "second:latest"
        last = json.loads(stream.read().strip().splitlines()[-1].removeprefix(b"data: "))
    assert (last["stop"], last["tokens_predicted"], router.loaded()) == (True, 80, ["first"])

    rss_gpu.leave(0)
    receipt = daemon.wait_for("evicted", 2)
    assert (receipt["server"], receipt["outcome"], router.loaded()) == ("llama.cpp", "freed", [])


def test_a_pin_on_a_model_made_from_another_holds_the_runner_that_they_share(product, ollama, rss_gpu):
    rss_gpu.servers = [ollama]
    ollama.ask("/api/create", {"model": "derived", "from": "first", "system": "Be brief.", "stream": False})
    ollama.use("first")
    ollama.use("derived")
    rss_gpu.leave(100 * MIB)
    product.configure({"servers": [ollama.entry], "models": [{"match": "derived", "pinned": True}]})
    refused = product.run("make-room", "200MiB")
    assert "first:latest stays: pinned" in refused.stderr and ollama.loaded() == ["first:latest"]


@pytest.mark.parametrize("with_daemon", [True, False])
def test_exec_makes_room_in_ollama(product, ollama, rss_gpu, with_daemon):
    rss_gpu.servers = [ollama]
    ollama.use("first")
    ollama.use("second")
    rss_gpu.leave(1500 * MIB)
    product.configure({"servers": [ollama.entry]})
    if with_daemon:
        product.start().wait_for_models(2)
    refused = product.run("exec", "--need", "3GiB", "--", "echo", "started")
    assert (refused.returncode, refused.stdout, len(ollama.loaded())) == (125, "", 2)
    done = product.run("exec", "--need", "1600MiB", "--", "echo", "started")
    assert (done.returncode, done.stdout, ollama.loaded()) == (0, "started\n", ["second:latest"])
    assert "Unloading first:latest from ollama" in done.stderr
    assert [receipt["outcome"] for receipt in product.json("history")["receipts"]] == ["freed"]
