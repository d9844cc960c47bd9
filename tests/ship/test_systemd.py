"""The installed unit, and those that `setup` writes, under a real systemd on a simulated /sys."""

import json
import os
import shutil
from contextlib import ExitStack, closing
from functools import partial

import pytest
import yaml

from tests.ship.steps import OLD_USERS, chat_through_the_gate, cuts_nothing, files_under, run
from tests.support.private_systemd import BOOT_SCRIPT
from tests.support.product import REPOSITORY, http, quick
from tests.support.restarts import WAITING_FOR_ANSWERS, Chat, Poller, connection_to
from tests.support.standins import Ollama, Vllm, Webhook
from tests.support.waiting import eventually, program, require
from vrammon.values.text import GIB, MIB

pytestmark = [pytest.mark.shipping, pytest.mark.timeout(600)]

CAP_SYS_PTRACE = 1 << 19
TELL_ABOUT_ITSELF = (
    "{ env; grep ^Cap /proc/self/status; echo oom=$(cat /proc/self/oom_score_adj); } >$0.new; mv $0.new $0"
)
GATE = "127.0.0.1:11435"
FROM_WHEELS = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/out/wheels"}


@pytest.fixture
def installed(systemd, stage, folder):
    """As `make install` leaves it, with one user in the group."""
    shutil.copytree(stage / "usr/local", folder / "local", symlinks=True, copy_function=os.link, dirs_exist_ok=True)
    shutil.copytree(stage / "etc", folder / "etc", dirs_exist_ok=True)
    systemd.put("sysusers.d/member.conf", "m member vrammon\n")
    systemd.out("systemd-sysusers", "vrammon.conf", "member.conf")
    systemd.out("systemctl", "daemon-reload")


@pytest.fixture
def source(systemd, clone, wheels, folder):
    """A clone at /out/clone, and all that installing it needs."""
    shutil.copytree(clone, folder / "out/clone", symlinks=True)
    shutil.copytree(wheels, folder / "out/wheels")
    systemd.out("chmod", "-R", "a+rX", "/out")


def start(systemd, settings=None):
    if settings:
        systemd.put("vrammon/vrammon.yaml", yaml.safe_dump(settings))
    systemd.out("systemctl", "daemon-reload")
    systemd.out("systemctl", "restart", "vrammon")


def main_process(systemd):
    lines = systemd.out("cat", f"/proc/{systemd.show('MainPID')}/status").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def test_ready_status_reload_and_a_clean_stop(systemd, installed, card):
    systemd.out("systemctl", "enable", "--now", "vrammon")
    eventually(lambda: systemd.show("StatusText") == "Watching GPUs: 1 ok")
    assert systemd.status()["gpus"][0]["gfx"] == "gfx1100"  # the sandbox leaves KFD in sight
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


def test_it_evicts_and_only_its_group_may_ask_it_to(systemd, installed, card, standins):
    ollama = systemd.in_its_network(lambda: standins.start(Ollama, card))
    ollama.load("older", 6)
    ollama.load("newer", 6)
    start(systemd, quick(servers=[ollama.entry()]))
    eventually(lambda: len(systemd.status()["gpus"][0]["models"]) == 2)
    card.hold("game", 11)
    eventually(lambda: '"event": "evicted"' in systemd.log)

    assert systemd.status("member")["daemon"] and not systemd.status("stranger")["daemon"]
    assert systemd.out("vrammon", "pick", user="stranger") == "0"
    refused = systemd.run("vrammon", "make-room", "10GiB", user="stranger")
    assert refused.returncode == 1 and "vrammon group" in refused.stderr
    assert ollama.unloaded == ["older"]
    assert systemd.out("vrammon", "exec", "--need", "10GiB", "printenv", "HIP_VISIBLE_DEVICES", user="member") == "0"

    systemd.out("systemctl", "stop", "vrammon")
    receipts = json.loads(systemd.out("vrammon", "history", "--json", user="member"))["receipts"]
    assert [(each["model"], each["freed_bytes"]) for each in receipts] == [("older", 6 * GIB), ("newer", 6 * GIB)]


def test_the_watchdog_restarts_a_frozen_loop(systemd, installed):
    start(systemd)
    frozen = systemd.show("MainPID")
    systemd.out("systemctl", "kill", "--signal=STOP", "vrammon")
    eventually(lambda: systemd.show("NRestarts") == "1" and systemd.show("SubState") == "running")
    assert systemd.show("MainPID") != frozen
    assert systemd.status()["daemon"]


@pytest.fixture
def gated(systemd, installed, card, standins):
    """A stand-in for Ollama, behind the running service's gate."""
    ollama = systemd.in_its_network(lambda: standins.start(Ollama, card))
    ollama.load("chat", 6)
    start(systemd, quick(servers=[ollama.entry(gate=GATE)]))
    return ollama


def answers_at(systemd, gate):
    return systemd.in_its_network(lambda: http(f"http://{gate}/api/version", headers={"Host": "localhost"})[0]) == 200


def test_a_restart_in_mid_answer_cuts_nothing_and_refuses_nobody(systemd, gated):
    for _ in range(3):  # Later daemons pass on the sockets that they have inherited.
        before = systemd.show("MainPID")
        cuts_nothing(systemd, gated, systemd.status(), partial(systemd.out, "systemctl", "restart", "vrammon"))
        assert systemd.show("MainPID") != before
    assert systemd.show("NFileDescriptorStore") == "1"


def test_a_crash_refuses_nobody(systemd, gated):
    with closing(systemd.in_its_network(lambda: Poller(f"http://{GATE}"))) as poller:
        systemd.out("systemctl", "kill", "--signal=KILL", "vrammon")
        eventually(lambda: systemd.show("NRestarts") == "1" and systemd.show("SubState") == "running")
        poller.wait_for_more()
    assert not [error for error in poller.failures if isinstance(error, ConnectionRefusedError)]
    assert len(poller.failures) <= 1  # The daemon may have been answering it.


def test_a_crowd_of_idle_connections_does_not_keep_the_next_daemon_from_starting(systemd, gated):
    def ask(connection):
        connection.request("GET", "/api/version")
        return connection.getresponse().read()

    with ExitStack() as stack:
        crowd = [stack.enter_context(closing(connection_to(f"http://{GATE}"))) for _ in range(600)]
        systemd.in_its_network(lambda: [each.connect() for each in crowd])
        answer = ask(crowd[-1])
        systemd.out("systemctl", "restart", "vrammon")
        assert [ask(each) for each in crowd[-500:]] == [answer] * 500


def test_systemd_waits_for_a_stop_timeout_that_is_longer_than_its_own(systemd, gated):
    systemd.put("systemd/system/vrammon.service.d/short.conf", "[Service]\nTimeoutStopSec=2s\n")
    systemd.out("systemctl", "daemon-reload")
    chat = systemd.in_its_network(lambda: Chat(gated, f"http://{GATE}"))
    systemd.out("systemctl", "stop", "--no-block", "vrammon")
    eventually(lambda: WAITING_FOR_ANSWERS in systemd.log)
    systemd.out("sleep", "10")  # This is longer than the watchdog's time here, too.
    assert chat.finish().is_whole
    eventually(lambda: systemd.show("ActiveState") == "inactive")
    assert systemd.show("Result") == "success"


def test_the_store_holds_only_the_configured_gates_and_nothing_after_a_stop(systemd, gated):
    everywhere = GATE.replace("127.0.0.1", "0.0.0.0")  # It overlaps the stored socket, and is on a private network.
    start(systemd, quick(servers=[gated.entry(gate=[everywhere, "127.0.0.1:11436"])]))
    assert systemd.show("NFileDescriptorStore") == "2" and "cannot open a gate" not in systemd.log

    systemd.put("vrammon/vrammon.yaml", yaml.safe_dump(quick(servers=[gated.entry(gate=GATE)])))
    systemd.out("systemctl", "reload", "vrammon")
    eventually(lambda: '"reloaded"' in systemd.log and systemd.show("NFileDescriptorStore") == "1")
    assert answers_at(systemd, GATE) and "cannot open a gate" not in systemd.log

    systemd.out("systemctl", "stop", "vrammon")
    with pytest.raises(ConnectionRefusedError):
        systemd.in_its_network(connection_to(f"http://{GATE}").connect)


def test_after_a_restart_that_fails_clients_are_refused_and_not_left_waiting(systemd, gated):
    systemd.put("vrammon/vrammon.yaml", "misspelt: 1")
    assert systemd.run("systemctl", "restart", "vrammon").returncode != 0
    eventually(lambda: systemd.show("NFileDescriptorStore") == "0")
    with pytest.raises(ConnectionRefusedError):
        systemd.in_its_network(connection_to(f"http://{GATE}").connect)


def test_an_address_that_appears_later_is_bound_and_stored(systemd, gated):
    bridge = "172.17.0.1:11435"
    start(systemd, quick(servers=[gated.entry(gate=[GATE, bridge])]))
    assert systemd.status()["servers"][0]["gate_cause"] == f"{bridge}: this machine does not have that address"
    assert answers_at(systemd, GATE)

    systemd.out(program("ip"), "address", "add", "172.17.0.1/16", "dev", "lo")
    eventually(lambda: systemd.status()["servers"][0]["gate_cause"] is None)
    assert answers_at(systemd, bridge) and systemd.show("NFileDescriptorStore") == "2"


def test_the_drop_in_opens_fdinfo_and_hooks_inherit_nothing(systemd, installed, card):
    card.hold("somebody", 8)
    start(systemd)
    assert "holders.conf" in systemd.run("vrammon", "doctor", user="member").stdout

    systemd.put("systemd/system/vrammon.service.d/holders.conf", (REPOSITORY / "systemd/holders.conf").read_text())
    told = "/var/lib/vrammon/told"
    start(systemd, quick(hooks=[{"events": ["critical"], "command": ["sh", "-c", TELL_ABOUT_ITSELF, told]}]))
    assert int(main_process(systemd)["CapEff"], 16) == CAP_SYS_PTRACE
    assert "holders.conf" not in systemd.run("vrammon", "doctor", user="member").stdout

    card.hold("game", 15)
    lines = eventually(lambda: systemd.run("cat", told).stdout).splitlines()
    assert {"VRAMMON_EVENT=critical", *(f"Cap{name}:\t{0:016}" for name in ("Prm", "Eff", "Amb"))} <= set(lines)
    assert not [line for line in lines if line.startswith(("NOTIFY_SOCKET", "WATCHDOG", "INVOCATION_ID"))]


def test_it_is_shielded_from_the_oom_killer_and_its_hooks_are_not(systemd, installed, card):
    """A container may not lower a score, and then a hook has 0 whatever the daemon does. So the daemon is shown the
    unit's score while it really has 500, which is what a hook would inherit."""
    told = "/var/lib/vrammon/told"
    start(systemd, quick(hooks=[{"events": ["critical"], "command": ["sh", "-c", TELL_ABOUT_ITSELF, told]}]))
    daemon, asked_for = systemd.show("MainPID"), systemd.show("OOMScoreAdjust")
    assert asked_for == "-900"
    systemd.out("setpriv", "--bounding-set=-sys_resource", "choom", "--pid", daemon, "--adjust", "500")
    systemd.put("score", asked_for)
    systemd.out(
        "nsenter", "--mount", "--target", daemon, "mount", "--bind", "/etc/score", f"/proc/{daemon}/oom_score_adj"
    )

    card.hold("game", 23)
    assert "oom=0" in eventually(lambda: systemd.run("cat", told).stdout).splitlines()


def test_a_gate_and_a_notification_work_inside_the_sandbox(systemd, installed, card, standins):
    ollama, vllm, phone = systemd.in_its_network(
        lambda: [standins.start(kind, card) for kind in (Ollama, Vllm, Webhook)]
    )
    vllm.load("idle", 14)
    ollama.offered["chat"] = 14
    notify = {"events": ["evicted"], "notify": f"json://127.0.0.1:{phone.port}/gpu", "timeout": "30s"}
    start(systemd, quick(servers=[ollama.entry(gate="127.0.0.1:11435"), vllm.entry()], hooks=[notify]))
    status = systemd.status()

    too_large_for_memory = "a" * 2 * MIB  # so it waits in the state directory
    assert systemd.in_its_network(lambda: chat_through_the_gate(status, too_large_for_memory)) == 200
    assert (vllm.unloaded, ollama.models["chat"].size_vram) == (["idle"], 14 * GIB)
    assert "Unloaded idle" in eventually(lambda: phone.requests)[0].body["message"]
    assert [line for line in systemd.log.splitlines() if json.loads(line)["severity"] == "error"] == []


def test_setup_as_root_writes_a_unit_that_starts(systemd, source, ollama_under_systemd):
    systemd.out("python3", "-m", "venv", "/opt/a tool")
    systemd.out("/opt/a tool/bin/pip", "install", "/out/clone", **FROM_WHEELS)
    systemd.out("/opt/a tool/bin/vrammon", "setup", "--yes", SUDO_USER="member")
    systemd.out("ln", "-s", "/opt/a tool/bin/vrammon", "/usr/bin/vrammon", "--force")

    shown = [systemd.show(name) for name in ("FragmentPath", "UnitFileState", "SubState")]
    assert shown == ["/etc/systemd/system/vrammon.service", "enabled", "running"]
    assert main_process(systemd)["Uid"].split()[0] == systemd.out("id", "-u", "vrammon") != "0"
    status = systemd.status("member")
    assert systemd.in_its_network(lambda: chat_through_the_gate(status)) == 200
    assert systemd.run("cat", "/etc/vrammon/vrammon.yaml", user="stranger").returncode == 1
    systemd.out("systemctl", "reload", "vrammon")


def test_make_setup_as_root_then_an_upgrade_and_removal(systemd, source, ollama_under_systemd, folder):
    systemd.out("make", "-C", "/out/clone", "setup", "ARGS=--yes", SUDO_USER="member", **FROM_WHEELS)
    assert systemd.show("FragmentPath") == "/usr/local/lib/systemd/system/vrammon.service"
    status, first = systemd.status("member"), systemd.show("MainPID")
    assert systemd.in_its_network(lambda: chat_through_the_gate(status)) == 200

    upgrade = partial(systemd.out, "make", "-C", "/out/clone", "install", **FROM_WHEELS)
    cuts_nothing(systemd, ollama_under_systemd, status, upgrade)
    assert systemd.show("MainPID") not in (first, "0")
    assert systemd.status()["servers"][0]["gate"] == status["servers"][0]["gate"]

    assert "vrammon" in systemd.out("id", "-Gn", "member")
    systemd.out("gpasswd", "--delete", "member", "vrammon")
    systemd.out("systemd-sysusers")
    assert systemd.out("id", "-Gn", "member") == "member"

    systemd.put("sysusers.d/vrammon.conf", OLD_USERS)
    said = systemd.out("make", "--silent", "-C", "/out/clone", "uninstall")
    assert "Kept /etc/vrammon/vrammon.yaml" in said and "swap back the ports" in said
    assert not systemd.exists("/etc/sysusers.d/vrammon.conf")
    assert [systemd.show(name) for name in ("LoadState", "ActiveState")] == ["not-found", "inactive"]
    assert files_under(folder / "local") == [] and systemd.exists("/var/lib/vrammon")
    assert not systemd.exists("/etc/systemd/system/multi-user.target.wants/vrammon.service")


def test_make_setup_as_a_user_gives_a_service_that_outlives_the_clone(systemd, source, ollama_under_systemd):
    systemd.out("install", "-d", "-o", "member", "/home/member")
    systemd.out("systemctl", "start", "member")
    login = {"user": "member", "HOME": "/home/member", "XDG_RUNTIME_DIR": "/run/user/member"}
    said = systemd.out("make", "-C", "/out/clone", "setup", "ARGS=--yes", **login, **FROM_WHEELS)
    assert "Add /home/member/.local/bin to your PATH" in said and "enable-linger" in said

    systemd.out("mv", "/out/clone", "/out/moved")
    systemd.out("systemctl", "--user", "restart", "vrammon", **login)
    status = json.loads(systemd.out("/home/member/.local/bin/vrammon", "status", "--json", **login))
    assert status["daemon"] and systemd.in_its_network(lambda: chat_through_the_gate(status)) == 200
    restart = partial(systemd.out, "systemctl", "--user", "restart", "vrammon", **login)
    cuts_nothing(systemd, ollama_under_systemd, status, restart)

    systemd.out("make", "-C", "/out/moved", "uninstall", **login)
    assert systemd.run("systemctl", "--user", "is-active", "vrammon", **login).stdout == "inactive\n"
    left = systemd.out("find", "/home/member", "-not", "-type", "d", "-not", "-path", "*/.local/state/*")
    assert left == "/home/member/.config/vrammon/vrammon.yaml"


@pytest.mark.parametrize("namespaces", [["--mount"], ["--pid", "--fork"]], ids=["not PID 1", "shared mounts"])
def test_the_boot_script_needs_both_namespaces(folder, namespaces):
    require(os.geteuid() == 0, "root, to make namespaces")
    done = run("unshare", *namespaces, "sh", BOOT_SCRIPT, folder / "absent")  # unguarded, it would stop at the folder
    assert (done.returncode, done.stderr.split(":")[0]) == (2, "Refusing to run")
