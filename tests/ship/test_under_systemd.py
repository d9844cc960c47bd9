"""The installed unit under a real systemd, on a simulated /sys."""

import json
import os

import pytest
import yaml

from tests.support.private_systemd import booted
from tests.support.product import REPOSITORY, quick
from tests.support.standins import Ollama
from tests.support.waiting import eventually, program, require
from vrammon.values.text import GIB

CAP_SYS_PTRACE = 1 << 19
TELL_ABOUT_ITSELF = (
    "{ env; grep ^Cap /proc/self/status; echo oom=$(cat /proc/self/oom_score_adj); } >$0.new; mv $0.new $0"
)


@pytest.fixture
def systemd(request, folder, card):
    require(os.geteuid() == 0, "root, to make namespaces")
    program("systemctl")
    with booted(folder, request.getfixturevalue("stage")) as systemd:
        yield systemd
        assert "internal error" not in systemd.log and "Traceback" not in systemd.log


def start(systemd, settings=None):
    if settings:
        systemd.put("vrammon/vrammon.yaml", yaml.safe_dump(settings))
    systemd.out("systemctl", "daemon-reload")
    systemd.out("systemctl", "restart", "vrammon")


def status(systemd, user="member"):
    return json.loads(systemd.out("vrammon", "status", "--json", user=user))


def main_process(systemd):
    lines = systemd.out("cat", f"/proc/{systemd.show('MainPID')}/status").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def test_ready_status_reload_and_a_clean_stop(systemd, card):
    systemd.out("systemctl", "enable", "--now", "vrammon")
    eventually(lambda: systemd.show("StatusText") == "Watching GPUs: 1 ok")
    assert status(systemd)["gpus"][0]["gfx"] == "gfx1100"  # the sandbox leaves KFD in sight
    process = main_process(systemd)
    assert (int(process["CapEff"], 16), process["NoNewPrivs"], process["Seccomp"]) == (0, "1", "2")
    assert process["Uid"].split()[0] == systemd.out("id", "-u", "vrammon") != "0"

    card.hold("game", 12)
    systemd.put("vrammon/vrammon.yaml", "thresholds: {warning: {above: 40%}}")
    systemd.out("systemctl", "reload", "vrammon")
    eventually(lambda: systemd.show("StatusText") == "Watching GPUs: 1 warning")

    systemd.put("vrammon/vrammon.yaml", "thresholds: {warnign: {above: 70%}}")
    assert systemd.run("systemctl", "reload", "vrammon").returncode != 0
    eventually(lambda: "reload refused" in systemd.log)
    assert systemd.show("MainPID") == process["Pid"]

    systemd.out("systemctl", "stop", "vrammon")
    assert [systemd.show(name) for name in ("Result", "ExecMainStatus", "NRestarts")] == ["success", "0", "0"]
    assert json.loads(systemd.log.splitlines()[-1])["event"] == "stopped"


def test_it_evicts_and_only_its_group_may_ask_it_to(systemd, card, standins):
    ollama = systemd.in_its_network(lambda: standins.start(Ollama, card))
    ollama.load("older", 6)
    ollama.load("newer", 6)
    start(systemd, quick(servers=[ollama.entry()]))
    eventually(lambda: len(status(systemd)["gpus"][0]["models"]) == 2)
    card.hold("game", 11)
    eventually(lambda: '"event": "evicted"' in systemd.log)

    assert status(systemd, "member")["daemon"] and not status(systemd, "stranger")["daemon"]
    assert systemd.out("vrammon", "pick", user="stranger") == "0"
    refused = systemd.run("vrammon", "make-room", "10GiB", user="stranger")
    assert refused.returncode == 1 and "vrammon group" in refused.stderr
    assert ollama.unloaded == ["older"]
    assert systemd.out("vrammon", "exec", "--need", "10GiB", "printenv", "HIP_VISIBLE_DEVICES", user="member") == "0"

    systemd.out("systemctl", "stop", "vrammon")
    receipts = json.loads(systemd.out("vrammon", "history", "--json", user="member"))["receipts"]
    assert [(each["model"], each["freed_bytes"]) for each in receipts] == [("older", 6 * GIB), ("newer", 6 * GIB)]


def test_the_watchdog_restarts_a_frozen_loop(systemd):
    start(systemd)
    frozen = systemd.show("MainPID")
    systemd.out("systemctl", "kill", "--signal=STOP", "vrammon")
    eventually(lambda: systemd.show("NRestarts") == "1" and systemd.show("SubState") == "running")
    assert systemd.show("MainPID") != frozen
    assert status(systemd)["daemon"]


def test_the_drop_in_opens_fdinfo_and_hooks_inherit_nothing(systemd, card):
    card.hold("somebody", 8)
    start(systemd)
    assert "holders.conf" in systemd.run("vrammon", "doctor", user="member").stdout

    systemd.put("systemd/system/vrammon.service.d/holders.conf", (REPOSITORY / "systemd/holders.conf").read_text())
    told = "/var/lib/vrammon/told"
    start(systemd, quick(hooks=[{"events": ["critical"], "command": ["sh", "-c", TELL_ABOUT_ITSELF, told]}]))
    assert int(main_process(systemd)["CapEff"], 16) == CAP_SYS_PTRACE
    assert "holders.conf" not in systemd.run("vrammon", "doctor", user="member").stdout
    assert systemd.show("OOMScoreAdjust") == "-900"

    card.hold("game", 15)
    lines = eventually(lambda: systemd.run("cat", told).stdout).splitlines()
    assert {"VRAMMON_EVENT=critical", "oom=0", *(f"Cap{name}:\t{0:016}" for name in ("Prm", "Eff", "Amb"))} <= set(
        lines
    )
    assert not [line for line in lines if line.startswith(("NOTIFY_SOCKET", "WATCHDOG", "INVOCATION_ID"))]
