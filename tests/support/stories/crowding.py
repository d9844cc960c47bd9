"""A story without gates: a game crowds the models of one server, whose answers are slow, late or wrong."""

import random
from collections import Counter
from dataclasses import dataclass

from msgspec import structs

from tests.support.world import World
from vrammon.policy import actions
from vrammon.values.models import Listed
from vrammon.values.text import GIB

MAX_WAIT_S = 40
NAMES = ("a", "b", "c", "pinned-by-rule")
MANNERS = (
    {},
    {"answer_s": 4.5, "leave_s": 4.5},
    {"leave_s": 7},
    {"answer_s": 10, "times_out": True, "leave_s": 12},
    {"error": "answered 500"},
    {"leave_s": None},
    {"return_s": 1.2},
    {"frees": False},
    {"list_s": 2.5},
    {"list_late_s": 0.4},
)
STEPS = 12
# How often each step is taken.
STEP_WEIGHTS = {"load": 4, "crowd": 5, "leave": 2, "use": 3, "behave": 2, "ask_for_room": 2, "upset": 2}


@dataclass
class Victim:
    """How things stood when the policy asked for an unload."""

    model: Listed | None  # None if it had gone already.
    level: str
    at: float
    was_asked_for: bool  # A request for room was open.
    is_known: bool  # The policy can have seen the model as it was.


class Crowding(World):
    usual_count = 40

    def __init__(self, seed, *, apu=None, when=None, **traits):
        self.seed = seed
        self.random = random.Random(f"crowding {seed}")
        self.when = when or self.random.choice(["contended", "always", "running_out"])
        if apu is None:
            apu = self.random.random() < 0.3
        settings = {
            "thresholds": {"emergency": self.random.choice([None, {"above": "98%"}])},
            "eviction": {"when": self.when, "min_idle": "2s", "max_wait": MAX_WAIT_S, "restore_after": "5s"},
            "models": [{"match": "pinned*", "pinned": True}],
        }
        memory = {"vram": None, "ram": 24, "reclaim": None} if apu else {}
        super().__init__(settings=settings, **memory, **{"drains": True} | traits)
        self.reached = Counter()
        self.victims = []
        self.requests = []
        self.largest = Counter()  # The most bytes that each model has held.
        self.was_killed = False
        self._changed_at = {}

    def play(self, weights=STEP_WEIGHTS):
        if self.random.random() < 0.3:
            self.load("unchecked", 2, aliases_unknown="/api/tags answered 500")
            self.load("remote", 2, device="remote")
        for _ in range(3):
            self.step_load()
        self.run(3)
        self.take_steps(weights, STEPS)
        return self.run(MAX_WAIT_S + 2)

    def take_steps(self, weights, count):
        for step in self.random.choices(list(weights), list(weights.values()), k=count):
            getattr(self, f"step_{step}")()
            self.run(self.random.choice([1, 2, 4, 8]))
        return self

    def step_load(self):
        name = self.random.choice(NAMES)
        size = self.random.choice([0.5, 3, 6, 9])
        if name not in self.models and size <= self.free():
            self.load(name, size, pinned=name == "a" and self.random.random() < 0.3)
            self.largest[name] = max(self.largest[name], size * GIB)

    def step_crowd(self):
        """The game takes nearly all that is free."""
        held = self.others.get((self.gpu, "game"), 0)
        self.take("game", max(held, held + self.free() - self.random.choice([0.2, 1, 2, 4])))

    def step_leave(self):
        self.take("game", 0)

    def step_use(self):
        if self.models:
            name = self.random.choice(list(self.models))
            self.change(name, busy=self.random.choice([True, True, False, None]))
            self._changed_at[name] = self.now

    def step_behave(self, manner=None):
        if manner is None:
            manner = self.random.choice(MANNERS)
        for name in {name for each in MANNERS for name in each}:
            setattr(self.server, name, manner.get(name, getattr(type(self.server), name)))

    def step_ask_for_room(self):
        self.requests.append(self.make_room(min(24, max(0, self.free()) + self.random.choice([0, 2, 5, 12]))))

    def step_upset(self):
        upset = self.random.choice(["reload", "restart", "kill"])
        if len(self.unloads) > len(self.receipts):
            self.reached["an upset during an eviction"] += 1
        if upset == "reload":
            self.server.traits = structs.replace(self.server.traits, name=f"renamed at {self.now}")
            self.configure()
        else:
            self.was_killed = self.was_killed or upset == "kill"
            self.restart(killed=upset == "kill")

    def act(self, action):
        if isinstance(action, actions.Unload):
            lateness_s = self.server.list_s + self.server.list_late_s
            victim = Victim(
                model=self.models.get(action.name),
                level=self.seen().level,
                at=self.now,
                was_asked_for=any(not ticket.ended_at for ticket in self.requests),
                is_known=self.now - self._changed_at.get(action.name, 0) > lateness_s + 0.5,
            )
            self.victims.append(victim)
            self._count_bystanders(action.name)
        super().act(action)

    def _count_bystanders(self, victim_name):
        for model in self.models.values():
            if model.pinned or model.name == "pinned-by-rule":
                self.reached["an eviction beside a pinned model"] += 1
            elif model.aliases_unknown:
                self.reached["an eviction beside a doubtful model"] += 1
            elif model.busy and model.name != victim_name:
                self.reached["an eviction beside a busy model"] += 1
