"""What services cost: the time that a gate adds to a start, and the CPU time of watching stopped ones.

The services and their `systemctl` and `podman` commands are simulated. The real commands would cost more, so the
commands that run at idle are counted too.
"""

import os
import statistics
import time
from contextlib import contextmanager

from tests.bench.idle import WARM_UP_S, WINDOW_S
from tests.bench.rig import Row, bench_machine, cpu_seconds, own_places
from tests.support.machines import Card
from tests.support.product import http
from tests.support.standins.service import Managers
from tests.support.waiting import eventually

STARTS = 10
OWN_START_S = 1.0
MOST_ADDED_S = 0.3
STOPPED_SERVICES = 10
MOST_IDLE_PERCENT = 0.25


def services():
    added_s = _added_to_starts()
    measured = f"median {1000 * statistics.median(added_s):.0f} ms, most {1000 * max(added_s):.0f} ms"
    target = f"{1000 * MOST_ADDED_S:.0f} ms"
    yield Row("Added by a gate to a service's own start", measured, target, max(added_s) < MOST_ADDED_S)

    percent, commands = _idle_cost()
    what = f"{STOPPED_SERVICES} stopped services"
    yield Row(f"Idle CPU, {what}", f"{percent:.3f}% of a core", f"{MOST_IDLE_PERCENT}%", percent < MOST_IDLE_PERCENT)
    yield Row(f"Commands run at idle, {what}", str(commands), "0", commands == 0)


def _added_to_starts():
    """Returns, for each start, how much longer the first request took than the service took to load."""
    with _managed_machine() as (card, managers, product, start_daemon):
        service = managers.add("tts", "podman", card, gib=4)
        daemon = start_daemon([service])
        gate = daemon.status()["servers"][0]["gate"]
        added_s = []
        for number in range(STARTS):
            # Loads of slightly different lengths end at different moments between two probes.
            service.load_s = OWN_START_S + number * 0.013
            began = time.monotonic()
            assert http(f"{gate}/v1/audio/speech", {})[0] == 200
            added_s.append(time.monotonic() - began - service.load_s)
            eventually(lambda: product.run("unload", "tts").returncode == 0)
        assert service.starts == STARTS
        return added_s


def _idle_cost():
    """Returns the daemon's share of a core in percent, and the number of commands that it ran meanwhile."""
    with _managed_machine() as (_, managers, _, start_daemon):
        units = [managers.add(f"unit{number}.service") for number in range(STOPPED_SERVICES // 2)]
        containers = [managers.add(f"container{number}", "podman") for number in range(STOPPED_SERVICES // 2)]
        daemon = start_daemon([*units, *containers])
        time.sleep(WARM_UP_S)
        cpu_before = cpu_seconds(daemon.process.pid)
        commands_before = len(managers.commands)
        time.sleep(WINDOW_S)
        percent = 100 * (cpu_seconds(daemon.process.pid) - cpu_before) / WINDOW_S
        assert all(server["up"] for server in daemon.status()["servers"])
        return percent, len(managers.commands) - commands_before


@contextmanager
def _managed_machine():
    with bench_machine() as (machine, product), Managers(product.folder) as managers:

        def start_daemon(services):
            daemon = product.start(
                own_places(product) | {"servers": [service.entry(gate="127.0.0.1:0") for service in services]},
                PATH=f"{product.folder / 'bin'}:{os.environ['PATH']}",
                XDG_RUNTIME_DIR=str(product.folder / "run"),
            )
            eventually(lambda: all(server["up"] for server in daemon.status()["servers"]))
            return daemon

        yield Card(machine), managers, product, start_daemon
