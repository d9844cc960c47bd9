import json
import os
import re
import shlex
import socket
import subprocess
import sys

import pytest

import vrammon
from tests.support.product import REPOSITORY, VRAMMON, Daemon, http
from tests.support.standins import LlamaCpp
from tests.support.waiting import eventually, program
from vrammon.setup import units

STARTING = ["daemon-reload", "enable --now vrammon"]


@pytest.fixture
def start_daemon(folder, machine):
    started = []

    def start(argv=(VRAMMON, "run", "--root", machine.root)):
        log = folder / f"daemon{len(started)}.log"
        started.append(Daemon([*argv, "--listen", "127.0.0.1:0"], log, os.environ))
        started[-1].wait_for("listening")
        return started[-1]

    yield start
    for daemon in started:
        daemon.stop()


def test_beside_a_real_ollama_on_a_port_of_its_own_it_ends_with_an_answer_through_the_gate(
    host, machine, ollama, start_daemon
):
    # Of this machine's processes, it is shown this one alone.
    machine.link(f"proc/{ollama.process.pid}", f"/proc/{ollama.process.pid}")
    machine.link("proc/net", f"/proc/{ollama.process.pid}/net")
    host.refuse("show-environment")
    argv = [VRAMMON, "setup", "--yes", "--root", machine.root, "--config", host.config]
    said = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    assert f"Found ollama (pid {ollama.process.pid}) at {ollama.url}\n" in said and ollama.loaded() == []

    daemon = start_daemon(shlex.split(said.partition("Start it with:\n")[2].splitlines()[0]))
    gate = said.partition("Point ollama's clients at ")[2].split()[0]
    eventually(lambda: daemon.status()["servers"][0]["gate"] == gate)
    question = {"model": "first", "prompt": "a", "stream": False, "options": {"num_predict": 4}}
    status, answer = http(f"{gate}/api/generate", question)
    assert status == 200 and json.loads(answer)["done"] and ollama.loaded() == ["first:latest"]


def test_as_a_user_it_shows_what_it_will_do_asks_once_and_starts_a_user_service(host, ollama_standin):
    done = host.run("setup", typed="\n")
    before, after = done.stdout.split("Continue?")
    (server,) = vrammon.Settings.load(host.config).servers
    assert (
        host.config.read_text().splitlines()[-1] in before and str(host.config) in before and str(host.unit) in before
    )
    assert host.changes == [f"systemctl --user {verb}" for verb in STARTING]
    assert f"ExecStart={VRAMMON} run --root {host.machine.root}\n" in host.unit.read_text()
    assert "loginctl enable-linger" in after and f"clients at http://127.0.0.1:{server.gates[0][1]}\n" in after
    assert (
        f"give the gate port {ollama_standin.port}" in after and f"OLLAMA_HOST=127.0.0.1:{server.gates[0][1]}" in after
    )
    assert "can make vrammon evict other servers' models. A gate is down while vrammon is" in " ".join(after.split())


@pytest.mark.parametrize(("arguments", "typed", "status"), [((), "n\n", 1), ((), "", 1), (("--print",), "y\n", 0)])
def test_without_a_yes_nothing_is_written_or_started(host, ollama_standin, folder, arguments, typed, status):
    done = host.run("setup", *arguments, typed=typed)
    assert (done.returncode, host.changes) == (status, []) and not (folder / "config").exists()


def test_the_user_unit_passes_systemd_analyze_verify_wherever_the_program_is(host, folder, monkeypatch):
    command = folder / "100% my $tools/vrammon"
    command.parent.mkdir()
    command.symlink_to(VRAMMON)
    monkeypatch.setattr(sys, "argv", [str(command)])
    host.setup("--config", folder / 'a "b" $c%.yaml')
    (folder / "run").mkdir(exist_ok=True)
    argv = [program("systemd-analyze"), "--user", "--generators=no", "--man=no", "verify", host.unit]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert f'run --config "{folder}/a \\"b\\" $$c%%.yaml"' in host.unit.read_text()
    command.unlink()
    assert subprocess.run(argv, capture_output=True).returncode


def test_a_unit_of_the_users_own_is_kept(host):
    host.unit.parent.mkdir(parents=True)
    host.unit.write_text("[Service]\n")
    host.setup()
    assert host.unit.read_text() == "[Service]\n" and len(host.changes) == len(STARTING)


def test_a_service_that_does_not_start_is_no_success(host):
    host.refuse("enable")
    done = host.run("setup", "--yes")
    assert done.returncode == 1 and "systemctl --user status vrammon" in done.stderr and "running." not in done.stdout


def test_without_systemd_it_prints_the_command(host, folder):
    host.refuse("show-environment")
    assert f"\n  {VRAMMON} run --root {host.machine.root}\n" in host.setup()
    assert host.config.exists() and not host.unit.exists() and host.changes == []


class TestAsRoot:
    @pytest.fixture(autouse=True)
    def as_root(self, host):
        host.act_as(0)

    @pytest.mark.parametrize("path", ["/home/ann/.local/bin/vrammon", "/root/.local/bin/vrammon", "/tmp/vrammon"])
    def test_it_refuses_a_program_in_a_home_and_names_make_install(self, host, folder, monkeypatch, path):
        monkeypatch.setattr(sys, "argv", [path])
        done = host.run("setup", "--yes")
        assert (done.returncode, host.changes) == (1, []) and not (folder / "system").exists()
        assert f"{path} is in a home" in done.stderr and "make install" in done.stderr

    def test_it_refuses_a_program_that_others_may_write(self, host, folder, monkeypatch):
        monkeypatch.setattr(units, "HIDDEN_FROM_THE_SERVICE", ())
        monkeypatch.setattr(sys, "argv", [str(folder / "bin/systemctl")])
        (folder / "bin").chmod(0o777)
        done = host.run("setup", "--yes")
        assert (done.returncode, host.changes) == (1, []) and "make install" in done.stderr
        assert f"others than root may change {folder / 'bin'}" in done.stderr

    def test_it_installs_the_system_service_and_its_user(self, host, folder, monkeypatch):
        monkeypatch.setattr(units, "HIDDEN_FROM_THE_SERVICE", ())
        monkeypatch.setattr(units, "why_root_may_not_run_it", lambda: None)  # the clone may lie anywhere
        monkeypatch.setenv("SUDO_USER", "ann")
        etc = folder / "system/etc"
        user = (REPOSITORY / "systemd/vrammon.sysusers").read_text().strip()
        of_an_earlier_release = etc / "sysusers.d/vrammon.conf"
        of_an_earlier_release.parent.mkdir(parents=True)
        of_an_earlier_release.write_text(f"{user}\nm removed vrammon\n")
        assert "ann may from the next login" in host.setup()
        assert host.changes == [
            f"systemd-sysusers --inline {user} m ann vrammon",
            *(f"systemctl {verb}" for verb in STARTING),
        ]
        assert "User=vrammon\n" in (etc / "systemd/system/vrammon.service").read_text()
        assert not of_an_earlier_release.exists() and (etc / "vrammon/vrammon.yaml").exists()


class TestBesideADaemon:
    def test_it_has_its_own_reload_and_starts_no_second_for_any_other_file(
        self, host, folder, ollama_standin, standins, start_daemon
    ):
        daemon = start_daemon()
        assert "has reloaded it" in host.setup("--no-gates")
        host.add(11, "llama-server", standins.start(LlamaCpp).port)
        host.setup("--no-gates")
        assert [server["name"] for server in daemon.status()["servers"]] == ["ollama", "llama.cpp"]

        assert "No daemon was started for this file" in host.setup("--config", folder / "other.yaml")
        host.act_as(0)
        done = host.run("setup", "--yes")
        assert done.returncode == 1 and f"running already, and reads {host.config}" in done.stderr
        assert host.changes == [] and not (folder / "system").exists()

    def test_its_steps_give_the_gate_the_servers_port(self, host, ollama_standin, start_daemon, own_network):
        assert re.search(r"1\. Stop ollama.*2\. Swap.*3\. Start ollama with \S+:11435", host.setup(), re.DOTALL)
        daemon, port = start_daemon(), str(ollama_standin.port)
        ollama_standin.close()
        host.machine.end_process(10)
        host.write(
            re.sub(f"{port}|11435", lambda found: "11435" if found[0] == port else port, host.config.read_text())
        )
        host.setup()
        socket.create_server(("127.0.0.1", 11435)).close()
        eventually(lambda: daemon.status()["servers"][0]["gate"] == ollama_standin.url)

    def test_one_that_looks_for_its_file_elsewhere_is_not_said_to_have_reloaded(
        self, host, folder, start_daemon, monkeypatch
    ):
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CONFIG_HOME", str(folder / "another-home"))
            start_daemon()
        done = host.run("setup", "--yes")
        assert (done.returncode, host.changes) == (1, []) and "sudo" in done.stderr and not host.config.exists()

    def test_another_users_is_known_by_its_process(self, host):
        host.add(20, "python3", None, "/home/bob/.local/bin/vrammon", "run", uid=1001, hidden=True)
        done = host.run("setup", "--yes")
        assert (done.returncode, host.changes) == (1, []) and "(pid 20)" in done.stderr
