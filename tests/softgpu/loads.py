"""Reads how each load landed from a server's own log, so that no test has to take vrammon's word for it."""

import re
import threading
from dataclasses import dataclass

OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers")


@dataclass
class Load:
    server: str
    model: str
    # One of loading, whole, spilled (some or all layers are on the CPU), failed and abandoned.
    outcome: str = "loading"
    layers_on_gpu: int | None = None
    layers: int | None = None
    context: int | None = None

    def __str__(self):
        if self.outcome in ("whole", "spilled"):
            return f"{self.layers_on_gpu}/{self.layers} layers"
        return self.outcome


class LoadLog:
    """Follows a log as it grows. A subclass knows one server's lines."""

    server: str
    CONTEXT: re.Pattern
    SUCCEEDED: re.Pattern
    FAILED: re.Pattern

    def __init__(self, path):
        self.path = path
        path.touch()
        self._loads = []
        self._position = 0
        self._lock = threading.Lock()

    def loads(self):
        """Returns every load so far, in the order in which they began."""
        with self._lock, self.path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if line.endswith(b"\n"):
                    self._position += len(line)
                    self._read(line.decode(errors="replace"))
            return list(self._loads)

    def server_stopped(self):
        self.loads()
        with self._lock:
            self._end_unfinished("abandoned")

    def _read(self, line):
        raise NotImplementedError

    def _begin(self, model):
        self._loads.append(Load(self.server, model))
        return self._loads[-1]

    def _end_unfinished(self, outcome, model=None):
        for load in self._loads:
            if load.outcome == "loading" and model in (None, load.model):
                load.outcome = outcome

    def _follow(self, load, line):
        if load.outcome != "loading":
            return
        # A server logs each placement that it tries, and the last one stands.
        if match := OFFLOADED.search(line):
            load.layers_on_gpu, load.layers = map(int, match.groups())
        elif match := self.CONTEXT.search(line):
            load.context = int(match[1])
        elif self.FAILED.search(line):
            load.outcome = "failed"
        elif self.SUCCEEDED.search(line):
            is_whole = load.layers is not None and load.layers_on_gpu == load.layers
            load.outcome = "whole" if is_whole else "spilled"


class OllamaLog(LoadLog):
    """Ollama loads one model at a time, so a line is about the runner that was started last."""

    server = "ollama"
    STARTED = re.compile(r'msg="starting runner".* --model \S*/(sha256-\w+)')
    CONTEXT = re.compile(r"KvSize:([1-9]\d*)")
    SUCCEEDED = re.compile(r"llama runner started")
    FAILED = re.compile(r'msg="(Load failed|error loading llama server)"')

    def __init__(self, path, models_by_blob):
        super().__init__(path)
        self._models_by_blob = models_by_blob

    def _read(self, line):
        if match := self.STARTED.search(line):
            self._end_unfinished("abandoned")
            self._begin(self._models_by_blob.get(match[1], match[1]))
        elif "client connection closed before server finished loading" in line:
            self._end_unfinished("abandoned")
        elif self._loads:
            self._follow(self._loads[-1], line)


class RouterLog(LoadLog):
    """llama.cpp's router loads models side by side, and puts a child's port before each of that child's lines."""

    server = "llama"
    STARTED = re.compile(r"spawning server instance with name=(\S+) on port (\d+)")
    FROM_CHILD = re.compile(r"\[ *(\d+)\]")
    CONTEXT = re.compile(r"llama_context: n_ctx += (\d+)")
    SUCCEEDED = re.compile(r"initializing slots")
    FAILED = re.compile(r"failed to reload model")
    EXITED = re.compile(r"instance name=(\S+) exited with status (-?\d+)")

    def __init__(self, path):
        super().__init__(path)
        self._by_port = {}

    def child_died(self, living_ports):
        """Marks as failed each unfinished load whose child is not among the living."""
        with self._lock:
            for port, load in self._by_port.items():
                if load.outcome == "loading" and port not in living_ports:
                    load.outcome = "failed"

    def _read(self, line):
        if match := self.STARTED.search(line):
            self._by_port[match[2]] = self._begin(match[1])
        elif match := self.EXITED.search(line):
            # The last lines of a child that fails are often lost, so the router's own line decides.
            self._end_unfinished("abandoned" if match[2] == "0" else "failed", model=match[1])
        elif (match := self.FROM_CHILD.match(line)) and match[1] in self._by_port:
            port = match[1]
            if "server is exiting sleeping state" in line:
                self._by_port[port] = self._begin(self._by_port[port].model)
            self._follow(self._by_port[port], line)
