"""unload, pause, resume, pin and unpin."""

import re
from datetime import datetime

import pytest

from tests.support.machines import DGPU, DGPU2, Card
from tests.support.product import quick
from tests.support.standins import LlamaCpp, Ollama
from tests.support.world import World
from vrammon.values.demands import Pause, PinOrder, UnloadDemand, Unpin


@pytest.fixture
def servers(product, machine, card, standins):
    ollama, router = standins.start(Ollama, card), standins.start(LlamaCpp, Card(machine, DGPU2))
    for server, names in ((ollama, ("chat:latest", "embed:latest", "spare:1b")), (router, ("coder", "writer"))):
        for name in names:
            server.load(name, 2)
    entries = [ollama.entry(gpus=[DGPU]), router.entry(gpus=[DGPU2])]
    product.configure(quick(servers=entries, models=[{"match": "embed", "pinned": True}]))
    return ollama, router


@pytest.mark.parametrize("with_daemon", [False, True])
def test_unload_takes_a_model_a_server_or_a_gpu_and_says_what_stays(product, commands, servers, with_daemon):
    (ollama, router), _ = servers, with_daemon and product.start()
    unknown = commands.run("unload", "chat", "chta")
    assert (unknown.returncode, ollama.unloaded) == (2, []) and "'chta'" in unknown.stderr
    assert "chat:latest, coder, embed:latest" in unknown.stderr and "Servers: ollama, llama.cpp" in unknown.stderr

    assert product.out("unload", "Chat") == "Unloaded chat:latest."
    router.models["writer"].busy = True
    of_a_server = commands.run("unload", "llama.cpp")
    assert (of_a_server.returncode, router.unloaded) == (1, ["coder"]) and "writer stays: busy" in of_a_server.stderr
    of_a_gpu = commands.run("unload", "--all", "--gpu", "0")
    assert (of_a_gpu.returncode, list(ollama.models)) == (1, ["embed:latest"]) and "writer" not in of_a_gpu.stderr
    assert "embed:latest stays: pinned" in of_a_gpu.stderr
    assert [each["demanded_by"] for each in commands.json("history")["receipts"]] == ["vrammon unload"] * 3


@pytest.mark.parametrize("arguments", [(), ("chat", "--all"), ("",), ("--all", "--gpu", "7"), ("--all", "--gpu", "")])
def test_an_unload_that_is_not_clear_unloads_nothing(commands, servers, arguments):
    assert commands.run("unload", *arguments).returncode == 2 and not any(server.unloaded for server in servers)


def test_a_model_can_be_pinned_as_soon_as_it_has_loaded_and_stays_so_without_the_daemon(product, commands, servers):
    daemon = product.start()
    servers[0].load("fresh:1b", 0.01)
    assert commands.run("pin", "fresh:1b").returncode == 0 and daemon.stop() == 0
    assert "fresh:1b stays: pinned by hand" in commands.run("unload", "fresh:1b").stderr


def test_unpin_names_a_pin_that_still_holds():
    world = World()
    world.load("model", 1)
    assert world.run(1).order(PinOrder("model", None)).lines and world.order(PinOrder("server", None)).lines
    assert world.order(Unpin("model")).lines == ("Unpinned model.", "The pin on server still holds.")


@pytest.mark.parametrize("names", [(), ("model",)])
def test_unload_says_at_once_that_a_server_has_stopped_answering(names):
    world = World()
    world.load("model", 1)
    world.run(30).server.answers, world.server.list_s = False, 3
    ticket = world.ask(UnloadDemand(names))
    assert world.run(10) and (ticket.refusal, ticket.answer.lines) == ("server is down: no answer", ())


def test_unloading_one_gpu_names_the_models_that_may_be_on_it():
    world = World(cards=2)
    world.load("model", 3)
    ticket = world.run(5).ask(UnloadDemand((), (DGPU,)))
    assert world.run(1) and ticket.refusal == "model stays: its GPU is not known; see servers[].gpus"


@pytest.mark.parametrize("order", [("pause",), ("resume",), ("pin", "chat"), ("unpin", "chat")])
def test_orders_need_a_daemon(commands, servers, order):
    done = commands.run(*order)
    assert done.returncode == 1 and "No daemon is watching" in done.stderr


def test_status_shows_a_pause_and_pins_with_their_ends_even_after_a_restart(product, commands, servers):
    def seconds_left(until):
        return datetime.fromisoformat(until).timestamp() - datetime.now().timestamp()

    daemon = product.start()
    daemon.wait_for_models(3)
    assert product.out("pause").startswith("Paused for 1 h.")
    assert commands.out("pin", "chat", "--for", "2h30m") == "Pinned chat for 2 h 30 min."
    commands.out("pin", "llama.cpp")
    unknown = commands.run("pin", "spare")
    assert unknown.returncode == 2 and "spare:1b" in unknown.stderr
    daemon.stop()
    product.start()

    status, shown = commands.json("status"), commands.words("status")
    assert (
        3400 < seconds_left(status["paused_until"]) <= 3601 and 8800 < seconds_left(status["pins"][0]["until"]) <= 9001
    )
    assert re.search(
        r"Paused until [-\d ]*\d\d:\d\d;.* chat is pinned until [-\d ]*\d\d:\d\d\. llama.cpp is pin", shown
    )
    assert commands.run("unload", "chat", "llama.cpp").stderr.count("stays: pinned by hand") == 3

    assert (commands.out("resume"), commands.out("unpin", "chat:latest")) == ("Resumed.", "Unpinned chat:latest.")
    assert "until" not in commands.words("status")
    unknown, of_the_file = commands.run("unpin", "chat"), commands.run("unpin", "embed")
    assert unknown.returncode == 2 and "Pinned by hand: llama.cpp" in unknown.stderr
    assert of_the_file.returncode == 1 and "in the configuration pins it" in of_the_file.stderr


@pytest.fixture
def world():
    world = World()
    world.load("model", 10)
    return world.run(60)


@pytest.mark.parametrize("order", [Pause(120), PinOrder("model", 120), PinOrder("server", 120)])
def test_a_pause_or_a_pin_holds_eviction_back_until_its_end(world, order):
    world.order(order)
    world.take("game", 13)
    assert world.run(60).restart(killed=True).run(50).evicted == []
    assert world.run(20).evicted == ["model"] and (world.status().paused_until, world.status().pins) == (None, ())


@pytest.mark.parametrize(("order", "undoing"), [(Pause(600), Pause(None)), (PinOrder("model"), Unpin("MODEL"))])
def test_resume_and_unpin_end_them_sooner(world, order, undoing):
    world.order(order)
    world.take("game", 13)
    assert world.run(60).evicted == []
    world.order(undoing)
    assert world.run(5).evicted == ["model"]


def test_commands_still_evict_in_a_pause(world):
    world.order(Pause(600))
    ticket = world.make_room(20)
    assert world.run(5).evicted == ["model"] and ticket.granted


@pytest.mark.parametrize(("emergency", "evicted"), [({}, []), ({"emergency": {"above": "97%"}}, ["model"])])
def test_an_emergency_evicts_in_a_pause(world, emergency, evicted):
    world.configure({"thresholds": emergency})
    world.order(Pause(600))
    world.take("game", 13.8)
    assert world.run(30).evicted == evicted


@pytest.mark.parametrize(("game", "evicted"), [(18, []), (21.5, ["model"])])
def test_below_host_floor_it_evicts_in_a_pause(game, evicted):
    world = World(vram=0, ram=32, settings={"thresholds": {"critical": {"above": "85%"}}})
    world.load("model", 10)
    world.run(60).order(Pause(600))
    world.take("game", game)
    assert world.run(30).evicted == evicted and world.levels[0] == "critical"


def test_only_a_pin_without_an_end_outlives_a_reboot(world):
    for order in (Pause(600), PinOrder("server", 600), PinOrder("model")):
        world.order(order)
    world.restart().saved = world.saved.after_reboot()
    status = world.run(1).status()
    assert (status.paused_until, [pin.name for pin in status.pins]) == (None, ["model"])
