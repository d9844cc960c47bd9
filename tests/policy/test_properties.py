"""What always holds, through the one door, under slow, failed and late answers, reloads and restarts."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tests.support.machines import DGPU2
from tests.support.world import World
from vrammon.policy import actions
from vrammon.values.text import GIB

MAX_WAIT_S = 40
NAMES = st.sampled_from(["a", "b", "c", "pinned-by-rule"])
MANNERS = st.sampled_from(
    [
        {},
        {"answer_s": 4.5, "leave_s": 4.5},
        {"leave_s": 7},
        {"answer_s": 10, "times_out": True, "leave_s": 12},
        {"error": "answered 500"},
        {"leave_s": None},
        {"return_s": 1.2},
        {"frees": False},
        {"list_s": 2.5},
    ]
)
LOAD = st.tuples(st.just("load"), NAMES, st.sampled_from([0.5, 3, 6, 9]), st.booleans())
TAKE = st.tuples(st.just("take"), st.integers(0, 48).map(lambda halves: halves / 2))
BUSY = st.tuples(st.just("busy"), NAMES, st.sampled_from([True, False, None]))
BEHAVE = st.tuples(st.just("behave"), MANNERS)
UPSET = st.tuples(st.sampled_from(["reload", "restart", "kill"]))
ROOM = st.tuples(st.just("room"), st.integers(1, 24))


def steps(*kinds, longest_s=15):
    beginning = st.lists(st.tuples(LOAD, st.just(3)), min_size=2, max_size=4)
    rest = st.lists(st.tuples(st.one_of(*kinds), st.integers(1, longest_s)), min_size=2, max_size=10)
    return st.tuples(beginning, rest).map(lambda parts: parts[0] + parts[1])


ANYTHING = steps(LOAD, TAKE, TAKE, BUSY, BEHAVE, UPSET, ROOM)
UNASKED = steps(LOAD, TAKE, TAKE, BUSY, BEHAVE, UPSET)
OPTIONS = st.fixed_dictionaries(
    {
        "apu": st.booleans(),
        "emergency": st.booleans(),
        "when": st.sampled_from(["contended", "always", "running_out"]),
    }
)
quickly = settings(max_examples=20)


class Story(World):
    """It keeps how things stood at each unload."""

    def __init__(self, apu=False, emergency=False, when="contended", **more):
        thresholds = {"emergency": {"above": "98%"} if emergency else None}
        eviction = {"when": when, "min_idle": "2s", "max_wait": MAX_WAIT_S, "restore_after": "5s"}
        rules = [{"match": "pinned*", "pinned": True}]
        memory = {"vram": None, "ram": 24, "reclaim": None} if apu else {}
        super().__init__(
            **memory,
            **{"drains": True} | more,
            settings={"thresholds": thresholds, "eviction": eviction, "models": rules},
        )
        self.victims, self.requests, self.largest, self.was_killed = [], [], Counter(), False

    def act(self, action):
        if isinstance(action, actions.Unload):
            self.victims.append((self.models.get(action.name), self.seen().level, self.now))
        super().act(action)

    def play(self, steps):
        for (action, *details), seconds in steps:
            getattr(self, f"on_{action}")(*details)
            self.run(seconds)
        return self

    def on_load(self, name, size, pinned):
        if name not in self.models and size <= self.free():
            self.load(name, size, pinned=pinned and name == "a")
            self.largest[name] = max(self.largest[name], size * GIB)

    def on_take(self, size):
        self.take("game", min(size, self.others.get((self.gpu, "game"), 0) + max(0, self.free())))

    def on_busy(self, name, busy):
        if name in self.models:
            self.change(name, busy=busy)

    def on_behave(self, manner):
        for name in ("answer_s", "leave_s", "times_out", "error", "return_s", "frees", "list_s"):
            setattr(self.server, name, manner.get(name, getattr(type(self.server), name)))

    def on_reload(self):
        self.server.traits = structs.replace(self.server.traits, name=f"renamed at {self.now}")
        self.configure()

    def on_restart(self):
        self.restart()

    def on_kill(self):
        self.restart(killed=True).was_killed = True

    def on_room(self, size):
        self.requests.append(self.make_room(size))


# 1. Bytes are credited to whoever moved them.


@quickly
@given(OPTIONS, ANYTHING)
def test_no_receipt_exceeds_what_its_model_held(options, steps):
    world = Story(**options).play(steps).run(20)
    assert all((each.freed_bytes or 0) <= world.largest[each.model] for each in world.receipts)


@quickly
@given(
    st.sampled_from(["contended", "running_out"]),
    st.lists(st.tuples(st.floats(0, 1.4), st.integers(1, 30)), max_size=8),
)
def test_what_a_model_takes_itself_is_no_contention_against_it(when, growth):
    world = Story(when=when, vram=12)
    world.load("model", 10.6, pid=7)
    world.show("model", 7)
    world.run(5)
    for extra, seconds in growth:
        world.extra["model"] = extra
        world.run(seconds)
    assert world.evicted == []


@quickly
@given(st.sampled_from(["contended", "always"]), steps(LOAD, TAKE, TAKE, ROOM))
def test_no_more_is_assumed_to_lie_in_the_page_pool_than_is_there(when, steps):
    world = Story(apu=True, when=when).play(steps).run(10)
    size = world.free() + 0.1
    assert not world.make_room(size, evict=False).granted and not world.run(5).tickets[len(world.tickets)].granted


# 2. An eviction ends on evidence.


@quickly
@given(OPTIONS, ANYTHING)
def test_each_unload_gets_one_receipt_and_only_a_model_that_stays_has_failed(options, steps):
    world = Story(**options).play(steps).run(60).restart()
    assert world.was_killed or Counter(name for name, _ in world.unloads) == Counter(
        each.model for each in world.receipts
    )


@quickly
@given(st.floats(0, 30), st.floats(0, 120), st.booleans(), st.booleans())
def test_a_model_that_goes_late_has_freed_its_memory(answer_s, leave_s, times_out, reload):
    world = Story()
    world.load("model", 9)
    world.server.answer_s, world.server.leave_s, world.server.times_out = answer_s, leave_s, times_out
    world.run(5).take("game", 14.5)
    world.run(4).on_reload() if reload else None
    assert [(each.outcome, each.freed_bytes) for each in world.run(130).receipts] == [("freed", 9 * GIB)]


# 3. A demand is bounded.


@quickly
@given(OPTIONS, ANYTHING)
def test_every_demand_ends_by_its_deadline_and_evicts_a_model_at_most_once(options, steps):
    for ticket in Story(**options).play(steps).run(MAX_WAIT_S + 2).requests:
        assert ticket.ended_at <= ticket.made_at + MAX_WAIT_S + 1
        unloads = Counter(line.split()[1] for line in ticket.progress if line.startswith("Unloading"))
        assert set(unloads.values()) <= {1}


@quickly
@given(st.lists(st.integers(1, 8), min_size=1, max_size=3), st.integers(1, 24), st.floats(0, 2.5))
def test_a_demand_takes_no_model_that_it_does_not_need(sizes, need, leave_s):
    world = World()
    world.server.leave_s = leave_s
    for name, size in enumerate(sizes):
        world.load(str(name), size)
    ticket = world.run(5).make_room(need)
    assert world.run(30).free() >= need and ticket.granted
    assert all(world.free() - sizes[int(name)] < need for name in world.evicted)


@quickly
@given(MANNERS, st.integers(5, 24))
def test_a_demand_delays_none_on_another_gpu_nor_one_that_needs_nothing(manner, need):
    world = Story(cards=2)
    world.load("model", 20)
    world.run(5).on_behave(manner)
    world.make_room(need)
    elsewhere, needless = world.run(0.5).make_room(8, gpus=[DGPU2]), world.launch(0)
    world.run(0.2)
    assert elsewhere.granted and needless.granted


# 4. No byte is granted twice.


@quickly
@given(
    st.lists(
        st.one_of(
            st.tuples(st.just("launch"), st.integers(1, 20)), st.tuples(st.just("take"), st.integers(0, 3)), UPSET
        ),
        max_size=12,
    )
)
def test_launches_that_have_yet_to_take_their_memory_are_never_granted_more_than_there_is(steps):
    world, launches = Story(), []
    world.take("game", 0.25)
    world.show("game", 9)
    for action, *details in steps:
        if action == "launch":
            launches.append((details[0], world.launch(details[0], pid=50 + len(launches))))
        else:
            getattr(world, f"on_{action}")(*(size + 0.25 for size in details))
        world.run(3)
    reserved = sum(size for size, ticket in launches if ticket.granted)
    assert reserved <= 24 and world.run(0).seen().reserved == reserved * GIB


# 5. In doubt, a model stays.


@quickly
@given(OPTIONS, ANYTHING)
def test_nothing_pinned_or_in_doubt_is_ever_chosen(options, steps):
    world = Story(**options)
    world.load("unchecked", 2, aliases_unknown="/api/tags answered 500")
    world.load("remote", 2, device="remote")
    for model, *_ in world.play(steps).victims:
        assert not model or not (model.pinned or model.name in ("pinned-by-rule", "unchecked", "remote"))


@quickly
@given(OPTIONS, ANYTHING)
def test_nothing_goes_while_a_counter_is_unknown(options, steps):
    world = Story(**options)
    world.blind = True
    assert world.play(steps).evicted == []


# 6. A restore does not bring the shortage back.


@quickly
@given(st.integers(2, 14), st.lists(st.tuples(st.one_of(TAKE, TAKE, UPSET), st.integers(1, 30)), max_size=8))
def test_a_restore_leaves_the_gpu_below_critical(size, steps):
    world, free_after = Story(needs_restore=True, one_model=True), []
    world.load("model", size)
    act = world.act

    def watch(action):
        act(action)
        free_after.extend([world.free()] * isinstance(action, actions.Restore))

    world.act = watch
    world.run(5).play(steps).on_take(0)
    assert "model" in world.run(120).models and all(free > 2.4 for free in free_after)


# 7. No decision rests on the wall clock.


@quickly
@given(OPTIONS, ANYTHING, st.sampled_from([-86400, 3600]))
def test_a_jump_of_the_wall_clock_changes_nothing(options, steps, jump_s):
    steady, jumping = Story(**options), Story(**options)
    jumping.after(8, lambda: setattr(jumping, "wall_clock_ahead_s", jump_s))
    assert steady.play(steps).unloads == jumping.play(steps).unloads


# Pressure alone.


@quickly
@given(OPTIONS.filter(lambda options: options["when"] != "running_out"), UNASKED)
def test_nothing_goes_below_critical_and_nothing_busy_below_emergency(options, steps):
    for model, level, _ in (
        Story(**options).play([step for step in steps if step[0] != ("behave", {"list_s": 2.5})]).victims
    ):
        assert level == "emergency" if model and model.busy else level in ("critical", "emergency")


@quickly
@given(OPTIONS, UNASKED)
def test_there_are_never_two_victims_on_one_reading(options, steps):
    times = [time for *_, time in Story(**options).play(steps).victims]
    assert len(set(times)) == len(times)


@quickly
@given(OPTIONS, steps(LOAD, TAKE, TAKE, BUSY, UPSET))
def test_a_steady_world_stops_evicting(options, steps):
    world = Story(**options).play(steps)
    settled = len(world.run(100).evicted)
    assert len(world.run(100).evicted) == settled
