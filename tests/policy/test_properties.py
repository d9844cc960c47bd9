from hypothesis import given
from hypothesis import strategies as st

from tests.support.world import World
from vrammon.policy.masks import visible_devices
from vrammon.policy.pressure import measure
from vrammon.settings import Settings
from vrammon.values.hardware import Card, Host, Partition, Pool, Reading

NAMES = st.sampled_from(["a", "b", "c", "pinned-by-rule"])
STEPS = st.lists(
    st.tuples(
        st.one_of(
            st.tuples(st.just("load"), NAMES, st.floats(0.1, 12), st.booleans()),
            st.tuples(st.just("busy"), NAMES, st.sampled_from([True, False, None])),
            st.tuples(st.just("take"), st.floats(0, 24)),
        ),
        st.integers(1, 15),
    ),
    min_size=4,
    max_size=14,
)
WORLDS = st.builds(
    lambda apu, emergency, when, dry_run: CheckedWorld(
        **({"vram": None, "ram": 24} if apu else {}),
        drains=True,
        settings={
            "thresholds": {"emergency": {"above": "98%"} if emergency else None},
            "eviction": {"when": when, "dry_run": dry_run, "min_idle": "2s"},
            "models": [{"match": "pinned*", "pinned": True}],
        },
    ),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["contended", "always"]),
    st.booleans(),
)


class CheckedWorld(World):
    def __init__(self, **options):
        super().__init__(**options)
        self.victims = []

    def evict(self, victim, gpu):
        model, level, reading = self.models[victim.name], self.planner.watches[gpu].level, self.now
        super().evict(victim, gpu)
        self.victims.append((model, level, reading, self.planner.decide(gpu, self.now).victim))

    def play(self, steps):
        for (action, *details), seconds in steps:
            if action == "load":
                self.load(details[0], details[1], pinned=details[2])
            elif action == "take":
                self.take("game", details[0])
            elif details[0] in self.models:
                self.change(details[0], busy=details[1])
            self.run(seconds)
        return self


@given(WORLDS, STEPS)
def test_nothing_pinned_is_ever_chosen(world, steps):
    assert not [model for model, *_ in world.play(steps).victims if model.pinned or model.name.startswith("pinned")]


@given(WORLDS, STEPS)
def test_nothing_goes_below_critical_and_nothing_busy_below_emergency(world, steps):
    for model, level, *_ in world.play(steps).victims:
        assert level == "emergency" if model.busy else level in ("critical", "emergency")


@given(WORLDS, STEPS)
def test_there_are_never_two_victims_on_one_reading(world, steps):
    readings = [reading for *_, reading, second_victim in world.play(steps).victims if second_victim is None]
    assert len(set(readings)) == len(world.victims)


@given(WORLDS, STEPS)
def test_a_steady_world_stops_evicting(world, steps):
    settled = len(world.play(steps).run(100).evicted)
    assert len(world.run(100).evicted) == settled


BYTES = st.integers(0, 2**40)
POOLS = st.builds(Pool, st.none() | BYTES, st.none() | BYTES)
HOSTS = st.none() | st.builds(Host, total=st.integers(1, 2**40), available=BYTES, cma_free=BYTES)


@given(st.sampled_from(["amd", "nvidia"]), st.none() | st.booleans(), POOLS, POOLS, HOSTS)
def test_no_byte_count_is_below_zero_and_no_ratio_above_one(vendor, unified, vram, gtt, host):
    card = Card(id="0000:03:00.0", vendor=vendor, name="", unified=unified)
    gpu = measure(Reading(card=card, at=0, vram=vram, gtt=gtt), host, Settings())
    assert all(0 <= ratio <= 1 for ratio in (gpu.pressure, gpu.combined) if ratio is not None)
    assert gpu.available >= 0 if gpu.pressure is not None else gpu.cause and gpu.available is None


MASKS = st.text("0123,- GPUab\x00٣", max_size=12)


@given(st.dictionaries(st.sampled_from([f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA")]), MASKS))
def test_any_mask_gives_each_device_at_most_once(environment):
    cards = [
        Card(id=f"{vendor}{place}", vendor=vendor, name="", partitions=(Partition(place, f"GPU-ab{place}"),))
        for vendor in ("amd", "nvidia")
        for place in range(3)
    ]
    gpus = [device.gpu for device in visible_devices(cards, environment)]
    assert len(gpus) == len(set(gpus))
