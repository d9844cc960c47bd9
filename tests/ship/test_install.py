"""`make install`, and installs from a wheel, an sdist and a git URL, all away from the checkout."""

import json
import os
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from tests.ship.steps import chat_through_the_gate, files_under, make, run, succeed
from tests.support.product import REPOSITORY, Daemon, http
from tests.support.standins import Ollama
from tests.support.waiting import eventually, program
from vrammon import cli

pytestmark = [pytest.mark.shipping, pytest.mark.timeout(300)]

UV, PIPX = (Path(sys.executable).with_name(name) for name in ("uv", "pipx"))


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_the_installed_program_runs_away_from_the_checkout(stage, folder, card):
    python = stage / "usr/local/lib/vrammon/bin/python"
    assert succeed(python, "-I", "-c", "import vrammon; print(vrammon.__file__)").startswith(str(stage))
    argv = [python, "-I", stage / "usr/local/bin/vrammon", "run", "--root", card.machine.root, "--listen", "0"]
    daemon = Daemon(argv, folder / "log", None)
    try:
        daemon.wait_for("listening")
        assert daemon.gpu()["id"] == card.id
        assert http(f"{daemon.url}/page/app.js")[0] == 200
    finally:
        assert daemon.stop() == 0


def test_install_honours_prefix_and_neither_it_nor_uninstall_touches_a_users_configuration(folder, offline):
    stage = folder / "a stage"
    config, where = stage / "etc/vrammon/vrammon.yaml", (f"DESTDIR={stage}", "PREFIX=/opt/gpu")
    config.parent.mkdir(parents=True)
    config.write_text("interval: 2s\n")
    (stage / "etc/sysusers.d").mkdir()
    (stage / "etc/sysusers.d/vrammon.conf").write_text("u vrammon 486\n")

    make("install", *where, **offline)
    unit = (stage / "opt/gpu/lib/systemd/system/vrammon.service").read_text()
    assert "\nExecStart=/opt/gpu/bin/vrammon run\n" in unit
    assert (stage / "opt/gpu/bin/vrammon").read_text().startswith("#!/opt/gpu/lib/vrammon/bin/python")
    assert (stage / "opt/gpu/lib/sysusers.d/vrammon.conf").exists()

    assert "The gates are gone" not in make("uninstall", *where)
    assert files_under(stage) == ["etc/sysusers.d/vrammon.conf", "etc/vrammon/vrammon.yaml"]
    assert config.read_text() == "interval: 2s\n"


def test_an_upgrade_that_cannot_download_leaves_the_last_copy(stage, folder):
    before, nothing_to_be_had = files_under(stage), {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": folder}
    done = run("make", "-C", REPOSITORY, "install", f"DESTDIR={stage}", **nothing_to_be_had)
    assert done.returncode != 0 and files_under(stage) == before


def test_the_man_page_has_every_command_and_option(stage):
    done = run(program("man"), "--warnings", "--local-file", stage / "usr/local/share/man/man1/vrammon.1", LC_ALL="C")
    assert (done.returncode, done.stderr) == (0, "")
    sections = dict(re.findall(r"^   vrammon (\S+)(.*?)(?=^ {0,3}\S)", done.stdout, re.MULTILINE | re.DOTALL))
    assert list(sections) == list(cli.COMMANDS)
    for name, text in sections.items():
        options = (each for each in cli.main.get_command(None, name).params if isinstance(each, click.Option))
        assert all(option.opts[0] in text for option in options if not option.hidden), name


@pytest.mark.parametrize(
    ("shell", "start"),
    [
        (["bash", "--norc"], "source {share}/bash-completion/completions/vrammon"),
        (["zsh", "-f"], "fpath+={share}/zsh/site-functions; autoload compinit; compinit -uD"),
        (["fish", "--no-config"], "set -p fish_complete_path {share}/fish/vendor_completions.d"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_tab_completes_a_command_and_an_option(stage, folder, terminal, shell, start):
    local, ran = stage / "usr/local", folder / "ran"
    installed = f'{local}/lib/vrammon/bin/python -I {local}/bin/vrammon "$@"'
    script(folder / "bin/vrammon", f'[ "$_VRAMMON_COMPLETE" ] && exec {installed}; echo "$*" >{ran}')
    keyboard, screen = terminal
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb"}
    argv = ["setsid", "--ctty", program(shell[0]), *shell[1:]]

    def has_run():
        while select.select([keyboard], [], [], 0)[0]:
            os.read(keyboard, 4096)
        return ran.exists() and ran.read_text()

    with subprocess.Popen(argv, **streams, env=environment, cwd=folder) as process:
        try:
            os.write(keyboard, f"{start.format(share=local / 'share')}\nvrammon hist\t--si\t\n".encode())
            assert eventually(has_run) == "history --since\n"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def dist(clone, offline, tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(UV, "build", "--no-cache", "--python", sys.executable, "--out-dir", folder, clone, **offline)
    return folder


@pytest.mark.parametrize("way", ["uv tool and a wheel", "pipx and a git URL"])
def test_setup_run_and_a_gate_work_when_installed_with(way, dist, clone, offline, folder, card, standins):
    tools, commands = folder / "tools", folder / "commands"
    if way == "uv tool and a wheel":
        argv = UV, "tool", "install", "--no-cache", "--python", sys.executable, *dist.glob("*.whl")
        succeed(*argv, UV_TOOL_DIR=tools, UV_TOOL_BIN_DIR=commands, HOME=folder, **offline)
    else:
        succeed(
            PIPX, "install", f"git+{clone.as_uri()}", PIPX_HOME=tools, PIPX_BIN_DIR=commands, HOME=folder, **offline
        )

    (package,) = tools.glob("**/lib/*/site-packages/vrammon")
    for name in files_under(clone / "vrammon"):  # the units are links in the source
        assert not (package / name).is_symlink()
        assert (package / name).read_bytes() == (clone / "vrammon" / name).read_bytes()

    ollama = standins.start(Ollama, card)
    ollama.offered["chat"] = 6
    card.machine.add_process(700, "ollama", arguments=["serve", "--port", str(ollama.port)])
    script(folder / "bin/systemctl", "exit 1")
    said = succeed(commands / "vrammon", "setup", "--yes", "--root", card.machine.root, cwd=folder)
    to_start = shlex.split(re.search(r"Start it with:\n(.*)", said)[1])
    assert to_start[0] == str(commands / "vrammon")

    daemon = Daemon([*to_start, "--listen", "0"], folder / "log", None)
    try:
        daemon.wait_for("listening")
        assert chat_through_the_gate(daemon.status()) == 200
        status = json.loads(succeed(commands / "vrammon", "status", "--json", "--root", card.machine.root, cwd=folder))
        assert status["daemon"] and [model["name"] for model in status["gpus"][0]["models"]] == ["chat"]
    finally:
        assert daemon.stop() == 0
