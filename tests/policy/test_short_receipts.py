"""A receipt is short only when the model is shown to have freed far less than it held."""

import pytest

from tests.support.world import World
from vrammon.values.demands import UnloadDemand
from vrammon.values.messages import receipt_headline
from vrammon.values.text import GIB

MODEL_PID = 7
GAME_PID = 8


def with_model(size, *, is_visible=False):
    world = World()
    world.load("model", size, pid=MODEL_PID)
    if is_visible:
        world.show("model", MODEL_PID)
    return world.run(30)


def unload(world, *, meanwhile):
    """`meanwhile` says who takes how many GiB between the unload and the next reading."""
    world.server.leave_s = 1
    world.ask(UnloadDemand(("model",)))
    while "model" in world.server.models:
        world.run(0.001)
    for name, size in meanwhile.items():
        world.take(name, size)
    return world


def receipt_of(world):
    (receipt,) = world.run(30).receipts
    return receipt


def test_a_model_that_frees_a_sliver_is_short():
    receipt = receipt_of(unload(with_model(18), meanwhile={"what it left behind": 17.9}))

    assert (receipt.outcome, receipt.short) == ("freed", True)
    assert receipt_headline(receipt) == "freed 102 MiB of 18.0 GiB"
    assert receipt.message.endswith(", but that freed 102 MiB of 18.0 GiB")


def test_a_model_that_holds_half_of_its_listed_budget_is_not_short():
    world = with_model(9)
    world.change("model", size=18 * GIB)
    world.extra["model"] = -9

    receipt = receipt_of(unload(world.run(30), meanwhile={}))

    assert (receipt.expected_bytes, receipt.freed_bytes, receipt.short) == (18 * GIB, 9 * GIB, False)


@pytest.mark.parametrize("taken", [12, 18])
def test_what_a_game_is_seen_to_take_at_once_still_counts_as_freed(taken):
    world = with_model(18, is_visible=True)
    world.show("game", GAME_PID)

    receipt = receipt_of(unload(world, meanwhile={"game": taken}))

    assert (receipt.outcome, receipt.freed_bytes, receipt.short) == ("freed", 18 * GIB, False)
    assert receipt.message.startswith("Unloaded model (18.0 GiB) because")


@pytest.mark.parametrize(
    ("taken", "ending"), [(12, "of which 6.0 GiB showed as free"), (18, "but none of that showed as free")]
)
def test_a_model_whose_process_has_gone_is_not_short_when_an_unseen_game_takes_its_memory(taken, ending):
    receipt = receipt_of(unload(with_model(18, is_visible=True), meanwhile={"game": taken}))

    assert (receipt.freed_bytes, receipt.short) == ((18 - taken) * GIB, False)
    assert receipt.message.endswith(f"It gave up 18.0 GiB, {ending}")


def test_a_visible_games_growth_excuses_a_model_whose_process_cannot_be_seen():
    world = with_model(18)
    world.show("game", GAME_PID)

    receipt = receipt_of(unload(world, meanwhile={"game": 16}))

    assert (receipt.freed_bytes, receipt.short) == (2 * GIB, False)
    assert "freed at least 2.0 GiB" in receipt.message


def test_a_release_that_a_stop_interrupts_is_not_short():
    world = unload(with_model(18), meanwhile={"the counter's lag": 17})
    world.run(1).restart()

    assert not receipt_of(world).short
