"""The installed daemon, against stand-ins."""

import json
import signal
import subprocess

import pytest

from tests.support.machines import DGPU, DGPU2, Card, gib
from tests.support.product import quick
from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, Ollama, Vllm, Webhook
from tests.support.waiting import eventually
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB


def start_with(product, server, count=1, *arguments, **settings):
    daemon = product.start(quick(**{"servers": [server.entry()]} | settings), *arguments)
    daemon.wait_for_models(count)
    return daemon


@pytest.mark.parametrize("kind", [Ollama, LlamaCpp, Lemonade, Vllm, ComfyUi])
def test_a_model_gives_way_and_leaves_a_receipt(product, card, standins, kind):
    server = standins.start(kind, card)
    server.load("model", 8)
    daemon = start_with(product, server)
    card.hold("game", 15.5)
    daemon.wait_for("evicted")
    (receipt,) = daemon.receipts()
    assert (receipt["gpu"], receipt["server"], receipt["outcome"], receipt["freed_bytes"]) == (
        DGPU,
        kind.kind,
        "freed",
        8 * GIB,
    )
    daemon.stop()
    assert product.json("history") == {"receipts": [receipt]}


def test_a_full_card_says_once_why_nothing_goes_and_then_nothing(product, card, standins):
    server = standins.start(Ollama, card)
    server.load("big", 23)
    daemon = start_with(product, server, eviction={"min_idle": "1s"})
    line = daemon.wait_for("nothing may be evicted")
    assert (line["reason"], line["setting"]) == ("nothing has taken memory since the last load", "eviction.when")
    before = daemon.text
    daemon.wait_for_samples(25)
    assert daemon.text == before and server.unloaded == []
    assert (daemon.metric("vrammon_gpu_contended"), daemon.metric("vrammon_evictable_bytes")) == (0, 23 * GIB)


def test_the_note_survives_a_restart(product, card, standins):
    server = standins.start(Ollama, card)
    server.load("big", 23)
    start_with(product, server).stop()
    card.hold("game", 0.7)
    assert product.start().wait_for("evicted")["model"] == "big"


def test_the_note_does_not_survive_a_reboot(product, machine, card, standins):
    server = standins.start(Ollama, card)
    server.load("big", 23)
    start_with(product, server).stop()
    card.hold("game", 0.7)
    machine.put("proc/sys/kernel/random/boot_id", "another")
    product.start().wait_for("nothing may be evicted")
    assert server.unloaded == []


def test_a_model_that_loaded_since_the_last_list_is_seen_before_anything_goes(product, card, standins):
    first, second = standins.start(Ollama, card), standins.start(LlamaCpp, card)
    first.load("old", 11)
    daemon = start_with(product, first, servers=[first.entry(), second.entry()])
    second.load("new", 11.5)
    daemon.wait_for("nothing may be evicted")
    assert first.unloaded == second.unloaded == []


def test_pins_and_a_request_found_at_the_last_moment_are_honoured(product, card, standins):
    router, lemonade = standins.start(LlamaCpp, card), standins.start(Lemonade, card)
    router.load("streaming", 4, busy=True)
    router.load("mine", 4)
    lemonade.load("theirs", 4, pinned=True)
    daemon = start_with(
        product, router, 3, servers=[router.entry(), lemonade.entry()], models=[{"match": "mi*", "pinned": True}]
    )
    card.hold("game", 11.5)
    line = daemon.wait_for("nothing may be evicted")
    assert (
        set(line["reason"].split("; ")) == {"busy", "pinned", "pinned by its server"}
        and "models[].pinned" in line["setting"]
    )
    assert router.unloaded == []
    router.models["streaming"].busy = False
    daemon.wait_for("evicted")
    assert (router.unloaded, lemonade.unloaded) == (["streaming"], [])


def test_a_dry_run_reports_once_and_unloads_nothing(product, card, standins):
    server = standins.start(Ollama, card)
    server.load("idle", 8, used=4e9)
    server.load("recent", 8, used=4e9 + 1)
    daemon = start_with(product, server, 2, "--dry-run")
    card.hold("game", 7.5)
    daemon.wait_for("would evict")
    daemon.wait_for_samples(10)
    assert [(each["model"], each["outcome"]) for each in daemon.receipts()] == [("idle", "dry_run")]
    assert product.run("make-room", "4GiB").returncode == 1 and server.paths("POST") == []


@pytest.mark.parametrize(
    ("flaw", "event", "outcome"), [("frees", "evicted", "no_effect"), ("obeys", "eviction_failed", "failed")]
)
def test_two_unloads_that_free_nothing_pause_eviction(product, card, standins, flaw, event, outcome):
    server = standins.start(Ollama, card)
    for name in "abcd":
        server.load(name, 2)
    setattr(server, flaw, False)
    daemon = start_with(product, server, 4, eviction={"settle": "300ms"})
    card.hold("game", 15.5)
    daemon.wait_for("eviction is paused")
    daemon.wait_for_samples(10)
    assert len(server.unloaded) == 2 and daemon.metric("vrammon_evicted_bytes_total") == 0
    daemon.stop()  # a model that has not gone yet gets its receipt then
    assert [(each["event"], each["outcome"]) for each in product.json("history")["receipts"]] == [(event, outcome)] * 2


def test_a_refused_unload_passes_the_turn_to_the_next_model(product, card, standins):
    broken, sound = standins.start(Ollama, card), standins.start(Lemonade, card)
    broken.overrides["/api/generate"] = lambda handler: handler.reply(500)
    broken.load("a", 4)
    broken.load("b", 4)
    sound.load("c", 4)
    daemon = start_with(
        product, broken, 3, servers=[broken.entry(), sound.entry()], models=[{"match": "c", "priority": 1}]
    )
    card.hold("game", 11.5)
    daemon.wait_for("evicted")
    assert [each["outcome"] for each in daemon.receipts()] == ["failed", "failed", "freed"]


def test_a_hanging_server_is_down_once_delays_nothing_and_recovers(product, card, standins):
    hanging, sound = standins.start(Lemonade), standins.start(Ollama, card)
    hanging.overrides["*"] = lambda handler: handler.hang()
    sound.load("model", 8)
    daemon = start_with(product, sound, servers=[hanging.entry(), sound.entry()])
    card.hold("game", 15.5)
    daemon.wait_for("evicted")
    eventually(lambda: len(hanging.requests) >= 3)
    assert daemon.metric("vrammon_server_up", server="lemonade") == 0
    assert [line["cause"] for line in daemon.logged("server is down")] == ["no answer in 3 s"]
    hanging.overrides.clear()
    daemon.wait_for("server is up again")


def test_processes_put_each_ollama_model_on_its_own_gpu(product, machine, card, standins):
    other, server = Card(machine, DGPU2), standins.start(Ollama)
    machine.add_process(100, "ollama", arguments=["serve"], cgroup="/system.slice/ollama.service")
    for pid, name, where in ((101, "idle", card), (102, "recent", other)):
        blob = f"sha256-{pid:064}"
        server.load(name, 7, blob=blob)
        where.hold(name, 8)
        arguments = ["runner", "--model", f"/blobs/{blob}", "--port", str(pid)]
        machine.add_process(
            pid, "ollama", {where.id: gib(8, 0)}, arguments=arguments, parent=100, cgroup="/ollama.service"
        )
    expected = {
        "name": "recent",
        "server": "ollama",
        "pid": 102,
        "bytes": 8 * GIB,
        "unit": "ollama.service",
        "container": None,
    } | dict.fromkeys(("pod", "user", "started"))
    product.configure(quick(servers=[server.entry()]))
    assert product.json("status")["gpus"][1]["holders"] == [expected]

    daemon = product.start()
    eventually(lambda: daemon.gpu(DGPU2)["holders"] == [expected])
    other.hold("game", 15.5)
    assert eventually(lambda: server.unloaded) == ["recent"]


def test_vllm_is_restored_after_a_restart_once_there_is_room_and_no_command_runs(product, card, standins):
    server, receiver = standins.start(Vllm, card), standins.start(Webhook)
    server.load("model", 20)
    hooks = [{"events": ["restored"], "webhook": receiver.url}]
    daemon = start_with(product, server, eviction={"restore_after": "500ms"}, hooks=hooks)
    with subprocess.Popen(product.argv("exec", "--need", "10G", "--", "cat"), stdin=subprocess.PIPE) as command:
        daemon.wait_for("evicted")
        daemon.wait_for_samples(10)
        daemon.process.kill()
        daemon.process.wait()
        daemon = product.start()
        daemon.wait_for_samples(10)
        card.hold("game", 10)
        daemon.wait_for_samples(2)
    daemon.wait_for_samples(10)
    assert command.returncode == 0 and server.models == {}
    assert "model  vllm\n             unloaded until its memory has been" in product.out("status")
    card.hold("game", 0)
    assert eventually(lambda: receiver.requests)[0].body["model"] == "model" and list(server.models) == ["model"]


def test_a_command_server_is_stopped_and_restored(product, machine, card, folder):
    counter, mark = machine.root / device_folder(DGPU) / "mem_info_vram_used", folder / "running"
    mark.touch()
    card.hold("server", 8)
    stop = ["sh", "-c", 'rm "$0"; echo 0 > "$1.new"; mv "$1.new" "$1"', str(mark), str(counter)]
    entry = {
        "kind": "command",
        "name": "tts",
        "test": ["test", "-e", str(mark)],
        "unload": stop,
        "restore": ["touch", str(mark)],
    }
    daemon = product.start(quick(servers=[entry | {"busy": ["false"]}], eviction={"restore_after": "300ms"}))
    daemon.wait_for_models(1)
    card.hold("game", 15.5)
    assert daemon.wait_for("evicted")["model"] == daemon.wait_for("restored")["model"] == "tts" and mark.exists()


def test_sigterm_in_the_middle_of_an_eviction_leaves_a_receipt_and_remembers_the_sleeper(
    product, card, standins, folder
):
    server = standins.start(Vllm, card)
    server.load("model", 8)
    server.overrides["/sleep"] = lambda handler: (server.unload("model"), handler.hang())
    daemon = start_with(product, server, eviction={"restore_after": 0})
    card.hold("game", 15.5)
    eventually(lambda: server.unloaded)
    assert daemon.stop() == 0
    (receipt,) = map(json.loads, (folder / "state/vrammon/history.jsonl").read_text().splitlines())
    assert receipt["freed_bytes"] is None and "effect is unknown" in receipt["message"]
    assert receipt["outcome"] == "no_effect" and "stopped before it could confirm" in receipt["reason"]
    assert product.start().wait_for("restored")["model"] == "model"


def test_what_was_freed_is_unknown_if_the_gpu_cannot_be_read_afterwards(product, machine, card, standins):
    server = standins.start(Ollama, card)
    server.load("model", 8)
    daemon = start_with(product, server, eviction={"settle": "500ms"})
    counter = f"{device_folder(DGPU)}/mem_info_vram_used"
    server.unload = lambda name: (machine.put(counter, "garbage"), server.models.pop(name))
    card.hold("game", 15.5)
    receipt = daemon.wait_for("evicted")
    assert receipt["freed_bytes"] is None and "could not be read" in receipt["reason"]
    assert "effect unknown" in product.out("history")


def test_a_model_that_is_back_before_its_unload_has_settled_did_go(product, card, standins):
    server = standins.start(Ollama, card)
    server.load("model", 8)
    server.frees = False
    daemon = start_with(product, server)
    card.hold("game", 15.5)
    daemon.wait_for("models changed", 2)
    server.load("model", 8)
    assert eventually(daemon.receipts)[0]["outcome"] == "no_effect"


def test_editing_a_servers_entry_is_no_load(product, card, standins):
    server = standins.start(Ollama, card)
    server.load("model", 8)
    daemon = start_with(product, server, models=[{"match": "*", "pinned": True}])
    card.hold("game", 15.5)
    daemon.wait_for("nothing may be evicted")
    product.configure(quick(servers=[server.entry(gpus=[DGPU])]))
    daemon.process.send_signal(signal.SIGHUP)
    assert daemon.wait_for("evicted")["model"] == "model"
