from itertools import pairwise

from msgspec import structs

from tests.support.machines import APU
from tests.support.world import World
from vrammon.values.demands import Amend

UNCONTENDED = "nothing has taken memory since the last load"
HOUR = 3600


def full_card(**options):
    world = World(**options).run(5)
    world.load("big", 23.04)
    return world.run(60)


def contested(*models, **options):
    """Models of 4 GiB each, the first the idlest, and then a game that leaves half a GiB."""
    world = World(**options)
    world.run(1)
    for name in models:
        world.load(name, 4)
        world.run(2)
    world.run(20)
    world.take("game", 23.5 - 4 * len(models))
    return world


def test_one_model_filling_a_card_is_left_alone_for_an_hour():
    world = full_card().run(HOUR)
    assert (world.levels, world.evicted, world.reasons()) == (["critical"], [], {"big": UNCONTENDED})


def test_it_is_also_left_alone_across_a_restart():
    world = full_card()
    world.restart()
    assert world.run(HOUR).evicted == []


def test_memory_taken_during_a_restart_still_counts():
    world = full_card()
    world.restart()
    world.take("game", 0.7)
    assert world.run(30).evicted == ["big"]


def test_a_saved_baseline_is_dropped_when_other_models_are_loaded():
    world = World().run(5)
    world.restart()
    world.load("big", 23.5)
    assert world.run(HOUR).evicted == []


def test_it_gives_way_to_a_game_and_again_to_a_second_game():
    world = full_card()
    world.take("game", 0.7)
    assert world.run(5).evicted == ["big"]
    world.take("game", 12)
    world.run(60).take("game", 0)
    world.run(5).load("big", 23.04)
    assert world.run(HOUR).evicted == ["big"]
    world.take("second game", 0.7)
    assert world.run(5).evicted == ["big", "big"]


def test_a_spill_into_gtt_counts_as_memory_taken():
    world = World().run(5)
    world.load("big", 23.9)
    world.run(60).spilled = 3
    assert world.run(5).evicted == ["big"]


def test_two_models_that_fit_together_are_both_left_alone():
    world = World()
    world.load("first", 11)
    world.run(60).load("second", 11.5)
    assert world.run(HOUR).evicted == []


def test_a_slow_load_that_fits_evicts_nothing():
    world = World()
    world.load("first", 11)
    world.run(60).load("second", 11.5, loading=True, loads=0)
    for size in range(20):
        world.change("second", size=int((10 + size / 13) * 2**30))
        world.run(10)
    assert world.reasons() == {"first": "a model is loading, and so far it fits", "second": "still loading"}
    world.change("second", loading=False, loads=1)
    assert world.run(60).evicted == []


def test_a_load_that_does_not_fit_evicts_the_idle_model():
    world = World()
    world.load("first", 11)
    world.run(60).load("second", 12.9, loading=True, loads=0)
    assert world.run(5).evicted == ["first"]


def test_a_runner_that_ollama_has_not_listed_yet_is_a_load():
    world = World(hides_loading=True, kind="ollama")
    world.load("first", 11, weights="blob10")
    world.show("first", 10, kind="ollama", weights="blob10")
    world.run(60).take("runner", 11.5)
    world.show("runner", 11, kind="ollama", weights="blob11")
    assert world.run(30).evicted == []
    assert world.run(300).evicted == ["first"]


def test_host_ram_running_out_evicts_a_small_model_although_the_ratio_is_low():
    world = World(vram=None, ram=125)
    world.load("small", 2)
    world.run(60).host_hog = 122.2
    (event,) = world.run(2).told("critical")
    assert event.pressure < 0.75 and world.evicted == ["small"]


def test_a_cpu_model_counts_only_where_the_limit_is_host_ram():
    for options, evicted in (({"vram": None, "ram": 24}, ["cpu"]), ({"vram": 24}, [])):
        world = World(**options)
        world.load("cpu", 4, device="cpu")
        world.load("npu", 4, device="elsewhere")
        world.run(20).take("game", 19.5 if evicted else 23.5)
        assert world.run(30).evicted == evicted


def test_a_spike_shorter_than_for_is_no_event():
    world = contested("model", settings={"thresholds": {"warning": {"for": "5s"}, "critical": {"for": "5s"}}})
    world.run(4).take("game", 0)
    assert (world.run(60).levels, world.evicted) == ([], [])


def test_a_client_that_keeps_reloading_is_evicted_ever_more_rarely():
    world, times = contested("model"), []
    for _ in range(700):
        count = len(world.evicted)
        if "model" not in world.models:
            world.load("model", 4)
        times += [world.now] * (len(world.run(1).evicted) - count)
    gaps = [round(later - earlier, -1) for earlier, later in pairwise(times)]
    assert gaps == [20, 40, 80, 160, 320]


def test_a_return_after_ten_minutes_resets_the_doubling():
    world = contested("model").run(5)
    world.load("model", 4)
    world.run(25 + 601).take("game", 0)
    world.load("model", 4)
    world.run(3).take("game", 19.5)
    assert world.run(9).evicted == ["model"] * 3


def test_two_unloads_that_free_nothing_stop_eviction_until_further_growth():
    world = contested("a", "b", "c", "d")
    world.server.frees = False
    assert (world.run(HOUR).evicted, len(world.logged("eviction is paused"))) == (["a", "b"], 1)
    world.server.frees, world.spilled = True, 1
    assert world.run(5).evicted == ["a", "b", "c"]


def test_they_stop_it_under_the_host_floor_too():
    world = contested("a", "b", "c", "d", vram=None, ram=24)
    world.server.frees = False
    assert world.run(HOUR).evicted == ["a", "b"]


def test_pages_kept_in_the_drivers_pool_do_not_cost_every_model():
    world = contested("a", "b", "c", "d", vram=None, ram=24, reclaim=None)
    assert world.run(120).evicted == ["a"]
    world.host_hog += 0.4
    assert world.run(5).evicted == ["a", "b"]


def test_pressure_on_the_igpu_leaves_the_discrete_cards_models_alone():
    world = World(vram=24, ram=32)
    world.load("model", 10)
    world.run(20).take("browser", 31.5, APU)
    assert (world.run(600).seen(APU).level, world.evicted) == ("critical", [])


def test_only_as_many_go_as_are_needed_and_the_idlest_first():
    assert contested("a", "b", "c").run(60).evicted == ["a"]


def test_priority_comes_before_idleness_and_the_first_match_counts():
    rules = [{"match": "A", "priority": 5}, {"match": "b", "pinned": True}, {"match": "*", "priority": 1}]
    assert contested("a", "b", "c", settings={"models": rules}).run(60).evicted == ["c"]


def test_of_equally_idle_models_the_largest_goes():
    world = World()
    world.load("small", 4)
    world.load("large", 6)
    world.run(20).take("game", 13.5)
    assert world.run(60).evicted == ["large"]


def test_models_loaded_before_the_start_are_ordered_by_their_servers_hint():
    world = World()
    world.load("recent", 6, activity=2000.0)
    world.load("idle", 4, activity=1000.0)
    world.run(20).take("game", 13.5)
    assert world.run(60).evicted == ["idle"]


def test_a_busy_model_stays_and_then_waits_out_min_idle():
    world = contested("model")
    world.change("model", busy=True)
    assert world.run(60).reasons() == {"model": "busy"}
    world.change("model", busy=False)
    assert world.run(8).reasons() == {"model": "used in the last 10 s"}
    assert world.run(3).evicted == ["model"]


def test_a_server_that_cannot_show_busy_must_drain_or_allow_interruption():
    for traits, evicted in (({}, []), ({"drains": True}, ["model"]), ({"interrupt": True}, ["model"])):
        world = contested("model", **traits)
        world.change("model", busy=None)
        assert world.run(60).evicted == evicted


def test_emergency_takes_a_busy_model_but_never_a_pinned_one():
    world = contested("pinned", "busy", settings={"thresholds": {"emergency": {"above": "97%"}}})
    world.change("pinned", pinned=True)
    world.change("busy", busy=True)
    assert (world.run(60).evicted, world.levels[0]) == (["busy"], "emergency")


def test_when_always_evicts_from_a_full_card():
    assert full_card(settings={"eviction": {"when": "always"}}).evicted == ["big"]


def test_a_dry_run_names_the_victims_of_a_real_one_and_each_once():
    world = contested("a", "b", "c", settings={"eviction": {"dry_run": True}}).run(600)
    assert (world.evicted, len(world.models)) == (["a"], 3)


def test_an_unreadable_gpu_evicts_nothing():
    world = contested("model")
    world.blind = True
    assert (world.run(60).evicted, world.levels) == ([], ["unknown"])


def test_a_gpu_without_models_takes_a_new_baseline_after_five_steady_minutes():
    world = World().run(5)
    world.take("game", 23)
    assert world.run(200).seen().contended
    assert not world.run(110).seen().contended


def test_a_server_that_was_down_for_a_moment_has_not_reloaded_its_models():
    world = contested("model")
    world.server.answers = False
    world.run(10).server.answers = True
    assert world.run(5).evicted == ["model"]


def test_nothing_goes_while_vllm_is_starting():
    world = contested("model")
    launch = world.launch(0, engine="vllm")
    assert world.run(60).evicted == []
    world.order(Amend(launch.answer.reservation, engine_started=True), launch.command)
    assert world.run(2).evicted == ["model"]


def test_a_stopped_model_is_restored_once_its_bytes_have_been_available_for_long_enough_also_across_a_restart():
    world = contested("model", needs_restore=True).run(5)
    world.take("game", 21)
    world.run(600).restart().run(1).take("game", 0)
    assert not world.run(290).restored
    assert world.run(20).restored == ["model"]
    assert (world.run(3).saved.stopped, world.status().unplaced) == ((), ())


def test_a_launched_command_holds_back_a_restore_unless_it_is_the_server_itself():
    world = contested("model", needs_restore=True, port=8000).run(5)
    world.take("engine", 0.25)
    world.show("engine", 11, ancestors=(10,), ports=frozenset({8000}))
    _, game = world.launch(0, pid=10), world.launch(0, pid=20)
    world.take("game", 0)
    assert not world.run(600).restored
    world.end(game)
    assert world.run(2).restored == ["model"]


def test_ending_a_dry_run_evicts_what_it_only_named():
    world = contested("a", "b", settings={"eviction": {"dry_run": True}}).run(10)
    world.configure({})
    assert list(world.run(5).models) == ["b"]


def test_unloads_that_wait_for_requests_are_not_fruitless():
    world = contested("a", "b", "c", drains=True)
    world.server.requests = {"a": 1, "b": 1}
    assert (world.run(60).evicted, list(world.models)) == (["a", "b", "c"], ["a", "b"])


def test_one_reading_served_again_has_not_held_for_any_time():
    world = contested("model")
    reading = structs.replace(world.reading(world.cards[0]))
    world.reading = lambda card: reading
    assert world.run(9).seen().level == "ok"
