"""A small server with Ollama's routes, whose models are PyTorch tensors. A model's name is its size: `512:mib`.

It runs in the Python that has PyTorch, so it uses nothing else, and nothing newer than Python 3.8.
Without --port, it only prints what PyTorch finds. With it, it prints that once it listens, and ends with its stdin.
"""

import argparse
import json
import os
import sys
import threading
import time
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
TICK_S = 0.2  # an idle card may fall asleep after a second, and then has no figures


def find_runtime():
    """The vendor, PyTorch's name for the device, and the runtime's version."""
    if torch.cuda.is_available():
        hip = getattr(torch.version, "hip", None)
        return ("amd", "cuda", f"ROCm {hip}") if hip else ("nvidia", "cuda", f"CUDA {torch.version.cuda}")
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        return "intel", "xpu", "XPU"
    return None, None, "no GPU"


class Models:
    def __init__(self, device):
        self.device, self.runtime = device, getattr(torch, device)
        self.loaded, self.expiries, self.lock = {}, {}, threading.Lock()
        self.loaded_at = self.unloaded_at = None
        self.small = self.allocate(4096)  # so that the runtime's own context is there before any model

    def allocate(self, size):
        tensor = torch.ones(size, dtype=torch.uint8, device=self.device)
        self.runtime.synchronize()
        return tensor

    def load(self, name):
        with self.lock:
            if name not in self.loaded:
                self.loaded_at, self.loaded[name] = time.monotonic(), self.allocate(size_of(name))
            self.expiries[name] = (datetime.now(timezone.utc) + timedelta(hours=1)).isoformat()  # noqa: UP017

    def unload(self, name):
        with self.lock:
            self.loaded.pop(name, None)
            self.runtime.empty_cache()
            self.unloaded_at = time.monotonic()

    def listing(self):
        with self.lock:
            sizes = {name: size_of(name) for name in self.loaded}
        return [
            {"name": name, "size": size, "size_vram": size, "digest": name, "expires_at": self.expiries[name]}
            for name, size in sizes.items()
        ]

    def keep_awake(self):
        while True:
            self.small.fill_(1)
            self.runtime.synchronize()
            time.sleep(TICK_S)


def size_of(name):
    return int(name.partition(":")[0]) * 2**20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = self.server.models
        routes = {
            "/api/version": {"version": "0.24.0"},
            "/api/ps": {"models": models.listing()},
            "/api/tags": {"models": []},
            "/times": {"loaded_at": models.loaded_at, "unloaded_at": models.unloaded_at},
        }
        self.reply(routes.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/api/generate":
            self.reply({} if self.path == "/api/show" else None)
        elif body.get("keep_alive") == 0:
            self.server.models.unload(body["model"])
            self.reply({"done": True, "done_reason": "unload"})
        else:
            self.server.models.load(body["model"])
            self.reply({"done": True, "done_reason": "stop"})

    def reply(self, answer):
        data = json.dumps({"error": "not found"} if answer is None else answer).encode()
        self.send_response(404 if answer is None else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def serve(port, device):
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    models = server.models = Models(device)
    for work in (server.serve_forever, models.keep_awake):
        threading.Thread(target=work, daemon=True).start()
    return {
        "devices": models.runtime.device_count(),
        "total": models.runtime.get_device_properties(0).total_memory,
        "masks": {name: os.environ[name] for name in MASKS if name in os.environ},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    port = parser.parse_args().port
    vendor, device, runtime = find_runtime()
    facts = {"vendor": vendor, "version": f"PyTorch {torch.__version__} ({runtime})"}
    if port and not vendor:
        sys.exit("PyTorch sees no GPU under this mask")
    facts.update(serve(port, device) if port else {})
    print(json.dumps(facts), flush=True)
    if port:
        sys.stdin.read()
        os._exit(0)  # a runtime may crash if Python shuts down under a thread that is using it
