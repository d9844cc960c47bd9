"""Where no process can be seen, only the counters tell what a model holds. The servers are simulated."""

import pytest

from tests.support.gated import measured
from tests.support.machines import DGPU, DGPU2
from tests.support.world import World
from vrammon.values.demands import UnloadDemand
from vrammon.values.text import GIB

BOTH = (DGPU, DGPU2)


def one_card():
    world = World(visible=False)
    world.add_ollama({"chat": 14, "medium": 6, "small": 2})
    world.add_llama({"coder": 16, "helper": 9})
    world.add_comfyui({"photo": (6, 18), "icon": (2, 5)})
    return world.run(1)


def two_cards():
    world = World(vram=12, cards=2, visible=False)
    world.add_ollama({"chat": 14, "medium": 6, "small": 2}, gpus=BOTH)
    world.add_llama({"coder": 16, "helper": 9}, gpus=BOTH)
    world.add_comfyui({"photo": (3, 9), "icon": (2, 5)}, gpus=(DGPU2,)).listed_share = 0
    return world.run(1)


def use(world, server, name, **options):
    world.request(server, name, **options)
    return world.run(30)


@pytest.mark.parametrize("after_s", [1.0, 2.0])
def test_a_load_is_not_measured_while_a_neighbour_is_evicted(after_s):
    world = use(one_card(), "ollama", "small")
    world.servers["llama"].load_s = 3
    world.request("llama", "helper")
    world.run(after_s).ask(UnloadDemand(("small",)))
    world.run(30)
    assert world.evicted == ["small"]
    assert set(measured(world, "llama").values()) <= {9}


@pytest.mark.parametrize("work_s", [3.2, 3.25])
def test_a_load_is_not_measured_while_a_neighbour_expires(work_s):
    world = use(one_card(), "ollama", "small")
    world.servers["llama"].load_s = 3
    world.request("llama", "helper")
    use(world, "ollama", "small", work_s=work_s, keep_alive_s=0)
    assert not world.servers["ollama"].models
    assert set(measured(world, "llama").values()) <= {9}


def test_what_an_unmeasured_model_holds_beyond_its_listed_weights_is_not_granted():
    world = one_card()
    world.servers["llama"].load_s = 1
    world.servers["ollama"].load_s = 5
    world.servers["ollama"].sizes["chat"] = 15
    world.request("llama", "helper")
    world.request("ollama", "medium")
    chat = world.run(2).request("ollama", "chat")
    world.run(90)
    assert (chat.outcome, world.shortfalls) == ("served", [])


def test_a_peak_allows_for_what_comfyui_held_before_vrammon_started():
    world = one_card()
    world.servers["comfyui"].listed_share = 0
    use(world, "comfyui", "icon", work_s=3)
    use(world.restart().run(10), "comfyui", "photo", work_s=3)
    assert measured(world, "comfyui")["photo"] == 18


def test_comfyui_does_not_count_the_context_of_llama_cpp_as_its_own():
    world = two_cards()
    use(world, "comfyui", "icon", work_s=3)
    use(world.restart().run(10), "llama", "coder")
    use(world, "comfyui", "icon", work_s=3)
    assert (world.evicted, world.shortfalls) == (["coder"], [])


@pytest.mark.parametrize("after_s", [1.5, 2.5])
def test_comfyui_does_not_count_a_load_in_progress_as_its_own(after_s):
    world = one_card()
    world.servers["comfyui"].listed_share = 0
    world.servers["ollama"].load_s = 3
    use(world, "comfyui", "photo", work_s=3)
    world.restart().run(10).request("ollama", "chat", 5)
    use(world.run(after_s), "comfyui", "photo", work_s=3).run(60)
    assert (world.evicted, world.shortfalls) == (["chat"], [])


def test_a_model_that_is_evicted_from_two_cards_does_not_spoil_the_count_of_the_next_load():
    world = use(two_cards(), "llama", "coder")
    world.servers["ollama"].load_s = 2  # The eviction gets its receipt meanwhile.
    use(world, "ollama", "chat")
    assert world.evicted == ["coder"]
    assert list(measured(world, "ollama").values()) == [14]


def test_comfyui_does_not_count_on_memory_that_it_freed_after_its_job():
    world = one_card()
    world.release_s = 1  # The counters still show the peak when the job ends.
    world.request("comfyui", "photo", 3)
    use(world.run(1), "ollama", "chat")
    use(world, "comfyui", "photo", work_s=3)
    assert (world.evicted, world.shortfalls) == (["chat"], [])


def test_the_memory_of_an_unmeasured_model_is_not_taken_for_that_of_a_launch():
    world = two_cards()
    world.servers["ollama"].sizes["chat"] = 12
    world.launch(4, gpus=[DGPU2])
    use(world.run(1), "llama", "helper")
    use(world, "ollama", "chat")
    assert world.evicted == ["helper"]
    assert world.free(DGPU2) >= 4


def test_ollama_does_not_count_on_freed_memory_that_a_load_around_a_gate_has_taken():
    world = use(one_card(), "ollama", "chat")
    world.servers["llama"].sizes["coder"] = 13
    world.servers["llama"].load_s = 0.01
    world.servers["ollama"].unload("chat")
    world.request("llama", "coder", 0.01, direct=True)
    use(world.run(1.1), "ollama", "chat")
    assert (world.evicted, world.shortfalls) == (["coder"], [])


def test_a_held_launch_is_not_counted_twice_after_an_unmeasured_model_has_left():
    world = one_card()
    world.launch(6, hold=True)
    world.run(1).take("job", 6)
    use(world.run(10), "llama", "helper").ask(UnloadDemand(("helper",)))
    coder = world.run(600).request("llama", "coder")
    world.run(10)
    assert coder.outcome == "served"


def test_a_peak_that_may_have_included_a_game_is_lowered_by_the_next_job():
    world = one_card()
    world.servers["comfyui"].sizes["photo"] = (4, 8)
    use(world, "comfyui", "icon", work_s=3).take("game", 10)
    use(world.restart().run(10), "comfyui", "photo", work_s=3)
    assert measured(world, "comfyui")["photo"] == 18

    world.take("game", 0)
    use(world.run(60), "comfyui", "photo", work_s=3)
    assert measured(world, "comfyui")["photo"] == 8


def test_a_small_load_in_progress_does_not_cancel_what_comfyui_holds():
    world = one_card()
    world.servers["comfyui"].sizes["photo"] = (8, 10)
    world.servers["comfyui"].listed_share = 0
    use(use(world, "comfyui", "photo", work_s=3), "llama", "helper")
    world.servers["ollama"].load_s = 3
    world.restart().run(60).request("ollama", "small")
    use(world.run(0.5), "comfyui", "photo", work_s=3)
    assert (world.evicted, world.shortfalls) == ([], [])


def test_noise_in_the_memory_of_an_apu_does_not_put_off_the_check_of_a_load():
    world = World(vram=0, ram=32, visible=False)
    world.add_ollama({"chat": 8}).list_late_s = 0.3
    world.add_llama({"helper": 3})
    world.run(3).request("ollama", "chat", 60)
    for step in range(100):
        world.host_hog = 0.2 * (step % 2)
        world.run(0.3)
        if step == 10:
            world.request("llama", "helper")
    assert list(measured(world, "ollama").values()) == [8]


def test_a_server_that_overstates_its_model_does_not_make_comfyuis_size_unknown():
    world = one_card()
    world.servers["ollama"].overstates = 2
    use(use(world, "comfyui", "icon", work_s=3), "ollama", "medium", direct=True).take("browser", 0.5)
    world.run(5).take("browser", 0)
    use(world.run(10), "comfyui", "icon", work_s=3)
    assert world.told("loaded")[-1].took_bytes == 5 * GIB


def test_a_load_is_not_measured_just_after_a_model_that_no_list_showed():
    world = use(one_card(), "ollama", "chat")
    world.release_s = 1
    world.servers["ollama"].load_s = 0.3
    world.servers["ollama"].jumps = True
    world.request("ollama", "chat", 0.3, keep_alive_s=0)
    world.request("ollama", "small", 0.01, keep_alive_s=0)
    use(world.run(0.4), "llama", "helper")
    assert set(measured(world, "llama").values()) <= {9}
