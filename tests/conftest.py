import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.machines import Card
from tests.support.product import Product
from tests.support.standins import StandIns
from vrammon.simulation.machine import SimulatedMachine

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # each worker holds every test, and looking through them for garbage is slow
# A run in the background starts with SIGINT ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.adapters", "tests.support.real_servers", "tests.softgpu.fixtures"]

# Files whose tests mostly wait go first, and those that only compute go last, so that no core idles at the end.
ORDER = ("slow_start", "taking_turns", "workload", "properties", "gpu/", "faults", "prometheus", "", "tests/policy")


# These files are left out of `make test`, under the marker that selects them for another target.
SLOW = {
    "servers": ("test_real_servers", "softgpu/test_estimates", "softgpu/test_machine", "softgpu/test_priorities"),
    "browser": ("tests/page/",),
}


def pytest_itemcollected(item):
    for marker, parts in SLOW.items():
        if any(part in item.nodeid.partition("::")[0] for part in parts) and not item.get_closest_marker("estimates"):
            item.add_marker(marker)


def pytest_collection_modifyitems(items):
    def place(item):
        path = item.nodeid.partition("::")[0]
        return next((number for number, part in enumerate(ORDER) if part and part in path), ORDER.index(""))

    items.sort(key=place)


@pytest.fixture
def folder():
    """Short, because a socket's path is limited to 107 bytes."""
    with tempfile.TemporaryDirectory(prefix="vm-") as name:
        yield Path(name)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, folder, request):
    for name in list(os.environ):
        if name.endswith("_VISIBLE_DEVICES") or name in (
            "NOTIFY_SOCKET",
            "STATE_DIRECTORY",
            "RUNTIME_DIRECTORY",
            "ZE_AFFINITY_MASK",
            "CUDA_DEVICE_ORDER",
            "SUDO_USER",
        ):
            monkeypatch.delenv(name)
    if not request.node.get_closest_marker("shipping"):  # else each start spends 0.1 s on the system's certificates
        monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])))
    (folder / "vrammon.yaml").touch()
    monkeypatch.setenv("VRAMMON_CONFIG", str(folder / "vrammon.yaml"))
    monkeypatch.setenv("VRAMMON_TEST_SYSTEM", str(folder / "system"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder / "run"))
    monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")


@pytest.fixture
def machine(folder):
    return SimulatedMachine(folder / "root")


@pytest.fixture
def card(machine):
    return Card(machine)


@pytest.fixture
def product(folder, machine):
    with Product(folder, machine.root) as product:
        yield product


@pytest.fixture
def standins():
    with StandIns() as standins:
        yield standins


@pytest.fixture
def terminal():
    """The descriptors of a pseudo-terminal: the test's end, and the command's."""
    ends = os.openpty()
    yield ends
    for end in ends:
        os.close(end)
