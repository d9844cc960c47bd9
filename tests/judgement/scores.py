"""Scores eviction policies on simulated GPUs. The manual's page on judgement explains the columns."""

import argparse
import json
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from typing import NamedTuple

from tests.judgement import classes, spec
from tests.judgement.driver import Driver, Machine
from tests.judgement.lemonade import Lemonade
from tests.judgement.product import Product
from tests.judgement.ranked_scenarios import RANKED_SCENARIOS
from tests.judgement.scenarios import SCENARIOS
from tests.judgement.spec import TICK_S, Recipe, Scenario, dice
from tests.judgement.world import World

Row = dict[str, float]
Factory = Callable[[Machine], Driver]

DRIVERS: dict[str, Factory] = {
    "none": Driver,
    "lemonade": Lemonade,
    "default": partial(Product, when="contended"),
    "running_out": partial(Product, when="running_out"),
    "gate": partial(Product, when="running_out", gated=True),
    "unranked": partial(Product, when="running_out", gated=True, ranked=False),
}
USUAL_DRIVERS = ("none", "lemonade", "default", "running_out", "gate")
RANKED_DRIVERS = ("none", "unranked", "gate")


class Result(NamedTuple):
    tally: Counter[str]
    waits: list[float]
    requests: list[classes.Request]


Run = tuple[bool, Result]  # whether it is calm, and how it went


def play_one(name: str, seed: int, scenario: Scenario, drivers: Sequence[str]) -> list[Run]:
    alone = World(scenario, (name, seed)).run(Driver).tally
    calm = not (alone["oom"] or alone["short"] or alone["spill_ticks"])
    worlds = (World(scenario, (name, seed)).run(DRIVERS[driver]) for driver in drivers)
    return [(calm, Result(world.tally, world.waits, classes.requests_of(world))) for world in worlds]


def play(recipes: Mapping[str, Recipe], seeds: int, drivers: Sequence[str]) -> dict[tuple[str, str], list[Run]]:
    runs: dict[tuple[str, str], list[Run]] = {}
    with ProcessPoolExecutor() as cores:
        games = [
            (name, cores.submit(play_one, name, seed, recipe(dice(name, seed)), drivers))
            for name, recipe in recipes.items()
            for seed in range(seeds)
        ]
        for name, game in games:
            for driver, run in zip(drivers, game.result(), strict=True):
                runs.setdefault((name, driver), []).append(run)
    return runs


def score(runs: Sequence[Run]) -> Row:
    total = sum((world.tally for _, world in runs), Counter[str]())
    calm = [world.tally for is_calm, world in runs if is_calm]
    return {
        "runs": len(runs),
        "calm": len(calm),
        "disturbed": sum(bool(tally["evictions"] or tally["held"]) for tally in calm),
        "needless": sum(tally["evictions"] for tally in calm),
        "blocked": sum(bool(world.tally["short_idle"]) for _, world in runs),
        "avoidable": total["short_idle"],
        "short": total["short"],
        "oom": sum(bool(world.tally["oom"]) for _, world in runs),
        "spill_s": round(total["spill_ticks"] * TICK_S),
        "served": total["served"],
        "refused": total["refused"],
        "cut": total["cut"],
        "failed": failures(runs),
        "reloads": total["reloads"],
        "starved": total["starved"],
        "delay_s": round(total["delay_ms"] / 1000 / max(1, total["served"]), 1),
        "worst_s": round(max(wait for _, world in runs for wait in (0, *world.waits))),
    }


def failures(runs: Sequence[Run]) -> int:
    """Counts the requests whose load was refused, that were cut, that got 503, or whose client gave up."""
    return sum(world.tally[outcome] for _, world in runs for outcome in ("refused", "cut", "turned_away", "given_up"))


def score_classes(runs: Sequence[Run]) -> dict[str, Row]:
    return classes.score([request for _, world in runs for request in world.requests])


def table(rows: Mapping[str, Row]) -> str:
    columns = list(next(iter(rows.values())))
    lines = [["", *columns], *([name, *(f"{row[column]:g}" for column in columns)] for name, row in rows.items())]
    first, *widths = (max(map(len, cells)) for cells in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drivers", nargs="+", choices=DRIVERS, metavar="NAME", help="%(choices)s")
    parser.add_argument("--ranked", action="store_true", help="run the scenarios with priorities and timeouts")
    parser.add_argument("--classes", action="store_true", help="one row for each class of request")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--scenarios", metavar="FILE", help="use this file's scenarios in place of the public ones")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="scenarios to run")
    parser.add_argument("--each", action="store_true", help="one row for each scenario and driver")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    sys.modules["spec"] = spec  # a file of scenarios may say `from spec import ...`
    recipes = RANKED_SCENARIOS if args.ranked else SCENARIOS
    if args.scenarios:
        recipes = runpy.run_path(args.scenarios)["SCENARIOS"]
    drivers = args.drivers or (RANKED_DRIVERS if args.ranked else USUAL_DRIVERS)
    recipes = {name: recipe for name, recipe in recipes.items() if any(fnmatch(name, glob) for glob in args.only)}
    if not recipes or args.seeds < 1:
        parser.error("nothing to run")
    groups: dict[str, list[Run]] = {}
    for (scenario, driver), runs in play(recipes, args.seeds, drivers).items():
        groups.setdefault(f"{scenario} {driver}" if args.each else driver, []).extend(runs)
    rows = {name: score(runs) for name, runs in groups.items()}
    if args.classes:
        rows = {f"{name} {each}": row for name, runs in groups.items() for each, row in score_classes(runs).items()}
    print(json.dumps(rows, indent=2) if args.json else table(rows))
