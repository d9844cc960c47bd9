"""No byte is granted twice, however loads, renders, reloads and launches overlap."""

import pytest

from tests.support.gated import ask, gated, household, resident
from tests.support.world import World
from vrammon.values.demands import Refresh

LONG = "num_ctx=16384"
seen_or_not = pytest.mark.parametrize("visible", [True, False], ids=["processes seen", "processes hidden"])


def served(*tickets):
    return all(ticket.outcome == "served" for ticket in tickets)


def with_resident(world, server, name):
    world.request(server, name)
    return world.run(60)


@seen_or_not
@pytest.mark.parametrize("asked_after_s", [3, 6.9, 7.1, 10.5])
def test_a_request_waits_for_a_render_whose_memory_jumps(visible, asked_after_s):
    world = household(visible=visible)
    render = world.request("comfyui", "render", 10)
    coder = world.run(asked_after_s).request("llama", "coder")
    world.run(60)
    assert served(render, coder)
    assert world.shortfalls == []


@seen_or_not
@pytest.mark.parametrize("asked_after_s", [0.5, 5.9, 6.1])
def test_a_request_waits_for_a_load_that_allocates_in_one_jump(visible, asked_after_s):
    world = household(visible=visible)
    world.servers["ollama"].jumps = True
    world.servers["ollama"].load_s = 10
    chat = world.request("ollama", "chat")
    coder = world.run(asked_after_s).request("llama", "coder")
    world.run(60)
    assert served(chat, coder)
    assert world.shortfalls == []


@seen_or_not
@pytest.mark.parametrize("gap_s", [0, 0.01, 0.3])
def test_a_model_that_unloads_after_each_request_gets_room_each_time(visible, gap_s):
    world = household(visible=visible)
    first = world.request("ollama", "chat", keep_alive_s=0)
    while not first.ended_at:
        world.run(0.001)
    second = world.run(gap_s).request("ollama", "chat", keep_alive_s=0)
    coder = world.run(0.2).request("llama", "coder")
    world.run(60)
    assert served(first, second, coder)
    assert world.shortfalls == []
    assert [attempt.model for attempt in world.attempts] == ["chat", "chat", "coder"]


@seen_or_not
def test_a_reload_keeps_all_of_its_room_while_the_old_copy_is_freed(visible):
    world = with_resident(household(visible=visible), "ollama", "chat")
    reload = world.request("ollama", "chat", options=LONG)
    coder = world.run(0.3).request("llama", "coder")
    world.run(60)
    assert served(reload, coder)
    assert world.shortfalls == []


def test_reloads_do_not_renew_a_turn():
    world = household()
    tickets = []

    def alternate():
        if not tickets or tickets[-1].ended_at:
            tickets.append(world.request("ollama", "chat", 2, LONG if len(tickets) % 2 else None))
        world.after(0.1, alternate)

    alternate()
    coder = world.run(5).request("llama", "coder")
    world.run(45)
    assert len(world.attempts) > 5
    assert served(coder)


@seen_or_not
def test_a_request_waits_until_the_queue_of_renders_is_empty(visible):
    world = household(visible=visible, settings={"models": [{"match": "comfyui", "needs": "18GiB"}]})
    renders = [world.request("comfyui", "render", 10) for _ in range(3)]
    chat = world.run(1).request("ollama", "chat")
    world.run(90)
    assert served(*renders, chat)
    assert chat.forwarded_at >= world.attempts[2].ended_at


@seen_or_not
def test_the_gate_swaps_for_a_server_that_cannot_see_what_is_promised(visible):
    world = with_resident(household(visible=visible), "ollama", "small")
    world.servers["llama"].jumps = True
    world.servers["llama"].load_s = 20
    helper = world.request("llama", "helper", 30)
    medium = world.run(1).request("ollama", "medium")
    world.run(60)
    assert served(helper, medium)
    assert world.evicted == ["small"]
    assert world.shortfalls == []


@seen_or_not
def test_a_load_that_fails_because_another_came_around_its_gate_is_sent_again(visible):
    world = household(visible=visible)
    world.servers["llama"].jumps = True
    world.servers["llama"].load_s = 10
    coder = world.request("llama", "coder")
    world.run(1).request("ollama", "chat", direct=True)
    world.run(60)
    assert [attempt.outcome for attempt in world.attempts if attempt.model == "coder"] == ["failed", "whole"]
    assert world.evicted == ["chat"]
    assert served(coder)


def test_a_model_that_gave_up_its_turn_returns_like_any_other_load():
    world = household()
    world.servers["llama"].sizes["neighbour"] = 9.2
    with_resident(world, "ollama", "chat").request("llama", "coder")
    world.run(30).servers["llama"].unload("coder")
    with_resident(world.run(5), "llama", "neighbour").request("ollama", "chat")
    world.run(120)
    assert world.free() < 1
    assert world.evicted == ["chat"]


@seen_or_not
def test_a_load_that_began_before_a_restart_keeps_its_room(visible):
    world = household(visible=visible)
    world.servers["llama"].jumps = True
    world.servers["llama"].load_s = 20
    world.request("llama", "coder")
    chat = world.run(2).restart().run(1).request("ollama", "chat")
    world.run(60)
    assert served(chat)
    assert world.shortfalls == []


def test_requests_with_different_options_behind_one_eviction_are_all_served():
    world = with_resident(household(), "llama", "coder")
    asked = [("chat", None), ("chat", LONG), ("medium", None), ("chat", None)]
    tickets = [world.request("ollama", name, options=options) for name, options in asked]
    world.run(120)
    assert served(*tickets)
    assert world.seen().reserved == 0
    assert "busy" not in world.reasons().values()


def test_launches_that_are_granted_in_one_step_have_reservations_of_their_own():
    world = World()
    first = world.launch(20, pid=1, hold=True)
    queued = [world.run(1).launch(8, pid=pid, wait_s=60, hold=True) for pid in (2, 3)]
    world.run(1).end(first)
    world.run(5)
    assert len({ticket.answer.reservation for ticket in queued}) == 2
    assert world.seen().reserved == 16 * 2**30


def test_a_server_may_change_its_kind_at_the_same_address():
    world = with_resident(household(), "llama", "coder")
    world.take("game", 6)
    queued = world.launch(20, wait_s=600)
    world.run(1).servers.pop("llama")
    world.add_server("llama", kind="vllm", one_model=True)
    world.run(5).take("game", 0)
    assert world.run(5) and queued.granted


def test_a_spill_is_not_healed_with_memory_that_a_launch_holds():
    world = household()
    world.take("game", 16)
    with_resident(world.run(5), "ollama", "chat")
    assert world.told("spilled")
    world.take("game", 0)
    launch = world.run(2).launch(15, hold=True)
    world.run(100)
    assert launch.granted
    assert world.evicted == []
    world.end(launch)
    assert world.run(70).evicted == ["chat"]


@seen_or_not
def test_a_launch_waits_for_a_render_that_the_gate_did_not_see_begin(visible):
    world = household(visible=visible)
    render = world.request("comfyui", "render", 30, direct=True)
    launch = world.run(4).launch(14)
    assert world.run(20) and launch.answer is None
    world.run(30)
    assert served(render)
    assert launch.granted


@seen_or_not
def test_a_launch_waits_for_a_load_at_a_gate(visible):
    world = household(visible=visible)
    world.servers["ollama"].load_s = 10
    chat = world.request("ollama", "chat")
    launch = world.run(1).launch(14)
    world.run(30)
    assert served(chat)
    assert launch.granted
    assert world.evicted == ["chat"]


@pytest.mark.parametrize("used_after_s", range(0, 10, 2))
def test_a_use_is_dated_well_enough_on_a_calm_gpu(used_after_s):
    rules = [{"match": "dear", "priority": 5}, {"match": "*", "priority": 1}]
    settings = {"thresholds": {"critical": {"above": "90%", "for": "0s"}}, "eviction": {"min_idle": "1s"}}
    world = World(settings=settings | {"models": rules}, remembers_use=True)
    for name in ("dear", "a", "b"):
        world.load(name, 4, activity=0)
    world.run(60 + used_after_s).change("a", activity=1)
    world.run(2).change("b", activity=2)
    world.run(3.1).take("game", 11)
    assert world.run(5).evicted == ["a"]


def test_a_model_that_loads_again_between_two_lists_does_not_hold_up_the_next_eviction():
    world = World(visible=False, settings={"eviction": {"when": "always", "min_idle": "0s"}})
    llama = world.add_llama({"first": 11, "second": 11}, gated=False)
    for name in llama.sizes:
        world.run(10).request("llama", name, direct=True)
    unload = llama.unload

    def unload_and_return(name):
        unload(name)
        if name == "first":
            world.request("llama", name, 60, direct=True)

    llama.unload = unload_and_return
    world.run(30)
    (first, first_at), (second, second_at) = world.unloads[:2]
    assert (first, second) == ("first", "second")
    assert second_at - first_at < 5


@pytest.mark.parametrize("answer_s", [22, 22.03, 22.06, 22.09])
def test_the_end_of_a_last_answer_is_not_taken_for_a_return(answer_s):
    world = World(drains=True)
    world.load("chat", 14, busy=None, activity=1)
    world.server.leave_s = answer_s + 0.3
    launch = world.run(60).launch(20)
    world.after(answer_s, lambda: world.change("chat", activity=2))
    world.run(30)
    assert launch.granted
    assert [receipt.outcome for receipt in world.receipts] == ["freed"]


def test_a_model_whose_process_is_not_known_as_its_own_is_counted_once():
    world = gated({"boxed": 6, "small": 4})
    world.show("boxed", 10)
    world.show("trainer", 50)
    resident(world, "boxed").run(60)
    world.launch(12, pid=50, hold=True)
    world.run(5).take("trainer", 12)
    ticket = ask(world.run(10), "small")
    assert world.run(10).evicted == []
    assert ticket.outcome == "served"


def test_memory_that_came_back_before_the_last_list_arrived_is_not_expected_again():
    world = with_resident(with_resident(household(visible=False), "llama", "helper"), "ollama", "medium")
    ollama = world.servers["ollama"]
    ollama.list_late_s = 0.3
    world.ask(Refresh())  # This list still has the model, and arrives after a reading that does not.
    world.run(0.05)
    ollama.unload("medium")
    chat = world.run(0.5).request("ollama", "chat")
    world.run(30)
    assert served(chat)
    assert world.shortfalls == []
