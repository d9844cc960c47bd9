"""CPU time while nothing happens. Every daemon, and earlyoom, is measured over the same two minutes."""

import shutil
import subprocess
import time
from contextlib import ExitStack

from tests.bench.rig import Row, bench_machine, cpu_seconds, own_places
from tests.support.machines import Card
from tests.support.standins import ComfyUi, LlamaCpp, Ollama, StandIns

WARM_UP_S, WINDOW_S = 20, 120
PROCESSES = 2000


def idle_cost():
    with ExitStack() as stack:
        standins = stack.enter_context(StandIns())
        for _ in range(PROCESSES):
            _run_until_closed(stack, ["sleep", "600"])

        def daemon(used_gib, *, servers=(), real_processes=False):
            machine, product = stack.enter_context(bench_machine())
            card, settings = Card(machine), own_places(product)
            card.hold("other", used_gib)
            for kind in servers:
                server = standins.start(kind, card)
                server.load("model", 1.25, expires_at="2300-01-01T00:00:00Z")
                settings.setdefault("servers", []).append(server.entry())
            if real_processes:
                shutil.rmtree(machine.root / "proc")
                machine.link("proc", "/proc")
            return product.start(settings).process.pid

        pids = {
            "idle": daemon(2),
            "server": daemon(2, servers=(Ollama, LlamaCpp, ComfyUi)),
            "fastest": daemon(0.79 * 24),
            "crowded": daemon(2, real_processes=True),
        }
        if shutil.which("earlyoom"):
            pids["earlyoom"] = _run_until_closed(stack, ["earlyoom", "--dryrun"]).pid
        time.sleep(WARM_UP_S)
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(WINDOW_S)
        share = {name: 100 * (cpu_seconds(pid) - before[name]) / WINDOW_S for name, pid in pids.items()}

    def row(what, percent, target):
        return Row(what, f"{percent:.3f}% of a core", f"{target}%", percent <= target)

    yield row("Idle CPU, one GPU", share["idle"], 0.2)
    yield row("Idle CPU, with three servers listed", share["server"], 0.2)
    yield Row("earlyoom --dryrun", f"{share['earlyoom']:.3f}% of a core" if "earlyoom" in share else "not installed")
    yield row(f"Added by {PROCESSES:,} real processes", share["crowded"] - share["idle"], 0.1)
    yield row("CPU at the fastest poll, one GPU", share["fastest"], 1.2)


def _run_until_closed(stack, argv):
    process = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process
