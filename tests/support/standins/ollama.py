"""Ollama, and the servers that imitate it."""

import time
from datetime import UTC, datetime

from tests.support.standins.base import StandIn
from vrammon.values.text import GIB

LOCAL_NAMES = ("127.0.0.1", "localhost")


class Ollama(StandIn):
    kind, version = "ollama", "0.24.0"
    tags = None  # by default, what it offers

    def bring_up(self, name):
        """Short of memory it unloads its own models, and then puts layers on the CPU."""
        for other in [each for each, model in self.models.items() if not model.running]:
            if self.offered[name] > self.free:
                self.drop(other)
        size = self.offered[name]
        on_gpu = min(size, max(0, self.free - 0.25))
        self.hold(name, on_gpu)
        time.sleep(self.load_s)
        self.load(name, on_gpu, size_vram=int(on_gpu * GIB))
        self.models[name].size = int(size * GIB)

    def route(self, request):
        name = (request.body or {}).get("model", "")
        name = next((each for each in self.offered if each in (name, name.removesuffix(":latest"))), name)
        origin = request.headers.get("Origin", "http://localhost").partition("//")[2]
        if not all(each.partition(":")[0] in LOCAL_NAMES for each in (request.headers["Host"], origin)):
            return 403, b""
        match request.path:
            case "/api/version":
                return 200, {"version": self.version}
            case "/api/ps":
                return 200, {"models": [self._entry(name, model) for name, model in list(self.models.items())]}
            case "/api/tags":
                offered = [{"name": name, "size": int(size * GIB)} for name, size in list(self.offered.items())]
                return 200, {"models": offered if self.tags is None else list(self.tags)}
            case "/api/show" if name in self.offered:
                return 200, {"modelfile": f"FROM /blobs/{getattr(self.models.get(name), 'blob', '')}\n"}
            case "/api/generate" if request.body.get("keep_alive") == 0 and not request.body.get("prompt"):
                self.unload(name)
                return 200, {"done": True, "done_reason": "unload"}
            case "/api/generate" | "/api/chat" | "/v1/chat/completions":
                return self.infer(name)
        return super().route(request)

    def _entry(self, name, model):
        """Only a model that has been asked to go, or has expired, shows that it is busy."""
        is_overdue = model.busy or model.is_asked_to_go
        expires = datetime.fromtimestamp(model.used + (-1 if is_overdue and self.obeys else 300), UTC)
        return {
            "name": name,
            "size": model.size,
            "size_vram": getattr(model, "size_vram", model.size),
            "digest": getattr(model, "digest", name),
            "expires_at": getattr(model, "expires_at", expires.strftime("%Y-%m-%dT%H:%M:%S.%f123Z")),
        }


class LocalAi(StandIn):
    """Its `keep_alive: 0` unloads nothing."""

    def route(self, request):
        match request.path:
            case "/system":
                return 200, {"backends": [], "loaded_models": [{"id": name} for name in self.models]}
            case "/api/version":
                return 200, {"version": "0.9.0"}
            case "/api/ps":
                return 200, {"models": [{"name": name, "size": 0, "size_vram": 0} for name in self.models]}
        return super().route(request)
