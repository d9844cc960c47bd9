"""A thousand random requests against the running daemon, judged by the simulated machine."""

import asyncio
import os
import sys
from collections import Counter

from tests.bench.rig import Row, bench_machine, own_places
from tests.support.workload.clients import Workload

# The layout of each run, and whether processes are visible in it. The runs go on at the same time.
RUNS = (("one", True), ("one", False), ("assigned", True), ("shared", True), ("shared", False))
REQUESTS_IN_A_RUN = 200
FIRST_SEED = int(os.environ.get("WORKLOAD_SEED", 1))


def workload():
    scores = asyncio.run(_play_all())
    reached = sum((score.reached for score in scores), Counter())
    yield Row("Simulated workload", ", ".join(f"{count} {what}" for what, count in reached.items()))
    for kind in scores[0].faults:
        count = sum(len(score.faults[kind]) for score in scores)
        yield Row(f"Simulated workload: {kind}", str(count), "0", count == 0)


async def _play_all():
    return await asyncio.gather(*(_play(seed, *run) for seed, run in enumerate(RUNS, FIRST_SEED)))


async def _play(seed, layout, visible):
    with bench_machine() as (machine, product):
        workload = Workload(machine, product, seed=seed, layout=layout, visible=visible)
        score = await workload.play(REQUESTS_IN_A_RUN, own_places(product))
    for kind, faults in score.faults.items():
        for fault in faults:
            print(f"{seed=} {layout=} {visible=}, {kind}: {fault}", file=sys.stderr)
    return score
