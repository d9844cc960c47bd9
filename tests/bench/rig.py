import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.machines import add_discrete
from tests.support.product import Product
from vrammon.simulation.machine import SimulatedMachine
from vrammon.values.text import GIB, MIB


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""
    met: bool | None = None


@contextmanager
def bench_machine():
    """A simulated machine and the installed command, with a socket and state of their own."""
    with tempfile.TemporaryDirectory(prefix="vm-") as name:
        folder = Path(name)
        machine = SimulatedMachine(folder / "root")
        with Product(folder, machine.root) as product:
            product.configure(own_places(product))
            yield machine, product


def own_places(product):
    return {"state_dir": str(product.folder), "control_socket": str(product.folder / "control.sock")}


def add_cards(machine, count):
    """Each is half full, and has one holder."""
    gpus = [f"0000:{bus:02x}:00.0" for bus in range(1, count + 1)]
    for place, gpu in enumerate(gpus):
        add_discrete(machine, gpu, used=12)
        machine.add_process(1000 + place, "trainer", {gpu: (12 * GIB, 0)})
    return gpus


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives


def resident_mib(pid, field="VmRSS"):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024 / MIB
