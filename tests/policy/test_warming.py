"""A `warm` model gives way like any other, and comes back by itself."""

import pytest

from tests.support.world import World
from vrammon.values.demands import Pause, UnloadDemand

VOICE = {"match": "voice", "priority": 100, "warm": True}
LONG_CONTEXT = "num_ctx=16384"


def home(*rules, cards=1, **eviction):
    settings = {"interval": "2s", "models": list(rules or [VOICE]), "eviction": {"when": "running_out"} | eviction}
    world = World(visible=True, cards=cards, settings=settings)
    world.scan_every_s = 5
    ollama = world.add_ollama({"voice": 8, ("voice", LONG_CONTEXT): 9, "chat": 18}, gpus=(world.gpu,))
    ollama.keep_alive_s = 3600
    world.add_llama({"coder": 18, "helper": 4}, gpus=(world.gpu,))
    world.add_comfyui({"render": (17, 20)}, gpus=(world.cards[-1].id,))
    return world.run(15)


def is_warm(world, name="voice", server="ollama"):
    runner = world.servers[server].models.get(name)
    return runner is not None and runner.is_ready and not runner.on_cpu


def loads_of(world, name="voice"):
    return sum(attempt.model == name for attempt in world.attempts)


def tries(world):
    return sum(ticket.is_warming for ticket in world.tickets.values())


def test_it_is_loaded_when_the_daemon_starts():
    world = home()

    assert is_warm(world)
    assert tries(world.run(100)) == 1


def test_it_gives_way_to_a_render_and_returns_once_comfyui_has_been_idle_for_a_turn():
    world = home()
    render = world.request("comfyui", "render", 20)

    assert not is_warm(world.run(22 + 25))
    assert is_warm(world.run(12))
    assert render.outcome == "served"
    assert not world.shortfalls


def test_warming_is_not_use_so_a_lower_priority_does_not_wait_for_it():
    world = home()
    coder = world.request("llama", "coder")
    world.run(5)

    assert coder.forwarded_at - coder.made_at < 1


@pytest.mark.parametrize("rule", [{"priority": 100}, {"pinned": True}, {"warm": True}])
def test_it_does_not_evict_a_model_of_equal_priority_or_one_that_is_pinned_or_warm(rule):
    world = home(VOICE, {"match": "coder"} | rule)
    world.request("llama", "coder")
    world.run(120)

    assert world.evicted == ["voice"]
    assert is_warm(world, "coder", "llama")
    assert {"server": "ollama", "model": "voice", "cause": "there is no room for it"} in world.logged(
        "a warm model stays unloaded"
    )


def test_it_returns_as_soon_as_the_model_in_its_way_has_gone():
    world = home({"match": "voice", "warm": True})
    world.request("llama", "coder")
    world.run(60).servers["llama"].unload("coder")

    assert is_warm(world.run(10))


def test_it_does_not_evict_a_model_that_is_in_use():
    world = home()
    for _ in range(5):
        world.request("llama", "coder")
        world.run(25)

    assert world.evicted == ["voice"]


def test_it_returns_after_its_server_has_dropped_it_with_its_last_options():
    world = home()
    world.request("ollama", "voice", options=LONG_CONTEXT, keep_alive_s=10)
    world.run(35)

    assert loads_of(world) == 3
    assert world.servers["ollama"].models["voice"].options == LONG_CONTEXT


def test_it_returns_with_the_options_of_a_client_that_came_around_the_gate():
    world = home()
    world.request("ollama", "voice", options=LONG_CONTEXT, keep_alive_s=20, direct=True)
    world.run(45)

    assert loads_of(world) == 3
    assert world.servers["ollama"].models["voice"].options == LONG_CONTEXT


def test_it_returns_after_a_reboot_with_its_last_options():
    world = home()
    world.request("ollama", "voice", options=LONG_CONTEXT)
    world.run(10).restart()
    world.saved = world.saved.after_reboot()
    world.servers["ollama"].unload("voice")
    world.servers["ollama"].answers = False
    world.run(20).servers["ollama"].answers = True

    assert is_warm(world.run(10))
    assert world.servers["ollama"].models["voice"].options == LONG_CONTEXT


def test_of_two_that_do_not_fit_together_the_higher_priority_is_loaded_and_stays():
    world = home({"match": "coder", "warm": True}, VOICE).run(400)

    assert [attempt.model for attempt in world.attempts] == ["voice"]


def swapping_server(*rules):
    """Its server drops one model to load the other although both would fit, as llama-swap does by default."""
    world = World(settings={"interval": "2s", "models": list(rules)})
    server = world.add_llama({"voice": 4, "other": 4}, drops="groups")
    serve = server.serve

    def swap_and_serve(ticket):
        for name in server.models.keys() - {ticket.use.model}:
            server.unload(name)
        serve(ticket)

    server.serve = swap_and_serve
    return world.run(15)


def test_two_that_their_server_swaps_stop_replacing_each_other():
    world = swapping_server({"match": "*", "warm": True}).run(400)

    assert len(world.attempts) == 2


def test_it_does_not_make_its_server_swap_out_a_model_that_is_in_use():
    world = swapping_server(VOICE)
    for _ in range(4):
        world.request("llama", "other")
        world.run(20)

    assert loads_of(world, "other") == 1
    assert is_warm(world.run(20), server="llama")


def test_after_unload_it_stays_out_until_it_is_used():
    world = home()
    unload = world.ask(UnloadDemand(("voice",)))

    assert not is_warm(world.run(20).restart().run(60))
    assert unload.answer.lines == ("Unloaded voice. It is not kept warm until it is next used or loaded.",)
    world.request("ollama", "voice", keep_alive_s=0)
    assert is_warm(world.run(20))


@pytest.mark.parametrize("names", [(), ("voice", "coder"), ("ollama", "llama")])
def test_unload_also_keeps_out_a_warm_model_that_had_given_way(names):
    world = home()
    world.request("llama", "coder")
    unload = world.run(10).ask(UnloadDemand(names))

    assert world.run(60).free() == 24
    assert "voice is not loaded. It is not kept warm until it is next used or loaded." in unload.answer.lines


def test_it_never_starts_while_a_request_waits():
    world = home({"match": "helper", "warm": True})
    world.request("llama", "coder", 60)
    world.run(5).request("ollama", "chat")
    world.servers["llama"].unload("helper")

    assert not is_warm(world.run(50), "helper", "llama")
    assert is_warm(world.run(25), "helper", "llama")


def test_a_render_on_another_gpu_does_not_keep_it_cold():
    world = home(cards=2)
    world.request("comfyui", "render", 100)
    world.run(10).servers["ollama"].unload("voice")

    assert is_warm(world.run(10))


@pytest.mark.parametrize("hold", [True, False])
def test_it_stays_out_while_a_command_that_needs_all_runs_and_then_returns(hold):
    world = home()
    game = world.launch(0, everything=True, hold=hold)
    world.run(5).take("game", 6)

    assert not is_warm(world.run(200))
    assert tries(world) == 2
    world.take("game", 0)
    world.end(game)
    assert is_warm(world.run(10))


def test_it_returns_beside_a_command_that_has_what_it_asked_for():
    world = home(VOICE, {"match": "coder", "priority": 200})
    world.request("llama", "coder")
    world.run(10).launch(10)
    world.run(2).take("training", 10)

    assert is_warm(world.run(15))


def test_it_leaves_the_memory_to_a_launch_that_is_queued():
    world = home()
    world.launch(10, pid=50, hold=True)
    world.run(1).launch(20, pid=51, wait_s=600)
    world.run(1).servers["ollama"].unload("voice")

    assert not is_warm(world.run(60))
    assert tries(world) == 2


def test_after_make_room_it_stays_out_for_as_long_as_a_reservation_would_last():
    world = home()
    world.make_room(0, everything=True)

    assert not is_warm(world.run(115))
    assert is_warm(world.run(15))


@pytest.mark.parametrize("when", ["running_out", "contended"])
def test_it_does_not_take_back_what_a_game_took_however_long_that_runs(when):
    world = home(when=when)
    for size in range(1, 36):
        world.run(1).take("game", size / 2)
    world.run(30).take("game", 15.2)

    assert world.evicted == ["voice"]
    assert loads_of(world.run(700)) == 1
    world.take("game", 0)
    assert is_warm(world.run(10))


def test_it_backs_off_while_its_server_drops_it_at_once():
    world = home()
    world.servers["ollama"].keep_alive_s = 3
    world.servers["ollama"].unload("voice")

    assert 3 <= loads_of(world.run(400)) <= 5


def test_it_backs_off_while_its_load_fails():
    world = home({"match": "helper", "warm": True})
    world.servers["llama"].sizes["helper"] = 30
    world.servers["llama"].unload("helper")

    assert 3 <= loads_of(world.run(400), "helper") <= 5


def test_it_backs_off_while_requests_undo_it_but_is_back_a_minute_after_the_last():
    world = home()
    for _ in range(12):
        world.request("ollama", "chat", keep_alive_s=0)
        world.run(20)

    assert loads_of(world) <= 5
    assert is_warm(world.run(40))


def test_nothing_is_warmed_during_a_pause_or_a_dry_run():
    paused = home()
    paused.order(Pause(600))
    paused.servers["ollama"].unload("voice")

    assert not is_warm(paused.run(60))
    assert not is_warm(home(dry_run=True).run(30))


def test_a_ttl_does_not_unload_it():
    assert home(VOICE | {"ttl": "10s"}).run(60).evicted == []


def test_a_service_of_unknown_size_displaces_an_idle_model_of_lower_priority():
    world = World(visible=True, settings={"interval": "2s", "models": [VOICE]})
    world.add_llama({"coder": 18})
    world.request("llama", "coder")
    traits = {"gated": True, "one_model": True, "needs_restore": True, "is_service": True, "loadable": True}
    service = world.run(5).add_server("tts", **traits)
    service.sizes["voice"] = 8
    service.estimates["voice"] = None

    assert world.run(20).restored == []
    assert world.run(20).restored == ["voice"]
    assert world.evicted == ["coder"]

    world.request("llama", "coder")
    assert any("voice" in world.run(1).evicted for _ in range(60))
    stopped = [model.reason for model in world.run(2).status().unplaced]
    assert stopped == ["warm, so it is loaded again when there is room"]
