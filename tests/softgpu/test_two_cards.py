"""With two cards and no `gpus`, room is made where each real server loads."""

import pytest

from tests.softgpu.home import Home, whole
from tests.support.waiting import eventually

pytestmark = pytest.mark.servers
CONTEXT = ("--ctx-size", 4096)


def test_nothing_is_evicted_while_the_server_would_take_a_free_card(softgpu):
    home = Home(softgpu(4608, 4608), *CONTEXT)
    home.load("ollama", "quick-3g")
    assert home.load("ollama", "quick-2g").summary == whole()
    home.unload("ollama", "quick-2g")

    assert home.load("llama", "quick-2g").summary == whole()


def test_each_card_has_its_reserve_also_after_a_restart(softgpu):
    home = Home(softgpu(4096, 4096, visible=False), "--ctx-size", 8192)
    home.load("ollama", "quick-3g")
    # 5 GiB are free in all, and the model takes 4, but llama.cpp keeps 1 GiB on each card.
    assert home.load("llama", "quick-2g").summary == whole("quick-3g")

    home.restart_daemon()
    eventually(home.models)

    assert home.load("ollama", "quick-3g").summary == whole("quick-2g")


@pytest.mark.parametrize(("server", "visible"), [("llama", False), ("ollama", True)])
def test_a_server_that_sees_only_one_card_is_learnt_for_good(softgpu, server, visible):
    machine = softgpu(5120, 5120, visible=visible)
    only_first = {"ROCR_VISIBLE_DEVICES": "0"}
    home = Home(machine, *CONTEXT, llama=only_first, ollama=only_first)
    other = "llama" if server == "ollama" else "ollama"
    home.load(other, "quick-2g")

    assert home.load(server, "quick-3g").summary == ("spilled", "spilled", [])
    assert home.load(server, "quick-3g").summary[:2] == ("whole", "whole")
    home.unload(server, "quick-3g")
    home.restart_daemon()
    home.load(other, "quick-2g")
    assert home.load(server, "quick-3g").summary == whole("quick-2g")
