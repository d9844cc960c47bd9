"""Running out, spills, failed loads and the ttl."""

import pytest
from msgspec import structs

from tests.support.machines import DGPU2
from tests.support.world import World
from vrammon.values.demands import Pause
from vrammon.values.hardware import Partition
from vrammon.values.text import GIB

RUNNING_OUT = {"eviction": {"when": "running_out"}}


class Refusing(World):
    """A card that has no GTT to spill into, as NVIDIA's."""

    def reading(self, card):
        return structs.replace(super().reading(card), gtt=None)


def grow(world, size, per_second):
    for step in range(1, int(size / per_second * 4) + 1):
        world.take("game", step * per_second / 4)
        if world.run(0.25).evicted:
            break
    return world


@pytest.mark.parametrize(("size", "evicted"), [(13.5, []), (14, ["model"])])
def test_running_out_ignores_the_level_and_goes_by_what_is_left(size, evicted):
    world = Refusing(settings=RUNNING_OUT)
    world.load("model", 10)
    assert grow(world.run(30), size, 0.05).run(60).evicted == evicted


def test_running_out_evicts_three_seconds_ahead_of_fast_growth():
    world = Refusing(settings=RUNNING_OUT)
    world.load("model", 10)
    assert 12 <= grow(world.run(30), 14, 1).free() <= 13.3 and world.evicted == ["model"]


def test_a_model_that_fills_the_card_by_itself_is_not_running_out():
    world = Refusing(settings=RUNNING_OUT)
    world.load("model", 23.6)
    world.run(30).take("desktop", 0.3)
    assert world.run(600).evicted == []


@pytest.mark.parametrize(("size", "evicted"), [(14, []), (14.5, ["model"])])
def test_a_discrete_amd_card_runs_out_only_when_it_really_spills(size, evicted):
    world = World(settings=RUNNING_OUT)
    world.load("model", 10)
    assert grow(world.run(30), size, 1).run(30).evicted == evicted


def test_an_apu_runs_out_at_its_host_floor():
    world = World(vram=None, ram=64, settings=RUNNING_OUT | {"thresholds": {"host_floor": "2GiB"}})
    world.load("model", 30)
    assert 31.5 <= grow(world.run(30), 34, 0.1).free() <= 32.5


def test_models_too_small_to_matter_go_last():
    world = Refusing(settings=RUNNING_OUT)
    for name, size in (("tiny", 0.3), ("large", 10)):
        world.load(name, size)
        world.run(30)
    assert grow(world, 14, 0.5).run(10).evicted == ["large"]


def spilled(room=0.3, **options):
    world = World(**options).run(5)
    world.take("other", 24 - 9 - room)
    world.run(5).load("model", 9, on_cpu=5 * GIB)
    return world.run(30)


def test_a_spill_is_told_once_and_heals_after_a_minute_with_room():
    world = spilled()
    (event,) = world.told("spilled")
    assert "36% of it (5.0 GiB) runs on the CPU" in event.message and world.seen().models[0].on_cpu == 5 * GIB
    world.run(600).take("other", 0)
    assert world.run(55).evicted == []
    assert world.run(10).evicted == ["model"] and "now there is room for all of it" in world.run(5).receipts[0].message


@pytest.mark.parametrize("why", ["its user's choice", "heal_spills", "busy", "room comes and goes", "between renders"])
def test_a_spill_is_left_alone(why):
    world = spilled(
        10 if why == "its user's choice" else 0.3, settings={"eviction": {"heal_spills": why != "heal_spills"}}
    )
    world.change("model", busy=why == "busy")
    world.add_server("painter", queues_jobs=True)
    world.load("painter", 0.5, "painter")
    for minute in range(6):
        world.take("other", 12 if why == "room comes and goes" and minute % 2 else 0)
        world.change("painter", busy=why == "between renders" and minute % 2 == 0)
        world.run(50)
    assert world.evicted == [] and len(world.told("spilled")) == (why != "its user's choice")


def test_each_failed_load_is_told_once_and_shown_until_the_model_has_loaded():
    world = World().run(5)
    for mark in ("first try", "second try"):
        world.server.failed["model"] = mark
        world.run(30)
    assert len(world.told("load_failed")) == 2 and world.status().servers[0].failed_loads == ("model",)
    world.server.failed.clear()
    world.load("model", 4)
    assert world.run(5).status().servers[0].failed_loads == ()


@pytest.mark.parametrize(("has_failed", "evicted"), [(False, []), (True, ["idle"])])
def test_a_job_that_ran_out_of_memory_is_not_forgiven_as_a_load(has_failed, evicted):
    world = World()
    painter = world.add_server("painter", queues_jobs=True, one_model=True, gpus=(world.gpu,))
    world.load("idle", 10)
    world.run(60).load("painter", 13.5, "painter", loads=int(not has_failed))
    painter.failed = {"painter": "job"} if has_failed else {}
    assert world.run(8).evicted == evicted


@pytest.mark.parametrize("hindrance", [None, "use", "pin", "pause"])
def test_a_ttl_unloads_an_idle_model_whatever_the_pressure(hindrance):
    world = World(settings={"models": [{"match": "model", "ttl": "10m"}]})
    world.load("model", 1, pinned=hindrance == "pin")
    world.load("other", 1)
    assert world.run(590).evicted == []
    world.order(Pause(60 if hindrance == "pause" else None))
    if hindrance == "use":
        world.change("model", activity=1)
    assert world.run(30).evicted == ["model"] * (hindrance is None)


@pytest.mark.parametrize(("gib", "ending"), [(20, "4.0 GiB available"), (22.5, "It will be at critical if that lasts")])
def test_a_warning_says_when_its_figure_is_already_past_critical(gib, ending):
    thresholds = {"warning": {"above": "80%", "for": "0s"}, "critical": {"above": "90%", "for": "30s"}}
    world = World(settings={"thresholds": thresholds}).run(1)
    world.take("game", gib)
    assert world.run(5).told("warning")[0].message.endswith(ending)


def test_a_message_tells_like_cards_apart_and_one_that_has_gone_loses_its_number():
    world = World(cards=2)
    world.cards = tuple(structs.replace(card, name="RX", partitions=(Partition(0),)) for card in world.cards)
    world.run(1).take("game", 23, DGPU2)
    assert world.run(10).told("critical")[0].message.startswith(f"The RX at {DGPU2} is at critical")
    world.cards = world.cards[1:]
    assert [(gpu.ordinals, gpu.lost) for gpu in world.run(5).status().gpus] == [((0,), False), (None, True)]


def test_a_spill_is_told_although_memory_comes_back_before_the_load_is_checked():
    world = World()
    world.show("other", 10)
    world.take("other", 14.7)
    world.run(10).scan_late_s = 1.5
    world.load("model", 9, on_cpu=5 * GIB)
    while not world.seen().models:
        world.run(0.05)
    world.run(0.3).take("other", 0)
    assert [event.outcome for event in world.run(10).told("loaded")] == ["spilled"]
