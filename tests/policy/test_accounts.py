"""Evictions under stress: who goes, how often, and what the receipt says."""

import pytest
from msgspec import structs

from tests.support.machines import DGPU, DGPU2
from tests.support.world import World
from vrammon.values.demands import UnloadDemand
from vrammon.values.text import GIB


def outcomes(world):
    return [(each.model, each.outcome, each.freed_bytes and round(each.freed_bytes / GIB)) for each in world.receipts]


def with_models(sizes, **options):
    world = World(**options)
    for name, size in sizes.items():
        world.load(name, size)
        world.run(3)
    return world.run(30)


def test_a_slow_unload_costs_no_second_model():
    world = with_models({"a": 20, "b": 20, "c": 20}, vram=80, settings={"eviction": {"settle": "3s"}})
    world.server.answer_s = world.server.leave_s = 4.5
    world.take("game", 18)
    assert outcomes(world.run(60)) == [("a", "freed", 20)]


def test_a_model_that_leaves_after_settle_gets_one_receipt():
    world = with_models({"model": 9}, settings={"eviction": {"settle": "3s"}})
    world.server.leave_s = 7
    world.take("game", 14.5)
    assert outcomes(world.run(700)) == [("model", "freed", 9)]


def test_a_model_that_never_leaves_has_failed_after_ten_minutes():
    world = with_models({"model": 9})
    world.server.leave_s = None
    world.take("game", 14.5)
    assert world.run(590).receipts == [] and world.reasons() == {"model": "it is being unloaded"}
    assert outcomes(world.run(20)) == [("model", "failed", None)]


@pytest.mark.parametrize("is_scanned", [True, False])
def test_what_another_program_frees_meanwhile_is_not_the_models(is_scanned):
    world = World()
    world.load("model", 9, pid=7)
    if is_scanned:
        world.show("model", 7)
        world.show("game", 8)
    world.server.leave_s = 1
    world.run(30).take("game", 14)
    while not world.run(0.1).unloads:
        pass
    world.run(0.8).take("game", 0)
    assert outcomes(world.run(10)) == [("model", "freed", 9)]


def test_a_models_own_growth_is_no_contention_but_a_games_is():
    world = World(vram=12)
    world.load("model", 10.6, pid=7)
    world.show("model", 7)
    world.run(30).extra["model"] = 0.9
    assert world.run(600).evicted == []
    world.take("game", 0.6)
    assert world.run(5).evicted == ["model"]


@pytest.mark.parametrize("another_may_go", [True, False])
def test_freed_pages_that_a_job_retakes_are_not_counted_twice(another_may_go):
    world = with_models({"a": 20, "b": 20}, vram=None, ram=100, reclaim=None)
    world.change("b", pinned=not another_may_go)
    world.take("job", 56)
    while not world.run(0.05).unloads:
        pass
    world.run(0.2).take("job", 76)
    launch = world.run(5).launch(20, evict=False)
    assert world.run(20).evicted == ["a", "b"][: 1 + another_may_go] and launch.granted == another_may_go


def test_models_that_return_at_once_go_once_each_and_hold_up_no_plain_launch():
    world = with_models({"a": 30, "b": 30}, vram=96)
    world.server.return_s = 1.2
    world.server.leave_s = 1
    room = world.make_room(80)
    plain = world.run(0.5).launch(0)
    assert world.run(0.1) and plain.granted
    assert sorted(world.run(90).evicted) == ["a", "b"] and room.ended_at < room.made_at + 15


def test_a_launch_waits_for_an_answer_to_end_and_says_so():
    world = World(drains=True)
    world.load("model", 16, busy=None)
    world.run(30).server.requests["model"] = 1
    world.after(25, world.server.requests.clear)
    launch = world.launch(12)
    assert world.run(24) and launch.answer is None
    assert launch.progress[-2:] == ["Waiting for model to unload", "Waiting for model to finish its answer and unload"]
    assert outcomes(world.run(5)) == [("model", "freed", 16)] and launch.granted


@pytest.mark.parametrize("upset", ["neighbour", "unseen neighbour", "restart", "kill"])
def test_a_reservation_outlasts_a_neighbours_ups_and_downs_and_a_restart(upset):
    world = World()
    if upset == "neighbour":
        world.show("neighbour", 9)
    first = world.launch(16)
    assert world.run(1) and first.granted
    for size in (2, 0) * 6 if "neighbour" in upset else ():
        world.take("neighbour", size)
        world.run(3)
    if "neighbour" not in upset:
        world.restart(killed=upset == "kill")
    second = world.launch(16, pid=51)
    assert world.run(3).seen().reserved == 16 * GIB and "reserved" in second.refusal
    world.end(first)
    third = world.launch(16, pid=52)
    assert world.run(1) and third.granted


def test_a_reservation_shrinks_as_its_command_takes_it():
    world = World()
    world.launch(16, pid=50)
    world.run(1).take("job", 10)
    world.show("job", 60, ancestors=(50,))
    assert world.run(3).seen().reserved == 6 * GIB


def test_a_launch_waits_for_counters_that_lag_behind_the_scan():
    world = World()
    world.load("model", 16, pid=7)
    world.show("model", 7)
    world.server.leave_s = 3
    launch = world.run(30).launch(12)
    world.run(0.5).extra["model"] = -15.7  # its process has let go
    world.take("the counter's lag", 15.7)
    world.run(1.5).take("the counter's lag", 0)
    assert world.run(5) and launch.granted


def test_unloading_a_server_that_is_down_is_no_success():
    world = World()
    world.server.answers = False
    ticket = world.run(5).ask(UnloadDemand(("server",)))
    assert world.run(1) and (ticket.refusal, ticket.answer.lines) == ("server is down: no answer", ())


def test_a_pin_that_cannot_be_checked_holds_and_says_why():
    world = World(settings={"models": [{"match": "copy", "pinned": True}]})
    world.load("model", 9, aliases_unknown="/api/tags answered 500")
    world.run(30).take("game", 14.5)
    assert world.run(60).evicted == [] and "/api/tags answered 500" in world.reasons()["model"]
    world.change("model", aliases_unknown=None)
    assert world.run(5).evicted == ["model"]


@pytest.mark.parametrize(("match", "name"), [("Cafe\u0301*", "caf\xe9-7b"), ("caf\xe9", "CAFE\u0301")])
def test_a_pin_holds_however_its_accents_were_typed(match, name):
    world = World(settings={"models": [{"match": match, "pinned": True}]})
    world.load(name, 9)
    world.run(30).take("game", 14.5)
    assert world.run(60).evicted == [] and world.reasons()[name] == "pinned"


def test_a_restore_waits_for_what_the_model_gave_way_to():
    world = with_models({"model": 10}, needs_restore=True, one_model=True)
    world.take("game", 13)
    assert world.run(3600).evicted == ["model"] and world.restored == []
    world.take("game", 0)
    assert world.run(320).restored == ["model"]


def test_an_impossible_counter_is_unknown():
    world = with_models({"model": 9})
    reading = world.reading
    world.reading = lambda card: structs.replace(
        reading(card), vram=structs.replace(reading(card).vram, used=10**14 - 1)
    )
    assert world.run(60).evicted == [] and (world.seen().level, world.seen().available) == ("unknown", None)


@pytest.mark.parametrize(("later_s", "evicted"), [(60, 2), (7 * 86400, 1)])
def test_only_a_model_that_returns_soon_is_judged_by_its_old_baseline(later_s, evicted):
    world = with_models({"model": 9}, settings={"interval": "30s"} if later_s > 60 else None, remembers_use=True)
    world.take("game", 14.5)
    world.run(min(later_s, 700))
    world.now += later_s - min(later_s, 700)
    world.run(0).load("model", 9)
    assert len(world.run(300).evicted) == evicted


@pytest.mark.parametrize("restart", [False, True])
def test_a_sleeping_server_that_is_renamed_is_woken(restart):
    world = with_models({"model": 10}, needs_restore=True, one_model=True)
    world.take("game", 13)
    world.run(30).server.traits = structs.replace(world.server.traits, name="renamed")
    world.restart() if restart else world.configure()
    world.run(5).take("game", 0)
    assert world.run(320).restored == ["model"]


@pytest.mark.parametrize(("device", "evicted"), [("remote", []), ("gpu", ["model"])])
def test_a_model_on_another_machine_is_on_no_gpu_here(device, evicted):
    world = World()
    world.load("model", 9, device=device)
    world.run(30).take("game", 14.5 if evicted else 23.5)
    assert world.run(60).evicted == evicted


def test_a_victim_waits_for_an_engine_that_is_starting_on_its_other_gpu():
    world = World(cards=2)
    world.load("model", 16, on=[DGPU, DGPU2], gpus=(DGPU, DGPU2))
    engine = world.run(30).launch(4, gpus=[DGPU2], engine="vllm")
    world.run(1).take("game", 15.5)
    assert world.run(60).evicted == [] and "vLLM is starting" in world.reasons()["model"]
    world.end(engine)
    assert world.run(5).evicted == ["model"]


@pytest.mark.parametrize(("step", "evicted"), [(0, ["idle"]), (0.1, [])])
def test_a_load_shields_the_others_only_while_it_makes_progress(step, evicted):
    world = with_models({"idle": 9})
    world.load("new", 6, loading=True, loads=0)
    world.run(3).take("game", 7)
    for number in range(10):
        world.change("new", size=int((6 + number * step) * GIB))
        world.run(4)
    assert world.evicted == evicted


def test_a_dry_run_writes_receipts_for_a_request_and_names_the_setting():
    world = with_models({"model": 16}, settings={"eviction": {"dry_run": True}})
    ticket = world.make_room(12)
    assert outcomes(world.run(1)) == [("model", "dry_run", None)] and world.unloads == []
    assert "eviction.dry_run" in ticket.refusal


def test_a_receipt_names_the_process_that_grew():
    world = with_models({"qwen3:14b": 9})
    world.show("blender", 8)
    world.take("blender", 14.5)
    (receipt,) = world.run(10).receipts
    assert receipt.demanded_by == "blender"
    assert receipt.message == f"Unloaded qwen3:14b (9.0 GiB) because blender took 14.5 GiB of the {DGPU}"
