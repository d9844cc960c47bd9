"""What always holds without gates, under slow, failed and late answers, reloads and restarts.

`test_household_properties.py` has what holds with them.
"""

from collections import Counter

import pytest

from tests.support.machines import DGPU, DGPU2
from tests.support.stories import assert_counted, assert_none, assert_reached, played, seeds
from tests.support.stories.crowding import MANNERS, MAX_WAIT_S, Crowding
from tests.support.world import World
from vrammon.policy import actions
from vrammon.values.text import GIB

# One worker runs them all, so that the stories are played once.
pytestmark = pytest.mark.xdist_group("stories")


@pytest.fixture
def stories():
    return played(Crowding)


def with_evictions(stories):
    """Returns a few of the stories in which a model went, to be played again in other circumstances."""
    chosen = [story for story in stories if story.unloads][: len(stories) // 6 + 1]
    assert_reached(len(chosen), 4, "an eviction")
    return chosen


# 1. Bytes are credited to whoever moved them.


def test_no_receipt_exceeds_what_its_model_held(stories):
    def faults(story):
        return [each for each in story.receipts if (each.freed_bytes or 0) > story.largest[each.model]]

    assert_none(stories, faults)
    assert_reached(sum(bool(each.freed_bytes) for story in stories for each in story.receipts), 20, "freed bytes")


@pytest.mark.parametrize("seed", seeds(4))
def test_a_receipt_leaves_out_what_a_game_frees_at_the_same_time(seed):
    world = Crowding(seed, apu=False, when="contended")
    world.load("model", 6, pid=7)
    world.show("model", 7)
    world.show("game", 9)
    world.server.leave_s = world.random.uniform(0.5, 2)
    world.run(5).take("game", 17.7)
    while not world.unloads and world.now < 1020:
        world.run(0.1)
    world.run(world.random.uniform(0, world.server.leave_s)).take("game", 5)
    assert [each.freed_bytes for each in world.run(10).receipts] == [6 * GIB]


@pytest.mark.parametrize("seed", seeds(4))
def test_what_a_model_takes_itself_is_no_contention_against_it(seed):
    world = Crowding(seed, apu=False, when=("contended", "running_out")[seed % 2])
    world.load("model", 20, pid=7)
    world.show("model", 7)
    world.run(5)
    for extra in [*(world.random.uniform(0, 3.4) for _ in range(4)), 3]:
        world.extra["model"] = extra
        world.run(world.random.randint(3, 8))
    assert world.seen().level == "critical"
    assert world.evicted == []


def test_no_more_is_assumed_to_lie_in_the_page_pool_than_is_there():
    weights = {"load": 1, "crowd": 2, "leave": 1, "ask_for_room": 1}
    stories = [Crowding(seed, apu=True).take_steps({"load": 1}, 3).take_steps(weights, 6) for seed in seeds(6)]

    def faults(story):
        ticket = story.run(10).make_room(story.free() + 0.1, evict=False)
        story.run(5)
        return ["more was granted than is free"] if ticket.granted else []

    assert_reached(sum(story.pooled > 0 for story in stories), 2, "pages in the pool")
    assert_none(stories, faults)


# 2. An eviction ends on evidence, with one receipt.


def test_each_unload_gets_one_receipt(stories):
    def faults(story):
        unloads = Counter(name for name, _ in story.unloads)
        receipts = Counter(each.model for each in story.restart().run(0).receipts)
        is_wrong = receipts - unloads or (unloads - receipts and not story.was_killed)
        return [f"unloads {unloads}, receipts {receipts}"] if is_wrong else []

    assert_none(stories, faults)
    assert_counted(stories, "an upset during an eviction", 2)
    outcomes = Counter(each.outcome for story in stories for each in story.receipts)
    assert_reached(outcomes["failed"] + outcomes["no_effect"], 3, "an eviction that did not work")


@pytest.mark.parametrize("seed", seeds(4))
def test_a_model_that_goes_late_has_freed_its_memory(seed):
    world = Crowding(seed, apu=False, when="contended")
    world.load("model", 9)
    world.server.answer_s = world.random.uniform(0, 30)
    world.server.leave_s = world.random.uniform(0, 120)
    world.server.times_out = seed % 2 == 1
    world.run(5).take("game", 14.5)
    world.run(4).configure()
    assert [(each.outcome, each.freed_bytes) for each in world.run(130).receipts] == [("freed", 9 * GIB)]


# 3. A demand is bounded.


def test_every_demand_ends_by_its_deadline_and_evicts_a_model_at_most_once(stories):
    def faults(story):
        for ticket in story.requests:
            if not ticket.ended_at or ticket.ended_at > ticket.made_at + MAX_WAIT_S + 1:
                yield f"request {ticket.number} ended at {ticket.ended_at}"
            unloads = Counter(line.split()[1] for line in ticket.progress if line.startswith("Unloading"))
            yield from (f"request {ticket.number} unloaded {name} again" for name in unloads if unloads[name] > 1)

    assert_none(stories, faults)
    assert_reached(sum(each.was_asked_for for story in stories for each in story.victims), 8, "an asked-for eviction")


@pytest.mark.parametrize("manner", [*MANNERS[1:7], {"return_s": 0.01}], ids=str)
def test_a_demand_is_bounded_however_its_victim_behaves(manner):
    world = Crowding(0, apu=False, when="contended")
    world.load("model", 20)
    world.run(5).step_behave(manner)
    ticket = world.make_room(10)
    assert world.run(MAX_WAIT_S + 1).evicted == ["model"]
    assert ticket.ended_at


def test_a_demand_takes_no_model_that_it_does_not_need():
    def play(seed):
        world = Crowding(seed, apu=False, when="contended")
        world.server.leave_s = world.random.uniform(0, 2.5)
        for name in "abcd":
            world.load(name, world.random.choice([1, 2, 4, 6]), last_used=world.random.uniform(900, 990))
            world.largest[name] = world.models[name].size
        world.need = world.random.randint(int(world.free()) + 1, 24)
        world.requests.append(world.run(5).make_room(world.need))
        return world.run(12)

    def faults(story):
        if not story.requests[0].granted or story.free() < story.need:
            yield "it got no room"
        yield from (name for name in story.evicted if story.free() - story.largest[name] / GIB >= story.need)

    stories = [play(seed) for seed in seeds(20)]
    assert_none(stories, faults)
    assert_reached(sum(1 < len(story.evicted) < 4 for story in stories), 4, "a choice of several victims")


@pytest.mark.parametrize("manner", MANNERS, ids=str)
def test_a_demand_delays_none_on_another_gpu_nor_one_that_needs_nothing(manner):
    world = World(cards=2, gpus=(DGPU,))
    world.load("model", 20)
    vars(world.run(15).server).update(manner)
    first = world.make_room(20)
    elsewhere = world.run(0.05).make_room(8, gpus=[DGPU2])
    needless = world.launch(0)
    world.run(0.6)
    assert elsewhere.granted
    assert needless.granted
    assert world.run(10).evicted == ["model"] and first.progress


# 4. No byte is granted twice.


def test_launches_that_have_yet_to_take_their_memory_are_never_granted_more_than_there_is():
    def play(seed):
        world = Crowding(seed, apu=False)
        world.launches = {}
        world.show("game", 9)
        for pid in range(50, 56):
            world.take("game", world.random.randint(0, 3) + 0.25)
            size = world.random.randint(1, 12)
            world.launches[world.run(2).launch(size, pid)] = size
            world.run(1).take_steps({"upset": 1}, world.random.randint(0, 1))
        return world

    def faults(story):
        granted = sum(size for ticket, size in story.launches.items() if ticket.granted)
        if granted > 24 or story.seen().reserved != granted * GIB:
            yield f"{granted} GiB were granted, and {story.seen().reserved / GIB} are reserved"

    stories = [play(seed) for seed in seeds(6)]
    assert_none(stories, faults)
    assert_reached(sum(not ticket.granted for story in stories for ticket in story.launches), 6, "a refused launch")


# 5. In doubt, a model stays.


def test_nothing_pinned_or_in_doubt_is_ever_chosen(stories):
    def faults(story):
        models = (victim.model for victim in story.victims if victim.model)
        return [each.name for each in models if each.pinned or each.name in ("pinned-by-rule", "unchecked", "remote")]

    assert_none(stories, faults)
    assert_counted(stories, "an eviction beside a pinned model", 10)
    assert_counted(stories, "an eviction beside a doubtful model", 5)


def test_nothing_goes_while_a_counter_is_unknown(stories):
    def faults(story):
        blind = Crowding(story.seed)
        blind.blind = True
        return blind.play().evicted

    assert_none(with_evictions(stories), faults)


# 6. A restore does not bring the shortage back.


class Restoring(Crowding):
    def play(self):
        self.free_after_restores = []
        self.load("model", self.random.randint(4, 14))
        self.run(5).take_steps({"crowd": 1}, 2)
        for _ in range(5):  # The game gives back a part of its memory, which may or may not be enough.
            self.take("game", min(self.free() + self.others[self.gpu, "game"], self.random.uniform(4, 22)))
            if "model" not in self.models and self.free() < self.server.asleep.size / GIB + 2.4:
                self.reached["too little room for a restore"] += 1
            self.run(10).take_steps({"upset": 1}, self.random.randint(0, 1))
        self.step_leave()
        return self.run(120)

    def act(self, action):
        super().act(action)
        if isinstance(action, actions.Restore):
            self.free_after_restores.append(self.free())


def test_a_restore_leaves_the_gpu_below_critical():
    def faults(story):
        yield from (f"a restore left {free:.1f} GiB" for free in story.free_after_restores if free <= 2.4)
        if "model" not in story.models:
            yield "the model was never restored"

    stories = [Restoring(seed, apu=False, needs_restore=True, one_model=True).play() for seed in seeds(6)]
    assert_none(stories, faults)
    assert_reached(sum(len(story.restored) for story in stories), 4, "a restore")
    assert_counted(stories, "too little room for a restore", 4)


# 7. No decision rests on the wall clock.


def test_a_jump_of_the_wall_clock_changes_nothing(stories):
    def faults(story):
        jumping = Crowding(story.seed)
        for at_s, ahead_s in ((4, 3600), (20, -86400), (40, 86400)):
            jumping.after(at_s, lambda ahead_s=ahead_s: setattr(jumping, "wall_clock_ahead_s", ahead_s))
        return [] if jumping.play().unloads == story.unloads else [jumping.unloads, story.unloads]

    assert_none(with_evictions(stories), faults)


# Pressure alone.


def test_unasked_nothing_goes_below_critical_and_nothing_busy_below_emergency(stories):
    def faults(story):
        for victim in story.victims:
            is_busy = victim.is_known and victim.model and victim.model.busy
            levels = ("emergency",) if is_busy else ("critical", "emergency")
            if not victim.was_asked_for and victim.level not in levels and (is_busy or story.when != "running_out"):
                yield victim

    assert_none(stories, faults)
    assert_counted(stories, "an eviction beside a busy model", 3)


def test_pressure_never_takes_two_victims_on_one_reading(stories):
    def faults(story):
        times = Counter(victim.at for victim in story.victims if not victim.was_asked_for)
        return [f"two victims at {at}" for at in times if times[at] > 1]

    assert_none(stories, faults)
    repeated = sum(sum(not victim.was_asked_for for victim in story.victims) > 1 for story in stories)
    assert_reached(repeated, 4, "several evictions under pressure")


def test_a_steady_world_stops_evicting():
    def faults(story):
        settled = len(story.evicted)
        return story.run(100).evicted[settled:]

    weights = {"load": 2, "crowd": 3, "use": 1, "upset": 1}
    stories = [Crowding(seed).play(weights).run(30) for seed in seeds(4)]
    assert_reached(sum(len(story.evicted) for story in stories), 4, "an eviction")
    assert_none(stories, faults)
