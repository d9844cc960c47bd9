"""Ollama, and the servers that imitate it."""

import time
from datetime import UTC, datetime

from tests.support.standins.base import StandIn
from vrammon.values.text import GIB

LOCAL_NAMES = ("127.0.0.1", "localhost")
RESERVE_GIB = 457 / 1024  # What it leaves free.


class Ollama(StandIn):
    kind, version = "ollama", "0.24.0"
    tags = None  # By default, what it offers.
    default_context = None  # Without one, it lists no context for a request that sets none, as older versions do.
    load_error = {"error": "failed to allocate memory for model"}  # noqa: RUF012

    def __init__(self, card=None):
        super().__init__(card)
        # By a model's name: the `blob` of its weights, its Modelfile's `num_ctx`, and more fields for /api/show.
        self.blobs = {}
        self.contexts = {}
        self.shown = {}
        self._options = {}

    def bring_up(self, name):
        """Short of memory it unloads its own models. Then it puts layers on the CPU, or fails if num_gpu is set."""
        size = self.offered[name]
        options = self._options.get(name, {})
        for other in [each for each, model in self.models.items() if not model.running]:
            if size > self.free - RESERVE_GIB:
                self.drop(other)
        on_gpu = size if options.get("num_gpu", -1) > 0 else min(size, max(0, self.free - RESERVE_GIB))
        if on_gpu > self.free:
            self.failed.append(name)
            return
        self.hold(name, on_gpu)
        time.sleep(self.load_s)
        self.load(name, on_gpu, size_vram=int(on_gpu * GIB), context=options.get("num_ctx"))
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
                return 200, self._show(name, request.body.get("verbose"))
            case "/api/generate" if request.body.get("keep_alive") == 0 and not request.body.get("prompt"):
                self.unload(name)
                return 200, {"done": True, "done_reason": "unload"}
            case "/api/generate" | "/api/chat" | "/v1/chat/completions":
                return self._answer(name, request)
        return super().route(request)

    def _blob(self, name):
        return self.blobs.get(name) or getattr(self.models.get(name), "blob", "")

    def _show(self, name, is_verbose):
        shown = {"modelfile": f"FROM /blobs/{self._blob(name)}\n", **self.shown.get(name, {})}
        if name in self.contexts:
            shown["parameters"] = f"num_ctx                        {self.contexts[name]}"
        if "model_info" in shown and not is_verbose:
            metadata = shown["model_info"].items()
            shown["model_info"] = {key: None if isinstance(value, list) else value for key, value in metadata}
        return shown

    def _answer(self, name, request):
        """Models with the same weights share a runner, which is started anew for another context."""
        if request.body.get("tools") and "tools" not in self.shown.get(name, {}).get("capabilities", ["tools"]):
            return 400, {"error": f"registry.ollama.ai/library/{name} does not support tools"}
        asked = request.body.get("options") or {} if request.path.startswith("/api/") else {}
        options = {"num_ctx": self.contexts.get(name, self.default_context)} | asked
        for other, model in list(self.models.items()):
            if other != name and not (self._blob(name) and self._blob(name) == self._blob(other)):
                continue
            if getattr(model, "context", self.default_context) == options["num_ctx"]:
                return self.infer(other)
            while model.running and not self.closing.wait(0.01):
                pass
            self.drop(other)
        self._options[name] = options
        return self.infer(name)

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
            "context_length": getattr(model, "context", self.default_context),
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
