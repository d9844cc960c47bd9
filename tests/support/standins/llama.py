"""The servers whose unload cuts a request: llama.cpp's router, llama-swap and LM Studio."""

import json

from tests.support.standins.base import StandIn
from vrammon.values.text import GIB


class LlamaCpp(StandIn):
    kind, drains, has_slots = "llama.cpp", False, True
    arguments = ()
    load_error = {"error": {"code": 500, "message": "model name=x failed to load", "type": "server_error"}}  # noqa: RUF012

    def guards(self, path):
        return path != "/models"

    def route(self, request):
        name = request.query.get("model") if request.method == "GET" else (request.body or {}).get("model")
        match request.path:
            case "/props":
                return 200, {"role": "router"}
            case "/models":
                return 200, {"data": [self._entry(name, self.models.get(name)) for name in list(self.offered)]}
            case "/slots" | "/models/unload" if name not in self.models:
                return 400, {"error": {"code": 400, "message": "model is not loaded"}}
            case "/slots" if self.has_slots:
                model = self.models[name]
                model.status = "loaded"  # even autoload=false wakes one that sleeps
                return 200, [{"is_processing": False}, {"is_processing": model.busy or model.running > 0}]
            case "/slots":
                return 501, {"error": {"message": "This server does not support slots endpoint."}}
            case "/models/unload":
                self.unload(name)
                return 200, {"success": True}
            case "/v1/chat/completions":
                return self.infer(name)
        return super().route(request)

    def _entry(self, name, model):
        if model is None:  # each try has a new port
            tries = self.failed.count(name)
            arguments = ["--port", str(tries), *self.arguments]
            return {"id": name, "status": {"value": "unloaded", "args": arguments, "failed": tries > 0}}
        status = {"value": getattr(model, "status", "loaded"), "args": ["--port", str(getattr(model, "port", 0))]}
        return {"id": name, "aliases": [], "status": status, "meta": {"size": model.size}}


class LlamaSwap(StandIn):
    kind, drains, names_requests = "llama-swap", False, True
    load_error = {"src": "llama-swap", "error": {"message": "upstream command exited prematurely"}}  # noqa: RUF012

    def bring_up(self, name):
        for other in list(self.models):
            self.drop(other)
        super().bring_up(name)

    def route(self, request):
        match request.path.split("/")[1:]:
            case ["running"]:
                entries = [{"model": name, "state": "ready", "cmd": "server --api-key s3cret"} for name in self.models]
                return 200, {"running": entries}
            case ["v1", "models"]:
                return 200, {"data": [{"id": name} for name in self.offered]}
            case ["api", "events"]:
                return self._events
            case ["unload"] | ["api", "models", "unload"] | ["api", "models", "unload", ""]:
                for name in list(self.models):
                    self.unload(name)
                return 200, b"OK"
            case ["api", "models", "unload", *parts]:
                self.unload("/".join(parts))
                return 200, b"OK"
            case ["v1", "chat", "completions"]:
                return self.infer(request.body["model"])
        return super().route(request)

    def _events(self, handler):
        """The log comes first, and the stream never ends."""
        requests = [{"model": name} for name, model in self.models.items() if model.busy or model.running]
        flights = {"total": len(requests)} | ({"requests": requests} if self.names_requests else {})
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        for kind, data in (("logData", {"data": "x" * 100_000}), ("inflight", flights)):
            message = json.dumps({"type": kind, "data": json.dumps(data)}, separators=(",", ":"))
            handler.wfile.write(f"event:message\ndata:{message}\n\n".encode())
        handler.hang()


class LmStudio(StandIn):
    """By its documentation alone."""

    kind, drains = "lmstudio", False
    load_error = {"error": {"message": "Failed to load model"}}  # noqa: RUF012

    def route(self, request):
        match request.path:
            case "/api/v1/models":
                return 200, {"models": [self._entry(*each) for each in list(self.offered.items())]}
            case "/api/v1/models/unload":
                self.unload(request.body["instance_id"])
                return 200, request.body
            case "/v1/chat/completions":
                return self.infer(request.body["model"])
        return 200, {"error": f"Unexpected endpoint or method. ({request.method} {request.path})"}

    def _entry(self, name, size):
        return {"key": name, "size_bytes": int(size * GIB), "loaded_instances": [{"id": name}] * (name in self.models)}
