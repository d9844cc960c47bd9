"""The gates make the room that the real servers need, and no more. A quick model takes about what its name says."""

import pytest

from tests.softgpu.home import Home, whole
from tests.support.waiting import eventually

pytestmark = pytest.mark.servers
both_ways = pytest.mark.parametrize("visible", [True, False], ids=["visible", "hidden"])
CONTEXT = ("--ctx-size", 4096)


def test_each_server_gets_its_own_reserve(softgpu):
    home = Home(softgpu(4096), *CONTEXT)
    home.load("ollama", "quick-1g")

    # 3 GiB are free, which is enough for the model but not for the 1 GiB that llama.cpp keeps.
    assert home.load("llama", "quick-2g").summary == whole("quick-1g")
    # The same two sizes fit the other way round, since Ollama keeps less than half of that.
    assert home.load("ollama", "quick-1g").summary == whole()


def test_a_pinned_model_is_not_left_for_ollama_to_drop(softgpu):
    home = Home(softgpu(5632), *CONTEXT, models=[{"match": "quick-1g", "pinned": True}])
    home.load("ollama", "quick-1g")
    home.load("llama", "quick-2g")

    assert home.load("ollama", "quick-2g").summary == whole("quick-2g")
    assert sorted(home.machine.ollama.loaded()) == ["quick-1g", "quick-2g"]


def test_a_router_that_holds_one_model_costs_no_neighbour_its_place(softgpu):
    home = Home(softgpu(6144, visible=False), *CONTEXT, "--models-max", 1)
    home.load("ollama", "quick-1g")
    home.load("llama", "quick-2g")

    assert home.load("llama", "quick-3g").summary == whole()


def test_each_context_has_its_own_size_even_for_a_model_from_before_the_daemon(softgpu):
    home = Home(softgpu(5120), *CONTEXT)
    home.machine.stop_daemon()
    home.machine.llama.generate("quick-2g")
    home.machine.ollama.generate("quick-3g", num_ctx=1024)
    home.restart_daemon()

    assert home.load("ollama", "quick-3g").summary == whole("quick-2g")
    assert home.load("ollama", "quick-3g", num_ctx=1024).summary == whole()
    assert home.load("llama", "quick-2g").summary == whole()


def test_a_model_that_fills_the_card_needs_only_its_smallest_context(softgpu):
    home = Home(softgpu(5120))
    assert home.load("llama", "quick-1g").took_mib > 3500
    home.unload("llama", "quick-1g")
    home.load("ollama", "quick-2g")

    assert home.load("llama", "quick-1g").summary == whole()


def test_a_sleeping_model_gets_room_to_wake(softgpu):
    home = Home(softgpu(4608, visible=False, context_mib=150), *CONTEXT, "--sleep-idle-seconds", 2)
    home.load("llama", "quick-2g")
    home.wait_until_gone("llama", "quick-2g")
    home.load("ollama", "quick-3g")

    woken = home.load("llama", "quick-2g")

    assert woken.summary == whole("quick-3g")
    assert woken.took_mib > 2048


@both_ways
def test_a_spill_that_llama_cpp_hides_is_told_and_healed_when_there_is_room(softgpu, visible):
    home = Home(softgpu(4096, visible=visible), *CONTEXT)
    game = home.machine.start_game(1500)
    assert home.load("llama", "quick-2g").summary == ("spilled", "spilled", [])

    game.stop()
    eventually(lambda: home.daemon.gpu()["vram"]["used"] == sum(home.machine.pool.used()))

    assert home.load("llama", "quick-2g").summary[:2] == ("whole", "whole")
