"""A real Ollama and a real llama.cpp router, on the CPU. A simulated GPU's counter follows their runners' RSS."""

import fcntl
import hashlib
import json
import os
import signal
import subprocess
import threading
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.machines import DGPU
from tests.support.product import OPENER, http
from tests.support.waiting import eventually, free_port, program
from vrammon.values.text import GIB

MODEL_MIB = 200
CARD_GIB = 4
# Bytes for each process of a server. The models need far less, but each thread's stack counts too.
MOST_RAM = 3 * GIB


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Written once for all the workers, each file with its digest beside it."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "weights"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for seed, file in enumerate((folder / "first.gguf", folder / "second.gguf")):
            if not file.with_suffix(".sha256").exists():
                from tests.support.make_gguf import write

                write(str(file), MODEL_MIB, seed, embedding=False)
                file.with_suffix(".sha256").write_text(hashlib.sha256(file.read_bytes()).hexdigest())
    return folder


@contextmanager
def serving(argv, environment, url, log):
    """Runs a server with a limit on its RAM, and with none of the user's settings. Its home is the log's folder."""
    # RLIMIT_DATA needs no privilege, children inherit it, and it counts neither mapped files nor reserved addresses.
    argv = [program("prlimit"), f"--data={MOST_RAM}", *argv]
    environment = {"PATH": os.environ["PATH"], "HOME": str(log.parent)} | environment
    with log.open("a") as file:
        process = subprocess.Popen(argv, env=environment, stdout=file, stderr=file, start_new_session=True)

    def answers():
        assert process.poll() is None, log.read_text(errors="replace")
        return http(url)[0] == 200

    try:
        eventually(answers)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class RealServer:
    def __init__(self, kind, url, process):
        self.entry, self.url, self.process = {"kind": kind, "url": url}, url, process
        self._strangers = set()

    def ask(self, path, body=None):
        status, text = http(self.url + path, body)
        assert status == 200, text
        return json.loads(text)

    def runners(self):
        """The RSS of each child, by pid."""
        sizes = {}
        present = set(filter(str.isdigit, os.listdir("/proc")))
        self._strangers &= present
        for pid in present - self._strangers:
            with suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                if int(fields[1]) == self.process.pid:
                    sizes[int(pid)] = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
                else:
                    self._strangers.add(pid)
        return sizes


class RealOllama(RealServer):
    def use(self, name):
        self.ask("/api/generate", {"model": name, "prompt": "a", "stream": False, "options": {"num_predict": 1}})

    def loaded(self):
        return sorted(model["name"] for model in self.ask("/api/ps")["models"])


class RealRouter(RealServer):
    def use(self, name):
        self.ask("/models/load", {"model": name})
        eventually(lambda: name in self.loaded())

    def loaded(self):
        return sorted(model["id"] for model in self.ask("/models")["data"] if model["status"]["value"] == "loaded")

    def stream(self, name, tokens):
        body = {"model": name, "prompt": "a", "n_predict": tokens, "stream": True}
        return OPENER.open(urllib.request.Request(f"{self.url}/completion", json.dumps(body).encode()), timeout=120)


@pytest.fixture
def ollama(folder, weights):
    port = free_port()
    environment = {
        "OLLAMA_MODELS": str(folder / "ollama"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "4",
    }
    url = f"http://127.0.0.1:{port}"
    with serving([program("ollama"), "serve"], environment, url, folder / "ollama.log") as process:
        server = RealOllama("ollama", url, process)
        for file in weights.glob("*.gguf"):
            digest = file.with_suffix(".sha256").read_text()
            (folder / f"ollama/blobs/sha256-{digest}").symlink_to(file)
            parameters = {"num_thread": 1, "num_gpu": 0}
            model = {"model": file.stem, "files": {file.name: f"sha256:{digest}"}, "parameters": parameters}
            server.ask("/api/create", model | {"stream": False})
        yield server


@contextmanager
def real_router(folder, weights):
    port = free_port()
    argv = [program("llama-server"), "--host", "127.0.0.1", "--port", str(port), "--models-dir", str(weights)]
    argv += ["--offline", "--no-mmap", "-t", "1", "-c", "1024"]
    url = f"http://127.0.0.1:{port}"
    with serving(argv, {"LLAMA_CACHE": str(folder / "cache")}, f"{url}/models", folder / "router.log") as process:
        yield RealRouter("llama.cpp", url, process)


@pytest.fixture
def router(folder, weights):
    with real_router(folder, weights) as router:
        yield router


class RssGpu:
    """A simulated APU limited by host RAM, where models on the CPU count. Its GTT is the runners' RSS and `other`."""

    def __init__(self, machine):
        self.machine, self.servers, self.other = machine, [], 0
        self.size = CARD_GIB * GIB
        machine.add_amd(DGPU, 0x1586, 110501, (0, GIB // 2), (0, 2 * self.size))
        self._stop, self._lock = threading.Event(), threading.Lock()
        self.update()
        self._thread = threading.Thread(target=self._follow)
        self._thread.start()

    def models_rss(self):
        return sum(size for server in self.servers for size in server.runners().values())

    def leave(self, available):
        """Another program takes all but this."""
        self.other = self.size - self.models_rss() - available
        self.update()

    def update(self):
        with self._lock:
            used = self.models_rss() + self.other
            self.machine.set_used(DGPU, "gtt", used)
            self.machine.set_host(self.size, max(0, self.size - used), GPUReclaim=0)

    def close(self):
        self._stop.set()
        self._thread.join()

    def _follow(self):
        while not self._stop.wait(0.05):
            self.update()


@pytest.fixture
def rss_gpu(machine):
    gpu = RssGpu(machine)
    yield gpu
    gpu.close()
