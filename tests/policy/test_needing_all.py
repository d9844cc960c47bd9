"""`exec --need all` and `make-room all` clear one GPU."""

from tests.support.gated import household
from tests.support.machines import DGPU, DGPU2
from tests.support.world import World
from vrammon.values.text import GIB


def test_it_waits_for_a_running_answer_and_then_takes_the_whole_gpu():
    world = household()
    chat = world.request("ollama", "chat", 8)
    world.request("ollama", "small")
    game = world.run(5).launch(0, everything=True, hold=True)
    world.run(10)

    assert chat.outcome == "served"
    assert game.granted
    assert game.ended_at >= chat.ended_at
    assert world.free() == 24
    assert world.seen().reserved == 24 * GIB


def test_with_hold_a_request_waits_until_the_command_ends():
    world = household()
    game = world.launch(0, everything=True, hold=True)
    world.run(1).take("game", 4)
    small = world.run(130).request("ollama", "small")

    assert world.run(5) and not small.forwarded_at
    world.end(game)
    assert world.run(5) and small.outcome == "served"


def test_of_two_gpus_it_clears_only_the_one_that_gives_most():
    world = World(cards=2, settings={"models": [{"match": "pinned", "pinned": True}]})
    for gpu, sizes in ((DGPU, {"pinned": 4, "spared": 2}), (DGPU2, {"large": 18, "tiny": 0.3})):
        world.add_server(gpu, gpus=(gpu,))
        for name, size in sizes.items():
            world.load(name, size, server=gpu, on=[gpu])

    ticket = world.run(3).make_room(0, [DGPU, DGPU2], everything=True)
    world.run(10)

    assert [grant.device.gpu for grant in ticket.answer.grants] == [DGPU2]
    assert sorted(world.evicted) == ["large", "tiny"]


def test_a_second_command_that_needs_all_is_refused_or_queued_while_the_first_holds_the_gpu():
    world = household()
    first = world.launch(0, everything=True, hold=True)
    world.run(1)
    impatient = world.launch(0, pid=51, everything=True)
    patient = world.launch(0, pid=52, everything=True, wait_s=600)
    world.run(5)

    assert "job50" in impatient.refusal
    assert not patient.answer
    world.end(first)
    assert world.run(3) and patient.granted
