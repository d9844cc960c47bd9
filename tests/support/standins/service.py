"""A service that is slow to start, with simulated `systemctl`, `docker` and `podman` commands that run it.

The commands are a shell script, which asks the stand-in through a pair of named pipes in the stand-in's own folder.
"""

import itertools
import json
import os
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

from tests.support.waiting import free_port

# The last argument names the unit or container. flock keeps two commands from sharing the pipes.
SCRIPT = """#!/bin/sh
for name; do :; done
echo "${{0##*/}} $*" >> {folder}/commands
own="{folder}/${{0##*/}}/$name"
if [ ! -d "$own" ]; then
  case "$0 $*" in
    *systemctl*" show "*) echo LoadState=not-found; exit ;;
    *systemctl*) exit ;;
    *) echo "Error: No such container: $name" >&2; exit 1 ;;
  esac
fi
exec 9>"$own/lock"; flock 9
echo "$$ $*" > "$own/ask"
# A command that was killed has left its answer unread.
while read -r asker status && [ "$asker" != $$ ]; do :; done < "$own/answer"
if [ "$status" = 0 ]; then cat "$own/output"; else cat "$own/output" >&2; fi
exit "$status"
"""


class Managers:
    """Puts the simulated commands in `folder/bin`, which must be on the PATH."""

    def __init__(self, folder, programs=("systemctl", "docker", "podman")):
        self.folder = folder / "managers"
        self.folder.mkdir()
        (self.folder / "commands").touch()
        # This is where a user's systemd keeps a link for each unit that runs.
        self.links = folder / "run/systemd/units"
        self.links.mkdir(parents=True)
        (folder / "bin").mkdir(exist_ok=True)
        for program in programs:
            (folder / "bin" / program).write_text(SCRIPT.format(folder=self.folder))
            (folder / "bin" / program).chmod(0o755)
        self._services = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self._services:
            service.close()

    def add(self, name, program="systemctl", card=None, gib=0):
        service = SlowService(self, name, program, card, gib)
        self._services.append(service)
        return service

    @property
    def commands(self):
        return (self.folder / "commands").read_text().splitlines()


class SlowService:
    """As llama-server does, it opens its port at once and answers 503 until it has loaded."""

    def __init__(self, managers, name, program, card, gib):
        self.name = name
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.load_s = 0.2
        # One of "fine", "crash" (it ends during its start), "hang" (it never loads) and "denied" (polkit says no).
        self.behaviour = "fine"
        self.removes_itself = False  # It was made with --rm, or is a transient unit.
        self.replies = {}  # By path: the status, the headers and the body.
        self.requests = []  # The method, the path and the headers of each.
        self.main_pid = None  # A test with a simulated /proc sets this.
        self.starts = 0
        self.gib_until_used = None  # With this, it holds only so much until its first POST.
        self.ready_at = None
        self._program = program
        self._card = card
        self._gib = gib
        self._link = managers.links / f"invocation:{name}"
        self._runs = itertools.count(1)
        self._server = None
        self._process = None
        self._folder = managers.folder / program / name
        self._folder.mkdir(parents=True)
        for pipe in ("ask", "answer"):
            os.mkfifo(self._folder / pipe)
        # With both ends open here, neither side blocks in open(), and a command that is killed breaks no pipe.
        self._questions = os.open(self._folder / "ask", os.O_RDWR)
        self._answers = os.open(self._folder / "answer", os.O_RDWR)
        self._listener = threading.Thread(target=self._answer_commands)
        self._listener.start()

    def entry(self, **more):
        key = "unit" if self._program == "systemctl" else "container"
        return {"kind": "service", key: self.name, "url": self.url, "health": "/health"} | more

    @property
    def is_running(self):
        return self._server is not None

    def start(self):
        if self.is_running:
            return
        self.starts += 1
        if self.behaviour == "crash":
            return
        self.ready_at = float("inf") if self.behaviour == "hang" else monotonic() + self.load_s
        # A container's state names a process, whose end is how vrammon notices a stop.
        self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        self._link.symlink_to(f"run{next(self._runs)}")
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self._server.service = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,)).start()
        self._hold(self._gib if self.gib_until_used is None else self.gib_until_used)

    def load_weights(self):
        self._hold(self._gib)

    def stop(self):
        if self.is_running:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
            self._process.communicate()
            self._link.unlink()
            self._hold(0)

    def close(self):
        os.write(self._questions, b"close\n")
        self._listener.join()
        self.stop()
        os.close(self._answers)

    def paths(self):
        return [path for _, path, _ in self.requests]

    def _hold(self, gib):
        if self._card:
            self._card.hold(self.name, gib)

    def _answer_commands(self):
        with open(self._questions) as questions:
            while (words := questions.readline().split()) != ["close"]:
                status, output = self._run(words)
                (self._folder / "output").write_text(output)
                os.write(self._answers, f"{words[0]} {status}\n".encode())

    def _run(self, words):
        if "show" in words:
            return 0, self._unit_properties()
        if '{"name":' in words:
            ports = {"80/tcp": [{"HostIp": "", "HostPort": str(self.port)}], "81/tcp": None}
            return 0, json.dumps(
                {"name": f"/{self.name}", "removes_itself": self.removes_itself, "labels": None, "ports": ports}
            )
        if "inspect" in words:
            status = f"running {self._process.pid} 0" if self.is_running else "exited 0 1"
            return 0, f"state /{self.name} {status} {json.dumps(self.removes_itself)}\n"
        if self.behaviour == "denied":
            return 1, f"Failed to start {self.name}: Interactive authentication required.\n"
        if "start" in words:
            self.start()
        else:
            self.stop()
        return 0, ""

    def _unit_properties(self):
        properties = {"Id": self.name, "LoadState": "loaded", "Transient": "yes" if self.removes_itself else "no"}
        if self.is_running:
            properties |= {
                "ActiveState": "active",
                "MainPID": self.main_pid or self._process.pid,
                "InvocationID": self._link.readlink(),
            }
        else:
            properties |= {"ActiveState": "failed", "Result": "exit-code", "ExecMainStatus": 1}
        return "".join(f"{name}={value}\n" for name, value in properties.items())


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        service = self.server.service
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        service.requests.append((self.command, self.path, dict(self.headers)))
        status, headers, body = service.replies.get(self.path.partition("?")[0], (200, {}, self.path.encode()))
        if monotonic() < service.ready_at:
            status, headers, body = 503, {}, b"Loading model"
        elif self.command == "POST" and service.gib_until_used is not None:
            service.load_weights()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass
