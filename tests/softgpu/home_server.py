"""The machine of the guides: Ollama and llama.cpp are units of a private systemd, and share a software GPU.

The machine has a root and a network of its own, so the servers have their usual ports and vrammon needs no `--root`.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.softgpu import build, programs
from tests.softgpu.machine import Machine
from tests.support.private_systemd import LIFE_S, NAMESPACES, booted
from tests.support.product import REPOSITORY, http
from tests.support.real_servers import MOST_RAM
from tests.support.waiting import eventually, program, require

CARD_MIB = 8192
OLLAMA_PORT = 11434
LLAMA_PORT = 8080
USER = "member"
LOGIN = {
    "PATH": "/opt/bin:/usr/local/bin:/usr/bin:/usr/sbin",
    "HOME": f"/home/{USER}",
    "USER": USER,
    "XDG_RUNTIME_DIR": f"/run/user/{USER}",
    "LANG": "C.UTF-8",
    "COLUMNS": "110",
}
INSTALLED_PYTHON = "/usr/local/lib/vrammon/bin/python"
# The setuid copy of setpriv lies in the private root's tmpfs, which no process outside can reach.
SUDO = '#!/bin/sh\nexec /opt/setpriv --reuid 0 --regid 0 --clear-groups env HOME=/root SUDO_USER="$USER" "$@"\n'
SERVER_UNIT = """[Service]
User={name}
StateDirectory={name}
Environment=HOME=/var/lib/{name} {variables}
ExecStart={command}
LimitDATA={most_ram}
StandardOutput=append:/out/{name}.log
"""


class HomeServer:
    def __init__(self, systemd, machine):
        self.systemd = systemd
        self.machine = machine

    def shell_argv(self):
        """Returns the command of a shell in which the user has just logged in."""
        enter = [program("nsenter"), f"--target={self.systemd.pid}", "--mount", *NAMESPACES]
        become_user = ["setpriv", "--reuid", USER, "--regid", USER, "--init-groups"]
        variables = [f"{name}={value}" for name, value in LOGIN.items()]
        return [*enter, *become_user, "env", "-i", f"--chdir={LOGIN['HOME']}", *variables, "bash"]

    def run(self, script, typed=""):
        """Runs a script as the user. The result's `stdout` has both streams, as a terminal would show them."""
        argv = [*self.shell_argv(), "-c", script]
        return subprocess.run(argv, input=typed, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def answers(self, port, path):
        return self.systemd.in_its_network(lambda: http(f"http://127.0.0.1:{port}{path}"))[0] == 200


@contextmanager
def home_server(folder, stage, card_mib=CARD_MIB, life_s=LIFE_S):
    """Boots the machine. `stage` is the DESTDIR of a `make install`, and vrammon is not set up yet."""
    require(os.geteuid() == 0, "root, to make namespaces")
    for name in ("systemctl", "curl"):
        program(name)
    prefixes = [Path(program(name)).resolve().parents[1] for name in ("ollama", "llama-server")]
    readable = [*prefixes, build.plugin().parent, build.models(), REPOSITORY / "tests"]
    with (
        Machine(folder, card_mib, visible="kfd") as machine,
        booted(folder, readable, [machine.pool.folder, folder / "ollama"], life_s) as systemd,
    ):
        shutil.copytree(stage / "usr/local", folder / "local", symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        for pool in (machine.pool, machine.gtt):
            (pool.folder / "clients").chmod(0o777)
        add_commands(systemd, machine)
        start_servers(systemd, machine)
        # This takes the place of the other tests' drop-in, whose watchdog is too quick for a busy machine.
        systemd.put("systemd/user/vrammon.service.d/test.conf", "[Service]\nStandardError=append:/out/log\n")
        systemd.out("install", "-d", "-o", USER, LOGIN["HOME"])
        systemd.out("systemctl", "start", USER)
        server = HomeServer(systemd, machine)
        eventually(lambda: server.answers(OLLAMA_PORT, "/api/version") and server.answers(LLAMA_PORT, "/models"))
        yield server


def add_commands(systemd, machine):
    commands = machine.folder / "out/bin"
    commands.mkdir()
    programs.install(commands, machine.pool, INSTALLED_PYTHON)
    (commands / "ollama").symlink_to(program("ollama"))
    (commands / "sudo").write_text(SUDO)
    (commands / "sudo").chmod(0o755)
    systemd.out("mv", "/out/bin", "/opt/bin")
    systemd.out("install", "-m", "4755", "/usr/bin/setpriv", "/opt/setpriv")


def start_servers(systemd, machine):
    """Starts each server as a user of its own, as Ollama's installer does."""
    machine.ollama.use_port(OLLAMA_PORT)
    machine.llama.use_port(LLAMA_PORT)
    commands = {"ollama": machine.ollama.command(), "llama": machine.llama.command("--ctx-size", 4096)}
    for name, (argv, environment) in commands.items():
        variables = shlex.join(f"{key}={value}" for key, value in environment.items())
        unit = SERVER_UNIT.format(name=name, variables=variables, command=shlex.join(argv), most_ram=MOST_RAM)
        systemd.put(f"systemd/system/{name}.service", unit)
        systemd.put(f"sysusers.d/{name}.conf", f"u {name} -\n")
        systemd.out("systemd-sysusers", f"{name}.conf")
    systemd.out("systemctl", "daemon-reload")
    systemd.out("systemctl", "start", *commands)
