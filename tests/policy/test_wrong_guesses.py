"""A gate goes by lists, counters and estimates, and each of them can be late or wrong."""

import pytest

from tests.support.gated import ask, gated, resident
from tests.support.world import World
from vrammon.policy.models.lifecycle import MOST_GONE
from vrammon.values.text import GIB


def leave_by_itself(world, name, lag_s):
    size = world.servers[name].models.pop(name).size / GIB
    world.take("lag", size)
    world.after(lag_s, lambda: world.take("lag", 0))


def test_a_request_waits_for_the_counters_after_a_model_has_gone_by_itself():
    world = resident(gated({"a": 12, "bystander": 8, "b": 10}), "bystander", "a").run(60)
    leave_by_itself(world, "a", 1.4)
    ticket = ask(world, "b")
    assert world.run(10).evicted == [] and ticket.outcome == "served" and world.told("load_failed") == []


@pytest.mark.parametrize("size", [10, 20])
def test_so_does_a_launch(size):
    world = resident(gated({"a": 12, "bystander": 8}), "bystander", "a").run(60)
    leave_by_itself(world, "a", 1.4)
    launch = world.launch(size)
    assert world.run(10).evicted == ["bystander"] * (size == 20) and launch.granted


@pytest.mark.parametrize(("size", "evicted"), [(45, []), (70, ["idle"])])
def test_what_a_model_leaves_in_the_page_pool_counts_whoever_unloaded_it(size, evicted):
    world = resident(gated({"a": 60, "idle": 45, "b": size}, vram=0, ram=110, reclaim=None), "idle", "a").run(60)
    world.servers["a"].models.clear()
    world.pooled = 60
    ticket = ask(world.run(30), "b")
    assert world.run(10).evicted == evicted and ticket.outcome == "served"


@pytest.mark.parametrize(("silent_s", "outcome"), [(8, "served"), (600, "failed")])
def test_a_server_that_has_just_stopped_answering_is_waited_for_a_while(silent_s, outcome):
    world = resident(gated(), "a").run(60)
    world.servers["a"].answers = False
    world.after(silent_s, lambda: setattr(world.servers["a"], "answers", True))
    ticket = ask(world, "b")
    assert world.run(40) and ticket.outcome == outcome


def test_every_request_for_a_load_that_failed_is_sent_once_more():
    world = gated()
    world.servers["b"].estimates["b"] = 8
    resident(world, "a").run(60)
    tickets = [ask(world, "b") for _ in range(3)]
    assert world.run(10).evicted == ["a"] and {ticket.outcome for ticket in tickets} == {"served"}


def test_a_request_for_a_model_that_has_gone_since_the_last_list_gets_room():
    world = resident(gated({"a": 16, "b": 16}), "b").run(60)
    world.servers["b"].models.clear()
    world.load("a", 16, "a")
    ticket = ask(world, "b")
    assert world.run(20).evicted == ["a"] and ticket.outcome == "served"


def test_a_model_that_failed_with_the_whole_gpu_does_not_empty_it_again():
    world = gated({"a": 8, "broken": 99})
    world.servers["broken"].estimates["broken"] = 1
    for _ in range(3):
        ticket = ask(resident(world, "a").run(60), "broken")
        assert world.run(10).evicted == ["a"] and ticket.outcome == "failed"


def test_it_is_tried_again_once_more_room_can_be_had():
    world = gated({"a": 8, "b": 20})
    world.servers["b"].estimates["b"] = 4
    world.take("game", 10)
    assert ask(world, "b") and world.run(10).told("load_failed")
    world.take("game", 0)
    ticket = ask(resident(world, "a").run(60), "b")
    assert world.run(10).evicted == ["a"] and ticket.outcome == "served"


def test_a_neighbours_growth_during_a_load_is_no_proof_that_it_cannot_fit():
    world = gated({"a": 8, "b": 6}, traits={"b": {"lists_weights": True}})
    ask(world, "b")
    world.run(1).take("game", 17)
    world.run(10).servers["b"].models.clear()
    world.take("game", 12)
    ticket = ask(resident(world.run(10), "a").run(60), "b")
    assert world.run(10).evicted == ["a"] and ticket.outcome == "served"
    assert [size.bytes[world.gpu] for size in world.sizes.sizes if size.model == "b"] == [6 * GIB]


def test_a_job_is_remembered_with_what_its_server_does_not_list():
    world = World()
    world.add_server("render", gated=True, queues_jobs=True, one_model=True).sizes["render"] = 2
    ask(world.run(1), "render", 10)
    world.run(5).extra["render"] = 12  # as ComfyUI's weights on NVIDIA
    assert [size.bytes[world.gpu] for size in world.run(20).sizes.sizes] == [14 * GIB]


def test_a_model_that_spilled_in_the_room_that_it_was_given_gets_more_next_time():
    world = resident(gated({"a": 9.2, "b": 13.5}, traits={"b": {"spills": True}}), "a").run(60)
    ask(world, "b")
    world.run(1).change("b", on_cpu=GIB // 2)
    assert world.run(10).evicted == [] and world.told("spilled")
    world.servers["b"].models.clear()
    ask(world.run(30), "b")
    assert world.run(10).evicted == ["a"]


def test_only_so_many_models_that_have_gone_are_remembered():
    world = gated({"a": 1})
    for number in range(MOST_GONE + 20):
        world.servers["a"].sizes[f"model{number}"] = 30
        world.run(1).request("a", f"model{number}")
    assert len(world.run(5).daemon.policy._state.servers["a"].models) == MOST_GONE


def test_a_load_that_is_thought_not_to_fit_says_so_once():
    world = gated({"b": 30})
    for _ in range(3):
        ask(world.run(5), "b")
    (line,) = world.run(5).logged("no room was made for a request")
    assert line["cause"].startswith("it seems to need 30.0 GiB and its server's reserve, and 24.0 GiB can be granted")
