"""`make bench`: what vrammon costs, on simulated machines. Name some of the groups to run only those."""

import compileall
import platform
import sys

from rich.console import Console
from rich.table import Table

from tests.bench import gate, growth, idle, judgement, services, speed, workload
from tests.support.product import REPOSITORY

GROUPS = {
    "latency": speed.latency,
    "idle": idle.idle_cost,
    "scrape": speed.scrape,
    "memory": speed.memory,
    "count": speed.count,
    "gate": gate.gate,
    "services": services.services,
    "rules": growth.rules,
    "scale": growth.scale,
    "soak": growth.soak,
    "judgement": judgement.judgement,
    "priorities": judgement.priorities,
    "workload": workload.workload,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(GROUPS)
    if not set(names) <= GROUPS.keys():
        sys.exit(f"The groups are: {' '.join(GROUPS)}")
    compileall.compile_dir(REPOSITORY / "vrammon", quiet=1)  # as an install does
    table = Table("What", "Measured", "Target", "", title=f"Simulated machines, Python {platform.python_version()}")
    for name in names:
        for row in GROUPS[name]():
            print(f"{row.what}: {row.measured}", file=sys.stderr)
            table.add_row(row.what, row.measured, row.target, {True: "met", False: "MISSED", None: ""}[row.met])
    Console(width=130).print(table)
