"""Demands, loads and observations that cross each other. The random stories found each of these."""

from tests.support.gated import household, measured
from tests.support.machines import DGPU, DGPU2
from tests.support.world import World
from tests.support.world.llama import WITH_FIT
from vrammon.policy.actions import ScanProcesses

LONG_CONTEXT = "num_ctx=16384"
IMPATIENT = {"eviction": {"min_idle": 0, "turn": "3s"}}


def test_a_victims_older_request_does_not_take_back_the_room_that_was_made():
    world = household(settings=IMPATIENT)
    world.request("ollama", "chat", 10, LONG_CONTEXT)
    reload = world.run(4).request("ollama", "chat", 3)
    coder = world.run(1).request("llama", "coder")
    world.run(40)
    assert world.shortfalls == []
    assert (reload.outcome, coder.outcome) == ("served", "served")


def test_a_retry_gets_room_although_the_failed_model_is_still_listed_as_loading():
    world = household(settings=IMPATIENT)
    llama = world.servers["llama"]
    llama.estimates["coder"] = 8
    llama.list_s = 0.1
    world.request("ollama", "chat")
    coder = world.run(10).request("llama", "coder")
    assert world.run(20).evicted == ["chat"]
    assert coder.outcome == "served"


def test_a_load_waits_for_the_memory_of_one_that_was_given_up_before_a_restart():
    world = World(visible=True)
    world.release_s = 1
    world.add_ollama({"chat": 14}).jumps = True
    world.add_llama({"coder": 12}, **WITH_FIT)
    world.run(1).request("ollama", "chat")
    coder = world.run(1.5).restart().request("llama", "coder")
    assert world.run(10).shortfalls == []
    assert coder.outcome == "served"


def test_a_peak_that_the_scans_missed_is_not_learnt_as_the_resting_size():
    world = household()
    world.scan_every_s = 60
    world.run(1).request("comfyui", "render", 5)
    world.run(3).act(ScanProcesses())
    world.run(0.5).take("game", 1)  # The counters are then no clean witness.
    assert measured(world.run(10), "comfyui") in ({}, {"render": 18})


def test_a_model_that_its_server_swapped_out_does_not_distort_the_next_size():
    world = World(vram=12, cards=2, settings=IMPATIENT)
    world.release_s = 1
    ollama = world.add_ollama({"medium": 9, "chat": 18}, gpus=(DGPU, DGPU2))
    ollama.jumps = True
    ollama.load_s = 0.1
    world.run(1).request("ollama", "medium")
    world.run(5).request("ollama", "chat")
    assert list(measured(world.run(10), "chat").values()) == [18]


def test_a_model_that_a_launch_evicted_returns_like_any_other_load():
    world = World(visible=True, settings=IMPATIENT)
    world.add_ollama({"chat": 14})
    world.add_llama({"helper": 9.2})
    world.run(1).request("ollama", "chat")
    launch = world.run(10).launch(12)
    world.run(5).end(launch)
    world.request("llama", "helper")
    world.run(10).request("ollama", "chat")
    assert world.run(30).free() < 1
    assert world.evicted == ["chat"]


def test_a_jobs_granted_peak_evicts_no_neighbour():
    world = World(settings={**IMPATIENT, "models": [{"match": "comfyui", "needs": "20GiB"}]})
    world.add_ollama({"small": 2})
    world.add_comfyui({"photo": (6, 20)})
    world.run(1).request("ollama", "small")
    job = world.run(10).request("comfyui", "photo", 20)
    assert world.run(30).evicted == []
    assert job.outcome == "served"


def test_a_load_keeps_its_room_when_a_request_loads_the_model_again_before_its_check():
    world = World(vram=12, cards=2, visible=True)
    world.add_ollama({"chat": 14}, gpus=(DGPU, DGPU2)).list_late_s = 0.3
    world.add_llama({"coder": 16}, gpus=(DGPU, DGPU2))
    world.run(1).scan_late_s = 0.05
    first = world.request("ollama", "chat", 0.2, keep_alive_s=0)
    world.run(0.5).request("llama", "coder")
    while not first.ended_at:
        world.run(0.001)
    world.run(0.02).request("ollama", "chat")
    assert world.run(60).shortfalls == []
    assert [attempt.model for attempt in world.attempts] == ["chat", "chat", "coder"]


def test_a_peak_that_the_scans_missed_is_not_learnt_when_a_game_ends_during_the_render():
    world = household()
    world.scan_every_s = 60
    world.take("game", 14)
    world.run(5).request("comfyui", "render", 5)
    world.run(3).act(ScanProcesses())
    world.run(0.5).take("game", 0)
    assert measured(world.run(10), "comfyui") in ({}, {"render": 18})
    assert world.shortfalls == []
