"""Services under a real systemd with real polkit, and in real Podman containers, after `sudo vrammon setup`."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ship.service_host import CONFIG, LLAMA_PORT, MODEL, RULE, service_host
from tests.support.product import REPOSITORY, quick
from tests.support.waiting import eventually, require

pytestmark = [pytest.mark.shipping, pytest.mark.timeout(400)]

TOKENS = 4
ROUNDS = 3
ACTION = "org.freedesktop.systemd1.manage-units"
OWN_DAEMON = "Type=notify\nStateDirectory=own\nStandardError=append:/out/log\n"
SERVE_FILES = ["/usr/bin/python3", "-m", "http.server", "--bind", "127.0.0.1", "--directory", "/usr/share", "9000"]


@pytest.fixture
def host(folder, stage):
    require(os.geteuid() == 0, "root, to make namespaces")
    with service_host(folder, stage) as host:
        yield host
        assert "internal error" not in host.systemd.log
        assert "Traceback" not in host.systemd.log


def service(name, port, key="unit", **more):
    return {"kind": "service", key: name, "url": f"127.0.0.1:{port}", "gate": f"127.0.0.1:{port + 100}"} | more


def start_llama(host, key):
    if key == "unit":
        host.add_unit("llama", host.llama_argv())
        host.systemd.out("systemctl", "start", "llama")
    else:
        host.add_container("llama", host.llama_argv())
        host.systemd.out("podman", "start", "llama")
    eventually(lambda: host.http(f"http://127.0.0.1:{LLAMA_PORT}/health")[0] == 200)


def is_refused(done):
    return done.returncode != 0 and ("authentication required" in done.stderr or "Access denied" in done.stderr)


@pytest.mark.parametrize("key", ["unit", "container"])
def test_a_single_model_llama_server_takes_turns_with_ollama(host, key):
    systemd = host.systemd
    start_llama(host, key)
    ollama = systemd.in_its_network(host.machine.start_ollama)
    ollama.gate = "http://127.0.0.1:11435"
    eviction = {"settle": "15s", "turn": "1s", "when": "running_out"}
    host.configure(quick(eviction=eviction, servers=[ollama.entry | {"gate": ollama.gate}]))
    assert "--service llama" in host.setup()
    assert not systemd.exists(RULE)

    assert RULE in host.setup("--service", "llama")
    host.wait_until_listed("llama")
    gate = host.server("llama")["gate"]

    def ask_llama():
        status, text = host.http(f"{gate}/completion", {"prompt": "hi", "n_predict": TOKENS})
        assert status == 200, text + systemd.log
        assert json.loads(text)["tokens_predicted"] == TOKENS

    def ask_ollama():
        answer = systemd.in_its_network(lambda: ollama.generate(MODEL, tokens=TOKENS))
        assert answer.is_whole, f"{answer}\n{systemd.log}"

    # First they alternate, and then they ask at the same time.
    for ask in (ask_llama, ask_ollama, ask_llama):
        ask()
    with ThreadPoolExecutor(4) as clients:
        for _ in range(ROUNDS):
            for asked in [clients.submit(ask) for ask in (ask_ollama, ask_llama) * 2]:
                asked.result()
    ask_ollama()

    starts = host.llama_layers()
    assert len(starts) > 2
    assert all(on_gpu == every for on_gpu, every in starts), starts
    receipts = json.loads(systemd.out("vrammon", "history", "--json"))["receipts"]
    assert {(each["server"], each["outcome"]) for each in receipts} == {("llama", "freed"), ("ollama", "freed")}

    # It is stopped now. Polls leave it so, and so does a restart of the daemon.
    eventually(host.watching_runs_no_command)
    assert MODEL in host.http(f"{gate}/v1/models")[1]
    systemd.out("systemctl", "restart", "vrammon")
    host.wait_until_listed("llama")
    assert host.http(f"{gate}/health")[0] == 200
    assert host.http(f"http://127.0.0.1:{LLAMA_PORT}/health")[0] is None
    ask_llama()
    eventually(host.watching_runs_no_command)
    for user in (None, "member"):
        assert [each for each in host.findings(user) if each["subject"] in ("permission", "server llama")] == []


def test_the_daemons_user_may_start_and_stop_its_services_and_nothing_else(host):
    systemd = host.systemd
    host.add_unit("files", SERVE_FILES)
    host.add_unit("files2", SERVE_FILES)
    for name in ("box", "other"):
        host.add_container(name, ["/bin/sleep", "infinity"])
    host.configure({"servers": [service("files", 9000), service("box", 9001, "container")]})
    host.setup()
    systemctl = "systemctl", "--no-ask-password"

    eventually(lambda: host.as_daemon(*systemctl, "start", "files").returncode == 0)
    for order in (
        ["stop", "bystander"],
        ["start", "files2"],
        ["restart", "files"],
        ["kill", "files"],
        ["mask", "files"],
    ):
        assert is_refused(host.as_daemon(*systemctl, *order)), order
    assert is_refused(host.as_daemon("systemd-run", "--no-ask-password", "true"))
    assert is_refused(systemd.run(*systemctl, "stop", "files", user="member"))
    assert host.as_daemon(*systemctl, "start", "vrammon-container-start-other").returncode != 0
    assert systemd.out("systemctl", "is-active", "bystander", "files").split() == ["active", "active"]
    assert host.as_daemon(*systemctl, "stop", "files").returncode == 0

    # Later releases of systemd ask about a transient unit by its name, and only the message tells it apart.
    question = [
        "pkcheck",
        "-a",
        ACTION,
        "-p",
        systemd.show("MainPID"),
        "-d",
        "verb",
        "start",
        "-d",
        "unit",
        "files.service",
    ]
    assert systemd.run(*question).returncode == 0
    assert systemd.run(*question, "-d", "polkit.message", "... to start transient unit '$(unit)'.").returncode != 0


def test_doctor_checks_the_permission_and_uninstalling_removes_it(host, folder):
    systemd = host.systemd
    host.add_unit("files", SERVE_FILES)
    host.add_container("box", ["/bin/sleep", "infinity"])
    host.configure({"servers": [service("box", 9001, "container")]})
    host.setup()

    def problems():
        return " ".join(each["problem"] for each in host.findings() if each["subject"] == "permission")

    eventually(lambda: not problems())
    host.configure({"servers": [service("box", 9001, "container"), service("files", 9000)]})
    systemd.out("chmod", "644", f"/etc/{CONFIG}")
    systemd.out("systemctl", "reload", "vrammon")
    assert "does not match the services" in problems()
    status, text = eventually(lambda: (reply := host.http("http://127.0.0.1:9100/"))[0] and reply)
    assert status == 503
    assert "not permitted to start files.service; `sudo vrammon setup`" in text

    host.setup()
    eventually(lambda: not problems())
    systemd.put("polkit-1/rules.d/10-wide.rules", "polkit.addRule(function () { return polkit.Result.YES; });")
    eventually(lambda: "start any unit" in problems())

    shutil.copy(REPOSITORY / "Makefile", folder / "out")
    shutil.copytree(REPOSITORY / "systemd", folder / "out/systemd")
    systemd.out("make", "-C", "/out", "uninstall")
    assert systemd.out("find", "/etc", "-name", "*vrammon-*") == ""


def test_bad_services_give_503_with_the_remedy_and_hold_nothing(host):
    systemd = host.systemd
    host.add_unit("crashing", ["/bin/false"], "Restart=always\nRestartSec=2s\n")
    host.add_unit("hanging", ["/bin/sleep", "infinity"])
    host.add_unit("silent", ["/bin/sleep", "infinity"], "Type=notify\n")
    host.add_container("ending", ["/bin/sh", "-c", "exit 3"])
    host.add_container("fleeting", SERVE_FILES, "--rm")
    systemd.out("podman", "start", "fleeting")
    cases = {
        "systemd has no unit absent.service": service("absent", 9001),
        "ended (exit-code, status 1); see `journalctl -u crashing.service`": service("crashing", 9002),
        "not ready after 3 s (cannot connect": service("hanging", 9003, timeout="3s"),
        "not ready after 3 s (the command that starts it did not return)": service("silent", 9004, timeout="3s"),
        "ending ended with status 3": service("ending", 9005, "container"),
        "`sudo vrammon setup` installs": service("nowhere", 9006, "container"),
    }
    host.configure(quick(servers=[*cases.values(), service("fleeting", 9000, "container")]))
    assert "nowhere has no permission: the container nowhere was not found" in host.setup()
    eventually(lambda: not [each for each in host.findings() if each["subject"] == "permission"])
    eventually(lambda: all(each["up"] is not None for each in systemd.status()["servers"]))

    assert systemd.run("vrammon", "unload", "fleeting").returncode != 0
    assert any("made with --rm" in each["problem"] for each in host.findings())
    assert host.http("http://127.0.0.1:9100/")[0] == 200
    for message, entry in cases.items():
        status, text = host.http(f"http://{entry['gate']}/")
        assert status == 503, text
        assert message in json.loads(text)["error"]["message"]
    states = systemd.run("systemctl", "is-active", "crashing", "hanging", "silent").stdout.split()
    assert set(states) <= {"inactive", "failed"}
    assert systemd.out("podman", "ps", "--format", "{{.Names}}") == "fleeting"


def test_a_users_daemon_runs_that_users_unit(host):
    systemd = host.systemd
    login = {"user": "member", "HOME": "/home/member", "XDG_RUNTIME_DIR": "/run/user/member"}
    systemd.put("systemd/user/files.service", f"[Service]\nExecStart={' '.join(SERVE_FILES)}\n")
    systemd.put("users.yaml", json.dumps(quick(servers=[service("files", 9000)])))
    systemd.out("install", "-d", "-o", "member", "/home/member")
    systemd.out("install", "-D", "-o", "member", "/etc/users.yaml", "/home/member/vrammon.yaml")
    systemd.out("systemctl", "start", "member")
    login["VRAMMON_CONFIG"] = "/home/member/vrammon.yaml"
    systemd.out("vrammon", "setup", "--yes", **login)

    assert host.http("http://127.0.0.1:9100/")[0] == 200
    eventually(lambda: systemd.run("vrammon", "unload", "files", **login).returncode == 0)
    assert systemd.run("systemctl", "--user", "is-active", "files", **login).stdout == "inactive\n"
    assert not systemd.exists(RULE)


def test_a_daemon_that_may_run_podman_needs_no_permission(host):
    systemd = host.systemd
    host.add_container("files", SERVE_FILES, "--stop-signal=SIGINT")
    systemd.put("own.yaml", json.dumps(quick(servers=[service("files", 9000, "container")], control_socket="/run/own")))
    host.add_unit("own", ["/usr/local/bin/vrammon", "run", "--config", "/etc/own.yaml"], OWN_DAEMON)
    systemd.out("systemctl", "start", "own")

    assert host.http("http://127.0.0.1:9100/")[0] == 200
    assert systemd.out("podman", "ps", "--format", "{{.Names}}") == "files"
    eventually(lambda: systemd.run("vrammon", "unload", "files", "--config", "/etc/own.yaml").returncode == 0)
    assert systemd.out("podman", "ps", "--quiet") == ""
