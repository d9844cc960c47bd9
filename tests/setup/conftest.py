"""`setup` contacts what it finds and runs systemctl, so it gets a machine, a network and a systemctl of its own."""

import ctypes
import os
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml

from tests.support.in_process import call
from tests.support.product import VRAMMON
from tests.support.standins import Ollama
from tests.support.waiting import program, require
from vrammon.plumbing.threads import THREADS

CLONE_NEWNET = 0x40000000
USER = 1000


@pytest.fixture(autouse=True)
def has_own_network():
    """Where that is allowed, this thread and whatever it starts have a loopback that nobody else is on."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as usual:
        if libc.unshare(CLONE_NEWNET):
            yield False
            return
        try:
            subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
            yield True
        finally:
            THREADS.retire_idle()
            assert libc.setns(usual.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def own_network(has_own_network):
    require(has_own_network, "root, for a network in which the servers' usual ports are its own")


class Host:
    """A simulated machine's processes and listeners, and `setup` on it."""

    def __init__(self, folder, machine, monkeypatch):
        self.folder, self.machine, self._monkeypatch, self._listeners = folder, machine, monkeypatch, []
        self.config, self.unit = folder / "config/vrammon/vrammon.yaml", folder / "config/systemd/user/vrammon.service"
        (folder / "bin").mkdir()
        for name in ("systemctl", "systemd-sysusers"):
            refusal = f'case "$*" in *"$(cat {folder}/refused 2>/dev/null || echo never)"*) echo no >&2; exit 1; esac'
            (folder / "bin" / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {folder}/calls\n{refusal}\n')
            (folder / "bin" / name).chmod(0o755)
        for name in ("docker", "podman"):  # The real ones would reach this machine's engine, or set up its storage.
            (folder / "bin" / name).write_text("#!/bin/sh\nexit 1\n")
            (folder / "bin" / name).chmod(0o755)
        monkeypatch.delenv("VRAMMON_CONFIG")
        monkeypatch.setattr(sys, "argv", [VRAMMON])
        self.act_as(USER)

    def act_as(self, uid):
        self._monkeypatch.setattr(os, "geteuid", lambda: uid)

    def refuse(self, verb):
        (self.folder / "refused").write_text(verb)

    def listen(self, port, uid=USER, host="0100007F"):
        self._listeners.append(f"0: {host}:{port:04X} 00000000:0000 0A 0:0 00:0 0 {uid} 0 {port}")
        self.machine.put("proc/net/tcp", "\n".join(self._listeners))

    def add(self, pid, name, port=None, *arguments, uid=USER, hidden=False, **more):
        """A hidden process's descriptors may not be read."""
        self.machine.add_process(pid, name, arguments=arguments, **more)
        self.machine.put(f"proc/{pid}/status", f"Uid:\t{uid}\t{uid}")
        if not hidden:
            self.machine.link(f"proc/{pid}/fd/9", f"socket:[{port or 1}]")
        if port:
            self.listen(port, uid)

    def write(self, text):
        self.config.parent.mkdir(parents=True, exist_ok=True)
        self.config.write_text(text)

    def run(self, command, *arguments, typed=None):
        return call(command, "--root", self.machine.root, *arguments, typed=typed)

    def setup(self, *arguments):
        done = self.run("setup", "--yes", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def proposed(self, *arguments):
        done = self.run("setup", "--print", *arguments)
        assert done.returncode == 0, done.stderr
        return (yaml.safe_load(done.stdout) or {}).get("servers") or []

    @property
    def changes(self):
        """What systemd was told, apart from questions."""
        with suppress(FileNotFoundError):
            return [line for line in (self.folder / "calls").read_text().splitlines() if "show-" not in line]
        return []


@pytest.fixture
def host(folder, machine, card, monkeypatch):
    return Host(folder, machine, monkeypatch)


@pytest.fixture
def ollama_standin(host, standins):
    server = standins.start(Ollama)
    host.add(10, "ollama", server.port, "serve")
    return server
