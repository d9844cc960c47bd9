"""Each load is checked, and its outcome corrects the next decision. The servers are simulated."""

import pytest

from tests.support.machines import DGPU, DGPU2
from tests.support.world import World
from tests.support.world.llama import WITH_FIT
from vrammon.values.demands import UnloadDemand
from vrammon.values.saved import Size, Sizes
from vrammon.values.text import GIB

both_ways = pytest.mark.parametrize("visible", [True, False], ids=["visible", "hidden"])
both_servers = pytest.mark.parametrize("server", ["ollama", "llama"])


def home(size=16, neighbour=10, **options):
    """Both servers have a `model` and a `neighbour`, and both spill when they lack room."""
    world = World(**options)
    world.add_ollama({"model": size, "neighbour": neighbour})
    world.add_llama({"model": size, "neighbour": neighbour}, **WITH_FIT)
    return world.run(1)


def load(world, server, name="model"):
    """Sends a request, and returns how its last load really ended, what was told of that, and what it evicted."""
    earlier = len(world.told("loaded"))
    world.request(server, name)
    told = world.run(30).told("loaded")[earlier:]
    return world.attempts[-1].outcome, told[-1].outcome, [name for event in told for name in event.evicted]


def beside_neighbour(world, server):
    """Loads the model afresh while the other server holds an idle neighbour."""
    world.servers[server].unload("model")
    world.run(15).request("llama" if server == "ollama" else "ollama", "neighbour")
    return load(world.run(30), server)


WHOLE = ("whole", "whole", [])
WHOLE_ALONE = ("whole", "whole", ["neighbour"])


@both_ways
@both_servers
def test_an_estimate_that_is_too_low_costs_one_load(server, visible):
    world = home(visible=visible)
    world.servers[server].estimates["model"] = 5

    assert beside_neighbour(world, server)[0] == "spilled"
    assert load(world, server)[:2] == ("whole", "whole")
    assert beside_neighbour(world, server) == WHOLE_ALONE


@both_ways
@both_servers
def test_a_model_without_an_estimate_gets_the_gpu_to_itself_once(server, visible):
    world = home(size=6, visible=visible)
    world.servers[server].estimates["model"] = None

    assert beside_neighbour(world, server) == WHOLE_ALONE
    assert beside_neighbour(world, server) == WHOLE


@both_ways
@both_servers
def test_a_needs_that_is_too_low_costs_one_load(server, visible):
    world = home(visible=visible, settings={"models": [{"match": "model", "needs": "5GiB"}]})

    assert beside_neighbour(world, server) == ("spilled", "spilled", [])
    assert beside_neighbour(world, server) == WHOLE_ALONE
    assert beside_neighbour(world.restart(), server) == WHOLE_ALONE
    assert len(world.logged("a model's `needs` is too low")) == 1


def test_a_needs_with_which_a_load_has_failed_is_not_tried_again():
    world = World(settings={"models": [{"match": "model", "needs": "5GiB"}]})
    world.add_ollama({"neighbour": 10})
    world.add_llama({"model": 16})
    for _ in range(2):
        assert beside_neighbour(world.run(1), "llama") == WHOLE_ALONE
    assert len(world.shortfalls) == 1


def test_a_higher_needs_counts_again():
    world = home(settings={"models": [{"match": "model", "needs": "5GiB"}]})
    for _ in range(2):
        beside_neighbour(world, "llama")
    world.configure({"models": [{"match": "model", "needs": "20GiB"}]})
    beside_neighbour(world, "llama")
    assert world.told("loaded")[-1].expected_bytes == 20 * GIB


@both_ways
@pytest.mark.parametrize(("size", "stored", "second"), [(16, 12.5, WHOLE_ALONE), (6, 20, WHOLE), (6, 40, WHOLE)])
def test_a_spoilt_size_from_an_earlier_release_costs_one_load(size, stored, second, visible):
    world = home(size=size, visible=visible).restart()
    world.servers["llama"].estimates["model"] = None
    world.sizes = Sizes((Size("llama", "model", "arguments", {DGPU: int(stored * GIB)}, whole=True),))

    assert beside_neighbour(world, "llama") != second
    assert beside_neighbour(world, "llama") == second


@both_ways
@both_servers
def test_a_size_falls_when_the_model_does_even_after_a_spill(server, visible):
    world = home(visible=visible)
    world.servers[server].estimates["model"] = 5
    for _ in range(2):
        beside_neighbour(world, server)
    world.servers[server].sizes["model"] = 6

    assert beside_neighbour(world, server) == WHOLE_ALONE
    assert beside_neighbour(world, server) == WHOLE


@both_ways
def test_a_hidden_spill_is_seen_although_a_game_ends_during_the_load(visible):
    world = home(visible=visible)
    world.take("game", 12)
    world.run(10).request("llama", "model")
    while not world.attempts:
        world.run(0.1)
    world.take("game", 0)
    world.run(30)

    assert world.attempts[-1].outcome == "spilled"
    assert world.told("loaded")[-1].outcome != "whole"
    assert load(world, "llama") == ("whole", "whole", ["model"])


@both_ways
@both_servers
def test_a_server_that_sees_one_of_two_cards_costs_one_load(server, visible):
    world = home(cards=2, visible=visible)
    for each in ("ollama", "llama"):
        world.servers[each].gpus = [DGPU]

    assert beside_neighbour(world, server)[0] == "spilled"
    assert load(world, server)[:2] == ("whole", "whole")
    assert beside_neighbour(world.restart(), server) == WHOLE_ALONE


@both_ways
def test_a_load_on_the_cpu_beside_a_free_card_may_mean_that_the_server_sees_only_the_full_one(visible):
    world = home(neighbour=23.6, cards=2, visible=visible)
    world.servers["llama"].reserve_bytes = 0
    for each in ("ollama", "llama"):
        world.servers[each].gpus = [DGPU]

    assert beside_neighbour(world, "ollama") == ("spilled", "cpu", [])
    assert load(world, "ollama")[:2] == ("whole", "whole")


@pytest.mark.parametrize("cards", [1, 2])
def test_a_server_that_has_lost_its_gpu_costs_one_eviction(cards):
    world = home(neighbour=22, cards=cards)
    world.servers["llama"].gpus = [DGPU]
    world.servers["ollama"].reserve_bytes = 100 * GIB
    for _ in range(4):
        assert beside_neighbour(world, "ollama")[1] == "cpu"
        world.request("ollama", "model")
        world.run(30)
    assert world.evicted.count("neighbour") == 1


def test_a_load_that_a_game_crowds_out_does_not_count_against_its_server():
    world = home()
    world.servers["ollama"].reserve_bytes = 2 * GIB  # It needs this much for its first layer.
    world.take("game", 22.5)
    assert load(world.run(10), "ollama")[1] == "cpu"
    world.servers["ollama"].unload("model")
    world.take("game", 0)

    assert beside_neighbour(world, "ollama") == WHOLE_ALONE


@both_servers
@pytest.mark.parametrize("is_remembered", [True, False])
def test_hidden_models_on_two_cards_are_found_after_a_restart(server, is_remembered):
    world = home(size=40, neighbour=12, cards=2)
    load(world, "llama" if server == "ollama" else "ollama", "neighbour")
    world.restart()
    if not is_remembered:
        world.sizes = Sizes()

    assert load(world.run(30), server) == WHOLE_ALONE


def test_a_hidden_model_that_may_be_on_either_card_is_put_on_neither():
    world = home(cards=2)
    world.take("game", 12, DGPU2)
    world.request("ollama", "neighbour", direct=True)
    assert [model.name for model in world.run(30).status().unplaced] == ["neighbour"]


def test_a_model_that_has_just_gone_does_not_count_as_part_of_the_next():
    world = home()
    load(world, "llama")
    # The router goes on listing a model for a while after its memory has come back.
    world.servers["llama"].models["model"].held = {}
    world.run(3).servers["llama"].unload("model")
    load(world, "llama", "neighbour")

    assert world.told("loaded")[-1].took_bytes == 10 * GIB


@both_ways
def test_memory_that_has_come_back_is_not_expected_a_second_time(visible):
    world = home(visible=visible)
    world.servers["llama"].load_s = 0.3
    load(world, "ollama")
    world.servers["ollama"].unload("model")
    world.request("llama", "neighbour", 0.1)
    world.run(1.2)

    assert load(world, "ollama") == WHOLE_ALONE


def test_a_load_that_hangs_holds_no_memory_and_can_be_unloaded():
    world = home()
    world.servers["llama"].jumps = True
    world.servers["llama"].load_s = 10_000
    ticket = world.request("llama", "model")
    world.run(5).give_up(ticket)

    assert load(world.run(60), "ollama") == WHOLE
    world.ask(UnloadDemand(names=("llama",)))
    assert world.run(30).servers["llama"].models == {}
