"""Requests at gates: what they need, who gives way, and when."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.gated import ask, gated, keep_asking, resident
from tests.support.machines import DGPU2
from vrammon.values.demands import Pause
from vrammon.values.text import GIB


def test_a_model_in_the_way_goes_once_it_has_been_idle_for_min_idle():
    world = resident(gated(settings={"eviction": {"min_idle": "10s"}}), "a")
    waiting = ask(world, "b")
    assert world.run(8).evicted == []
    assert waiting.progress[0] == "Waiting for a, which has the GPU for another 10 s"
    assert sum("for another" in line for line in waiting.progress) == 1
    assert [(each.who, each.bytes) for each in world.seen().waiting] == [("b", 16 * GIB)]
    assert world.run(6).evicted == ["a"] and waiting.outcome == "served"


def test_a_model_in_use_keeps_the_gpu_for_its_turn_and_then_its_requests_wait_too():
    world, agent = gated(), []
    keep_asking(world, "a", agent)
    waiting = ask(world.run(5), "b")
    world.run(90)
    loaded_at = agent[0].forwarded_at + world.servers["a"].load_s
    assert 30 <= waiting.forwarded_at - loaded_at <= 35 and waiting.outcome == "served"
    assert {ticket.outcome for ticket in agent[:-1]} == {"served"} and world.evicted == ["a", "b"]


def test_overlapping_requests_cannot_keep_a_model_past_its_turn():
    world = gated()
    for second in range(100):
        world.after(second, lambda: ask(world, "a", 5))
    waiting = ask(world.run(5), "b")
    assert world.run(40) and waiting.outcome == "served"


def test_waiters_are_served_oldest_first():
    world = resident(gated({"a": 14, "b": 16, "c": 16, "d": 16}), "a")
    tickets = [ask(world.run(1), name) for name in "cbd"]
    world.run(120)
    assert sorted(tickets, key=lambda ticket: ticket.forwarded_at) == tickets and world.evicted == ["a", "c", "b"]


def test_the_lower_priority_goes_and_only_as_much_as_is_needed():
    rules = [{"match": "b", "priority": -1}]
    world = resident(gated({"a": 8, "b": 8, "c": 12}, settings={"models": rules}), "a", "b").run(60)
    ask(world, "c")
    assert world.run(30).evicted == ["b"]


@pytest.mark.parametrize(("spills", "evicted"), [(False, []), (True, ["small"])])
@pytest.mark.parametrize("obstacle", ["pin", "program", "size"])
def test_a_load_that_cannot_fit_is_forwarded_and_only_one_that_spills_gets_what_may_go(obstacle, spills, evicted):
    sizes = {"small": 2, "a": 14, "b": 30 if obstacle == "size" else 16}
    rules = [{"match": "a", "pinned": True}, {"match": "b", "needs": f"{sizes['b']}GiB"}]
    world = gated(sizes, traits={"b": {"spills": spills}}, settings={"models": rules})
    resident(world, "small", *["a"] * (obstacle == "pin")).take("game", 14 * (obstacle == "program"))
    ticket = ask(world.run(60), "b")
    assert world.run(5).evicted == evicted and ticket.forwarded_at


@pytest.mark.parametrize("why", ["unknown", "paused", "dry run"])
def test_it_fails_open(why):
    world = resident(gated(settings={"eviction": {"dry_run": why == "dry run"}}), "a").run(60)
    world.blind = why == "unknown"
    world.order(Pause(60 if why == "paused" else None))
    ticket = ask(world.run(6), "b")
    assert world.run(0.1).unloads == [] and ticket.forwarded_at


def test_a_held_reservation_makes_a_request_wait_and_is_named():
    world = gated(settings={"eviction": {"max_wait": "1m"}})
    launch = world.launch(12, hold=True, who="train.py")
    expired = ask(world.run(600), "b")
    served = ask(world.run(59), "b")
    assert (
        world.run(2)
        and expired.refusal == "b got no room in 60 s. It was waiting for train.py, for which memory is reserved"
    )
    world.end(launch)
    assert world.run(5) and served.outcome == "served"


def test_a_launch_that_cannot_start_yet_holds_up_no_request():
    world = gated({"a": 4})
    world.take("game", 12)
    queued = world.launch(20, wait_s=600)
    ticket = ask(world.run(1), "a")
    assert world.run(4) and (ticket.outcome, queued.answer) == ("served", None)


def test_two_loads_at_once_are_not_given_the_same_room():
    world = gated()
    world.servers["a"].load_s = 20
    first, second = ask(world, "a"), ask(world, "b")
    assert world.run(10) and first.forwarded_at and not second.forwarded_at
    assert world.run(40) and (first.outcome, second.outcome) == ("served", "served")


def test_a_request_for_a_model_that_is_leaving_waits_and_is_not_cut():
    world = resident(gated(), "a").run(60)
    world.servers["a"].leave_s = 2
    world.make_room(20)
    ticket = ask(world.run(0.5), "a", 5)
    assert world.run(30) and ticket.outcome == "served" and ticket.forwarded_at >= world.unloads[0][1] + 2


def test_pressure_spares_a_model_with_a_request_in_flight():
    world = gated({"a": 14}, traits={"a": {"drains": True}})
    ticket = ask(world, "a", 100)
    world.run(10).take("game", 9.5)
    assert world.run(90).evicted == []
    assert world.run(20).evicted == ["a"] and ticket.outcome == "served"


@pytest.mark.parametrize(
    ("estimate", "needs", "evicted"),
    [(8, None, []), (9.8, None, ["a"]), (None, None, ["a"]), (8, "12GiB", ["a"]), (20, "8GiB", [])],
)
def test_the_need_is_the_rules_or_else_the_estimate_or_else_all(estimate, needs, evicted):
    world = gated({"a": 14, "b": 8}, settings={"models": [{"match": "b", "needs": needs}] if needs else []})
    world.servers["b"].estimates["b"] = estimate
    ask(resident(world, "a").run(60), "b")
    assert world.run(10).evicted == evicted


def test_what_a_model_was_seen_to_hold_outlasts_a_reboot_and_beats_its_estimate():
    world = gated({"a": 14, "b": 8})
    world.servers["b"].estimates["b"] = 20
    resident(world, "b").servers["b"].models.clear()
    world.restart().saved = world.saved.after_reboot()
    ask(resident(world.run(5), "a").run(60), "b")
    assert world.run(10).evicted == []


def test_a_load_that_fails_is_sent_once_more_with_the_gpu_to_itself():
    world = gated({"a": 10, "small": 1, "b": 16})
    world.servers["b"].estimates["b"] = 8
    ticket = ask(resident(world, "a", "small").run(60), "b")
    assert sorted(world.run(10).evicted) == ["a", "small"] and ticket.outcome == "served"
    assert [each.model for each in world.told("load_failed")] == ["b"]


def test_only_the_gpu_that_a_server_uses_is_cleared():
    world = gated({"b": 16}, traits={"b": {"gpus": (DGPU2,)}}, cards=2)
    world.add_server("elsewhere", gpus=(world.gpu,))
    world.load("idle", 20, "elsewhere")
    ticket = ask(world.run(60), "b")
    assert world.run(0.1).evicted == [] and ticket.forwarded_at


def test_a_load_that_fits_beside_a_waiting_one_does_not_wait_behind_it():
    world = gated({"a": 14, "b": 16, "small": 1, "large": 8})
    ask(world, "a", 100)
    waiting = ask(world.run(5), "b")
    small, large = ask(world.run(1), "small"), ask(world, "large")
    assert world.run(5) and (small.outcome, large.forwarded_at, waiting.forwarded_at) == ("served", None, None)
    assert world.run(100) and waiting.outcome == "served"


@pytest.mark.parametrize("rule", [{"pinned": True}, {"priority": 5}])
def test_a_server_that_swaps_does_not_choose_between_models_that_the_user_has_ranked(rule):
    world = gated({"a": 10}, traits={"a": {"drops": "memory"}}, settings={"models": [{"match": "dear"} | rule]})
    world.load("dear", 10, "a")
    world.run(5).load("cheap", 10, "a")
    ticket = ask(world.run(60), "a")
    assert world.run(10).evicted == ["cheap"] and ticket.outcome == "served"


@pytest.mark.parametrize(("size", "held_after_s"), [(14, 1), (2, 31)], ids=["for room", "for its own reasons"])
def test_requests_cannot_keep_a_server_from_swapping_their_model_out(size, held_after_s):
    world = gated({"a": 14}, traits={"a": {"drops": "memory"}})
    world.servers["a"].sizes["b"], serve = size, world.servers["a"].serve
    world.servers["a"].serve = lambda ticket: ticket.use.model == "b" or serve(ticket)
    swap = resident(world, "a").run(60).request("a", "b")
    later = ask(world.run(held_after_s), "a")
    assert world.run(1) and swap.forwarded_at and later.progress == ["Waiting for b, whose turn it is"]
    world.give_up(swap)
    assert world.run(5) and later.outcome == "served"


@pytest.mark.parametrize("wait_s", [0, 600])
def test_a_launch_takes_turns_with_a_model_that_answers_through_its_gate(wait_s):
    world, tickets = gated({"a": 14}), []
    for second in range(25, 45):
        world.after(second, lambda: tickets.append(ask(world, "a", 5)))
    ask(world, "a", 26)
    launch = world.run(5).launch(12, wait_s=wait_s)
    assert world.run(20).evicted == [] and launch.progress == ["Waiting for a to finish its answer"]
    assert world.run(15).evicted == ["a"] and launch.granted and "cut" not in {each.outcome for each in tickets}


@pytest.mark.parametrize("why", ["pause", "dry run"])
def test_a_sleeping_server_is_not_woken_without_room_when_none_may_be_made(why):
    traits = {"b": {"needs_restore": True, "one_model": True}}
    world = gated(traits=traits, settings={"eviction": {"dry_run": why == "dry run", "max_wait": "20s"}})
    resident(world, "a").run(60).order(Pause(600 if why == "pause" else None))
    refused = ask(world, "b")
    assert world.run(25).restored == [] and f"not made during a {why}" in refused.refusal
    world.servers["a"].models.clear()
    served = ask(world, "b")
    assert world.run(5).restored == ["b"] and served.outcome == "served"


def test_a_job_that_the_gate_did_not_see_begin_keeps_what_it_needs():
    rules = [{"match": "render", "needs": "18GiB"}]
    world = gated({"a": 14}, settings={"models": rules})
    world.add_server("render", gated=True, queues_jobs=True, one_model=True)
    world.load("render", 5, "render", busy=True)
    ticket = ask(world.run(60), "a")
    assert world.run(30) and not ticket.forwarded_at
    world.change("render", busy=False)
    assert world.run(10).evicted == [] and ticket.outcome == "served"


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 20), st.integers(1, 15)), max_size=12),
    st.fixed_dictionaries({name: st.integers(2, 22) for name in "abc"}),
    st.floats(0, 6),
    st.booleans(),
)
def test_every_request_is_served_whole_and_no_load_fails(requests, sizes, leave_s, is_scanned):
    world, tickets = (
        gated(
            sizes,
            traits={name: {"port": pid} for pid, name in enumerate(sizes, 10)},
            settings={"eviction": {"max_wait": "10m"}},
        ),
        [],
    )
    for pid, name in enumerate(sizes, 10):
        world.servers[name].leave_s = leave_s
        if is_scanned:
            world.show(name, pid, ports=frozenset([pid]))
    for name, pause_s, work_s in requests:
        tickets.append(ask(world.run(pause_s), name, work_s))
    while not all(ticket.ended_at for ticket in tickets) and world.now < tickets[-1].made_at + 300:
        world.run(5)
    assert {ticket.outcome for ticket in tickets} <= {"served"} and world.told("load_failed") == []
