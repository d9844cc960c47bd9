"""Holds the judgement benchmark to its targets. It is all simulation, and docs/judgement.md has the method."""

from tests.bench.rig import Row
from tests.judgement import scores
from tests.judgement.ranked_scenarios import RANKED_SCENARIOS
from tests.judgement.scenarios import SCENARIOS

# The most that each driver may score with ten seeds.
JUDGEMENT = {
    "default": {"disturbed": 32, "oom": 31, "cut": 13},
    "running_out": {"disturbed": 2, "oom": 28},
    "gate": {"disturbed": 2, "blocked": 4, "oom": 0, "cut": 0, "starved": 0},
}
RANKED_SEEDS = 5
LEAST_RESIDENT = 0.9  # The share of requests after a render that must find their warm model loaded.


def judgement():
    runs = scores.play(SCENARIOS, 10, ["none", *JUDGEMENT])
    for driver, limits in JUDGEMENT.items():
        row = scores.score([run for name in SCENARIOS for run in runs[name, driver]])
        for column, limit in limits.items():
            yield Row(f"Simulated judgement, {driver}: {column}", str(row[column]), str(limit), row[column] <= limit)
    yield _no_worse_with_gates("Simulated judgement", SCENARIOS, runs)


def priorities():
    runs = scores.play(RANKED_SCENARIOS, RANKED_SEEDS, ["none", "gate"])
    rows = scores.score_classes([run for name in RANKED_SCENARIOS for run in runs[name, "gate"]])
    for what, kind, column in (
        ("chats that wait too long", "high", "late"),
        ("batch requests refused", "low", "failed"),
    ):
        count = rows[kind][column]
        yield Row(f"Simulated priorities: {what}", f"{count} of {rows[kind]['requests']}", "0", count == 0)
    resident = rows["warm"]["resident"]
    asked = rows["warm"]["after_render"]
    is_met = resident >= LEAST_RESIDENT * asked > 0
    yield Row("Simulated priorities: warm after a render", f"{resident} of {asked}", f"{LEAST_RESIDENT:.0%}", is_met)
    yield _no_worse_with_gates("Simulated priorities", RANKED_SCENARIOS, runs)


def _no_worse_with_gates(title, scenarios, runs):
    worse = [name for name in scenarios if _is_worse(runs[name, "gate"], runs[name, "none"])]
    return Row(f"{title}: scenarios that fail or cut more with gates", ", ".join(worse) or "none", "none", not worse)


def _is_worse(gated, alone):
    return scores.failures(gated) > scores.failures(alone) or scores.score(gated)["cut"] > scores.score(alone)["cut"]
