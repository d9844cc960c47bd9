"""The unit files, and the guard of the script that boots a private systemd. Nothing is started."""

import re

import pytest
import yaml

from tests.ship.steps import run, succeed
from tests.support.private_systemd import BOOT_SCRIPT
from tests.support.product import REPOSITORY
from tests.support.waiting import program
from vrammon.service.daemon import AFTER_ANSWERS_S
from vrammon.settings import Settings

UNITS = REPOSITORY / "systemd"


@pytest.mark.parametrize("parts", [("vrammon.service", "holders.conf"), ("vrammon-user.service",)], ids=" and ".join)
def test_systemd_knows_every_key(folder, parts):
    unit = "".join((UNITS / part).read_text() for part in parts)
    (folder / "vrammon.service").write_text(unit.replace("/usr/local/bin/vrammon", program("true")))
    succeed(program("systemd-analyze"), "verify", "--recursive-errors=no", folder / "vrammon.service")


def test_the_unit_is_hardened():
    report = run(program("systemd-analyze"), "security", "--offline=true", UNITS / "vrammon.service").stdout
    assert float(re.search(r"exposure level for vrammon.service: ([0-9.]+)", report)[1]) <= 2.5


def test_the_boot_script_refuses_to_be_run_by_hand(folder):
    done = run("sh", BOOT_SCRIPT, folder / "absent")  # without its guard, it would stop at the folder
    assert (done.returncode, done.stderr.split(":")[0]) == (2, "Refusing to run")


def test_every_supervisor_allows_a_stop_the_time_that_it_needs():
    needed_s = round(Settings().stop_timeout_s + AFTER_ANSWERS_S)
    for unit in ("vrammon.service", "vrammon-user.service"):
        assert f"\nTimeoutStopSec={needed_s}s\n" in (UNITS / unit).read_text()
    daemon_set = yaml.safe_load((REPOSITORY / "config/kubernetes/daemonset.yaml").read_text())
    assert daemon_set["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == needed_s
