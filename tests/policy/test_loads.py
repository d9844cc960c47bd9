"""A model is never evicted for its own load, and no other event passes for a load."""

from tests.support.machines import APU
from tests.support.world import World


def test_a_server_that_restarts_has_loaded_anew():
    world = World()
    world.load("model", 22)
    world.run(60).server.answers = False
    world.models.clear()
    world.run(30).load("model", 22)
    world.run(30).server.answers = True
    assert world.run(600).evicted == []


def test_a_server_that_is_only_silent_still_holds_its_models():
    world = World()
    world.load("model", 8)
    world.run(60).server.answers = False
    world.take("game", 15.5)
    world.run(600).server.answers = True
    assert world.run(5).evicted == ["model"]


def test_a_server_that_has_stopped_does_not_keep_a_full_gpu_contended():
    world = World()
    world.load("model", 8)
    world.run(60).server.answers = False
    world.models.clear()
    world.run(5).take("trainer", 23)
    assert not world.run(310).seen().contended


def test_a_server_that_is_listed_before_it_holds_memory_is_loading_until_it_does():
    world = World(lists_early=True).run(5)
    world.load("model", 0)
    assert world.run(60).reasons() == {"model": "still loading"}
    for size in (5, 11, 17, 22.5):
        world.load("model", size)
        world.run(1)
    assert world.run(600).evicted == []
    world.take("game", 1)
    assert world.run(5).evicted == ["model"]


def test_a_load_follows_its_model_to_the_gpu_where_a_scan_finds_it():
    world = World(vram=24, ram=64)
    world.gpu = APU
    world.run(5).load("model", 60)
    world.run(1).show("model", 5, kind="server")
    assert world.run(60).evicted == []


def test_a_load_that_ends_during_a_restart_is_a_load():
    world = World().run(3)
    world.load("model", 5, loading=True, loads=0)
    world.run(2).restart()
    world.load("model", 23)
    assert world.run(60).evicted == []


def test_min_idle_counts_from_a_late_first_answer():
    world = World(settings={"eviction": {"when": "always"}})
    world.server.answers = False
    world.run(600).load("model", 23)
    world.server.answers = True
    assert world.run(9).evicted == []
    assert world.run(3).evicted == ["model"]
