from vrammon.policy.promises import Lease, Promises
from vrammon.values.hardware import Card, Held, Measure, Process
from vrammon.values.saved import Command

CARD, COMMAND = Card(id="gpu", vendor="amd", name=""), Command(50, 1)


def promised(size):
    promises = Promises()
    promises.see_gpus([Measure(card=CARD, at=0, used=0)])
    promises.add(Lease(COMMAND, 0, promised={"gpu": size}))
    return promises


def test_a_promise_lapses_after_two_minutes_but_its_command_is_still_known():
    promises = promised(10)
    promises.keep([COMMAND], 121)
    assert (promises.outstanding("gpu", 119), promises.outstanding("gpu", 121), bool(promises)) == (10, 0, True)


def test_a_promise_ends_with_its_command():
    promises = promised(10)
    promises.keep([], 1)
    assert (promises.outstanding("gpu", 1), bool(promises)) == (0, False)


def test_growth_uses_up_a_promise():
    promises = promised(10)
    promises.see_gpus([Measure(card=CARD, at=0, used=7)])
    assert promises.outstanding("gpu", 1) == 3


def test_the_commands_own_memory_overrules_growth_that_was_anothers():
    promises, gpu = promised(10), Measure(card=CARD, at=0, used=7)
    promises.see_gpus([gpu])
    promises.see_processes([Process(pid=51, name="", ancestors=(50,), held={"gpu": Held(2)})], {"gpu": gpu})
    assert promises.outstanding("gpu", 1) == 8
