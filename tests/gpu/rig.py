"""A daemon and servers of the test's own. Their configuration, socket and state lie in one temporary folder."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress

from tests.gpu.finding_torch import SERVER, facts_in

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FROM_SYSTEMD = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "JOURNAL_STREAM")
START_S, ANSWER_S, STOP_S = 60, 30, 5


class Failed(Exception):
    pass


def call(port, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with OPENER.open(request, timeout=ANSWER_S) as reply:
        return json.load(reply)


def wait_until(look, is_right, patience_s):
    """Returns what it saw last, right or not."""
    deadline = time.monotonic() + patience_s
    while not is_right(seen := look()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return seen


def free_ports(*names):
    with ExitStack() as stack:
        probes = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: probe.getsockname()[1] for name, probe in probes.items()}


class Rig:
    def __init__(self, folder, root):
        self.folder, self.root = folder, root
        self.ports, self.processes = free_ports("daemon", "gate", "first", "second"), {}
        self._environment = {name: value for name, value in os.environ.items() if name not in FROM_SYSTEMD}
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=STOP_S)
            process.kill()

    def configure(self, **more):
        settings = {
            "listen": f"127.0.0.1:{self.ports['daemon']}",
            "control_socket": str(self.folder / "control.sock"),
            "state_dir": str(self.folder / "state"),
            "interval": "100ms",
            "eviction": {"min_idle": 0, "max_wait": "20s"},
        }
        (self.folder / "vrammon.yaml").write_text(json.dumps(settings | more))

    def reload(self, **more):
        earlier = self.log("daemon").count("reloaded")
        self.configure(**more)
        self.processes["daemon"].send_signal(signal.SIGHUP)
        self._wait_for("daemon", lambda text: text.count("reloaded") > earlier)

    def server_entry(self, name, **more):
        return {"kind": "ollama", "name": name, "url": f"http://127.0.0.1:{self.ports[name]}", **more}

    def run(self, command, *arguments):
        argv, environment = self._argv(command, *arguments), self._environment
        done = subprocess.run(argv, capture_output=True, text=True, timeout=START_S, env=environment)
        if done.returncode:
            raise Failed(f"`vrammon {command}` exited with {done.returncode}: {done.stderr}")
        return done.stdout

    def start_daemon(self):
        self._start("daemon", "run")
        self._wait_for("daemon", lambda text: "listening" in text)

    def start_servers(self, python, gpu, *names):
        """Through `vrammon exec`. Returns what PyTorch sees in each."""
        for name in names:
            self._start(name, "exec", "--gpu", gpu, "--", python, SERVER, "--port", self.ports[name])
        return [self._wait_for(name, lambda text: facts_in(text.split("\n")[:-1])) for name in names]

    def gpu(self, gpu):
        return next(each for each in call(self.ports["daemon"], "/api/v1/status")["gpus"] if each["id"] == gpu)

    def receipts(self):
        return call(self.ports["daemon"], "/api/v1/history")["receipts"]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def _argv(self, command, *arguments):
        options = ("--config", self.folder / "vrammon.yaml", "--root", self.root)
        return [sys.executable, "-m", "vrammon", command, *map(str, (*options, *arguments))]

    def _start(self, name, *arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                self._argv(*arguments), stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._environment
            )

    def _wait_for(self, name, find):
        process = self.processes[name]
        found = wait_until(lambda: find(self.log(name)), lambda found: found or process.poll() is not None, START_S)
        if not found:
            raise Failed(f"the {name} process did not get ready: {self.log(name)[-300:]}")
        return found
