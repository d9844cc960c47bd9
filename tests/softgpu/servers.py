"""The real Ollama and the real llama.cpp router on the software GPU, and requests to them."""

import hashlib
import json
import urllib.error
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from tests.softgpu.loads import Load, OllamaLog, RouterLog
from tests.support.product import OPENER
from tests.support.real_servers import RealOllama, RealRouter, serving
from tests.support.waiting import eventually, free_port, is_running, program

# Seconds that a request may stay silent. When a child fails to load, llama.cpp's router often never answers.
TIMEOUT_S = 90


@dataclass(frozen=True)
class Answer:
    # This is None if no answer came, or if it was cut.
    status: int | None
    text: str
    # The load that served the request, which an earlier request may have caused. None unless the status is 200.
    load: Load | None = None

    @property
    def is_whole(self):
        """Whether the request was answered with every layer on the GPU."""
        return self.load is not None and self.load.outcome == "whole"

    def __str__(self):
        return str(self.load or f"{self.status or 'no answer'}: {self.text[:200]}")


class Server:
    """What both servers share. Any thread may send requests."""

    def __init__(self, kind, log, environment):
        super().__init__(kind, url=None, process=None)
        self.use_port(free_port())
        self.log = log
        # The gate's URL while the daemon has a gate before this server.
        self.gate = None
        # Whether vrammon cannot read its environment, as when it runs as another user or in a container.
        self.is_secretive = False
        self._environment = environment
        self._running = ExitStack()

    def use_port(self, port):
        """Chooses the port for the next start."""
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.entry["url"] = self.url

    def _start(self, argv, environment, ready_path):
        if self.is_secretive:
            # Root may read any environment, but vrammon looks for the process by its program's name.
            link = self.log.path.with_suffix(".renamed")
            link.unlink(missing_ok=True)
            link.symlink_to(argv[0])
            argv = [str(link), *argv[1:]]
        server = serving(argv, environment, self.url + ready_path, self.log.path)
        self.process = self._running.enter_context(server)

    def stop(self):
        """Kills the server and its runners."""
        self._running.close()
        self.log.server_stopped()

    @property
    def is_running(self):
        return self.process is not None and self.process.returncode is None

    def loads(self):
        return self.log.loads()

    def open(self, model, *, tokens=2, stream=True, direct=False, timeout=TIMEOUT_S, **options):
        """Sends a request, through the gate if there is one, and returns the unread reply. Closing it hangs up."""
        path, body = self._generation(model, tokens, options)
        url = self.url if direct else self.gate or self.url
        data = json.dumps(body | {"stream": stream}).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        try:
            return OPENER.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            return error

    def generate(self, model, *, stream=False, **options):
        """Sends a request as `open` does, reads the reply, and looks up how the model that gave it had landed."""
        try:
            with self.open(model, stream=stream, **options) as reply:
                text = reply.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            return Answer(None, repr(error))
        if reply.status != 200:
            return Answer(reply.status, text)
        return Answer(reply.status, text, self._latest_load(model))

    def unload(self, model):
        """Unloads a model behind vrammon's back, and waits until the server no longer lists it."""
        if model in self.loaded():
            self._request_unload(model)
            eventually(lambda: model not in self.loaded())

    def _latest_load(self, model):
        def has_ended():
            self.loads()
            return load.outcome != "loading"

        # The log can be a little behind the answer.
        load = eventually(lambda: [each for each in self.loads() if each.model == model])[-1]
        eventually(has_ended)
        return load


class Ollama(Server, RealOllama):
    def __init__(self, folder, models, environment):
        self._store = folder / "ollama"
        models_by_blob = {add_to_store(self._store, file): file.stem for file in models.glob("*.gguf")}
        super().__init__("ollama", OllamaLog(folder / "ollama.log", models_by_blob), environment)

    def start(self, **variables):
        argv, environment = self.command()
        self._start(argv, environment | variables, "/api/version")

    def command(self):
        """Returns the arguments and the variables that start the server."""
        environment = {
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(self._store),
            "OLLAMA_NOPRUNE": "1",
            "OLLAMA_NO_CLOUD": "1",
            "GGML_BACKEND_PATH": self._environment["LD_PRELOAD"],
        }
        return [program("ollama"), "serve"], self._environment | environment

    def loaded(self):
        return [name.removesuffix(":latest") for name in super().loaded()]

    def _generation(self, model, tokens, options):
        body = {"model": model, "prompt": "hi", "raw": True}
        if "keep_alive" in options:
            body["keep_alive"] = options.pop("keep_alive")
        return "/api/generate", body | {"options": {"num_predict": tokens} | options}

    def _request_unload(self, model):
        self.ask("/api/generate", {"model": model, "keep_alive": 0})


class Llama(Server, RealRouter):
    def __init__(self, folder, models, environment):
        self._models = models
        self._known_zombies = set()
        super().__init__("llama.cpp", RouterLog(folder / "llama.log"), environment)

    def start(self, *options, **variables):
        argv, environment = self.command(*options)
        self._start(argv, environment | variables, "/models")

    def command(self, *options):
        """Returns the arguments and the variables that start the server."""
        argv = [program("llama-server"), "--host", "127.0.0.1", "--port", self.port, "--models-dir", self._models]
        # The prompt cache would be real RAM. Below verbosity 4, the log does not say where the layers went.
        argv += ["--offline", "--threads", 1, "--cache-ram", 0, "--log-verbosity", 4, *options]
        return [str(word) for word in argv], self._environment

    def loads(self):
        loads = super().loads()
        if self.is_running and any(load.outcome == "loading" for load in loads):
            self._notice_dead_children()
        return loads

    def _notice_dead_children(self):
        """The router often misses the end of a child that fails. It then logs nothing, and leaves a zombie."""
        children = self.runners().keys()
        zombies = {pid for pid in children if not is_running(pid)}
        if zombies - self._known_zombies:
            self._known_zombies |= zombies
            self.log.child_died(living_ports={port_of(pid) for pid in children})

    def _generation(self, model, tokens, options):
        return "/completion", {"model": model, "prompt": "hi", "n_predict": tokens} | options

    def _request_unload(self, model):
        self.ask("/models/unload", {"model": model})


def port_of(pid):
    """Returns the port on the command line of a router's child, or None if the child has ended."""
    try:
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        return words[words.index("--port") + 1]
    except (OSError, ValueError):
        return None


def add_to_store(store, file):
    """Adds a model to Ollama's store, and returns the name of its blob.

    `ollama create` would hash and copy gigabytes of zeros. A load never checks the digest, so any will do.
    """
    config = json.dumps({"model_format": "gguf"}).encode()
    config_digest = hashlib.sha256(config).hexdigest()
    model_digest = hashlib.sha256(file.stem.encode()).hexdigest()
    manifest = {
        "schemaVersion": 2,
        "config": {
            "mediaType": "application/vnd.docker.container.image.v1+json",
            "digest": f"sha256:{config_digest}",
            "size": len(config),
        },
        "layers": [
            {
                "mediaType": "application/vnd.ollama.image.model",
                "digest": f"sha256:{model_digest}",
                "size": file.stat().st_size,
            }
        ],
    }
    blobs = store / "blobs"
    blobs.mkdir(parents=True, exist_ok=True)
    (blobs / f"sha256-{config_digest}").write_bytes(config)
    (blobs / f"sha256-{model_digest}").symlink_to(file)
    tags = store / "manifests/registry.ollama.ai/library" / file.stem
    tags.mkdir(parents=True)
    (tags / "latest").write_text(json.dumps(manifest))
    return f"sha256-{model_digest}"
