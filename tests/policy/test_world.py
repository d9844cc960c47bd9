"""The simulated servers are as rude as the real ones. The requests go around the gates, so the policy has no part."""

import pytest

from tests.support.gated import household
from tests.support.machines import DGPU, DGPU2
from tests.support.world import World
from tests.support.world.llama import WITH_FIT
from vrammon.policy import events
from vrammon.values.demands import Pause, Refresh
from vrammon.values.models import Wanted
from vrammon.values.text import GIB


def unwatched(**options):
    world = household(**options)
    world.order(Pause(3600))
    return world


def send(world, server, name, work_s=1.0, **more):
    return world.request(server, name, work_s, direct=True, **more)


def listed(world, server):
    return {model.name: model for model in world.servers[server].listing(Wanted()).models}


def outcomes(world):
    return [(attempt.model, attempt.outcome) for attempt in world.attempts]


@pytest.mark.parametrize(("jumps", "free"), [(False, 24 - 14 * 0.4), (True, 24)])
def test_ollama_takes_memory_before_it_lists_a_model(jumps, free):
    world = unwatched()
    world.servers["ollama"].jumps = jumps
    send(world, "ollama", "chat")
    assert world.run(0.9).free() == pytest.approx(free)
    assert listed(world, "ollama") == {}
    assert listed(world.run(2), "ollama")["chat"].size == 14 * GIB


def test_ollama_swaps_its_own_models_and_spills_beside_those_of_others():
    world = unwatched()
    send(world, "ollama", "medium")
    send(world.run(5), "llama", "helper")
    send(world.run(5), "ollama", "chat")
    assert outcomes(world.run(5)) == [("medium", "whole"), ("helper", "whole"), ("chat", "spilled")]
    assert list(listed(world, "ollama")) == ["chat"]
    assert world.free() * 1024 == 457


def test_ollama_frees_the_old_copy_before_a_reload_once_its_answers_have_ended():
    world = unwatched()
    first = send(world, "ollama", "chat", 10)
    second = send(world.run(5), "ollama", "chat", options="num_ctx=16384")
    assert world.run(7.2).free() == 24
    assert world.run(5).free() == 9
    assert (first.outcome, second.outcome) == ("served", "served")


def test_memory_comes_back_late_after_a_keep_alive_of_zero():
    world = unwatched()
    world.release_s = 1
    send(world, "ollama", "chat", keep_alive_s=0)
    assert listed(world.run(3.5), "ollama") == {}
    assert world.scan() == ()
    assert world.free() == 10
    assert world.run(1).free() == 24


def test_a_hang_up_ends_ollamas_load_but_not_llamas():
    world = unwatched()
    tickets = [send(world, "ollama", "small"), send(world, "llama", "helper")]
    for ticket in tickets:
        world.run(0.5).give_up(ticket)
    assert outcomes(world.run(5)) == [("small", "abandoned"), ("helper", "whole")]


def test_ollama_takes_the_freest_card_and_llama_takes_both():
    world = unwatched(cards=2)
    world.take("game", 4)
    send(world, "ollama", "small")
    assert (world.run(5).free(DGPU), world.free(DGPU2)) == (20, 18)
    send(world, "llama", "coder")
    assert set(world.run(5).servers["llama"].models["coder"].held) == {DGPU, DGPU2}


def test_llama_lists_a_load_and_then_only_the_weights_and_an_unload_cuts():
    world = unwatched()
    ticket = send(world, "llama", "coder", 10)
    assert listed(world.run(1), "llama")["coder"].loading
    assert listed(world.run(2), "llama")["coder"].size < 12 * GIB
    world.servers["llama"].unload("coder")
    assert ticket.outcome == "cut"


@pytest.mark.parametrize(("traits", "outcome"), [({}, "failed"), (WITH_FIT, "spilled")])
def test_llama_fails_or_spills_without_room(traits, outcome):
    world = World()
    world.add_llama({"coder": 16}, **traits)
    world.take("game", 10)
    send(world, "llama", "coder")
    assert outcomes(world.run(5)) == [("coder", outcome)]


def test_comfyui_answers_at_once_and_runs_out_of_memory_at_a_peak():
    world = unwatched()
    jobs = [send(world, "comfyui", "render", 10) for _ in range(2)]
    assert world.run(0.1) and all(job.ended_at for job in jobs)
    assert world.run(8).free() == 6
    assert world.run(5).free() == 18
    assert listed(world, "comfyui")["comfyui"].size == 3 * GIB
    world.take("game", 10)
    assert world.run(10) and [job.outcome for job in jobs] == ["served", "failed"]


def test_late_lists_and_scans_show_an_earlier_moment():
    world = unwatched()
    world.scan_late_s = world.servers["ollama"].list_late_s = 1.5
    world.servers["ollama"].keep_alive_s = 6
    stale = set()
    step = world.daemon.policy.step

    def watch(event):
        is_gone = not world.servers["ollama"].models
        has_model = isinstance(event, events.ModelsListed) and event.server == "ollama" and event.listing.models
        has_process = isinstance(event, events.ProcessesScanned) and event.processes
        if is_gone and (has_model or has_process):
            stale.add(type(event))
        return step(event)

    world.daemon.policy.step = watch
    send(world, "ollama", "chat")
    world.run(8).ask(Refresh(patiently=True))  # The model goes a second later.
    world.run(5)
    assert stale == {events.ModelsListed, events.ProcessesScanned}
