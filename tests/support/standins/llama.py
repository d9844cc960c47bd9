"""A stand-in for llama.cpp's router."""

import threading
import time
from contextlib import suppress
from itertools import pairwise

from tests.support.standins.base import StandIn

FIT_TARGET_GIB = 1  # What --fit leaves free.


class LlamaCpp(StandIn):
    """With its default `arguments`, a load that lacks room fails. Without them it spills, and only `spilled` tells."""

    kind, drains, has_slots = "llama.cpp", False, True
    arguments = ("--fit", "off")
    max_models = 4
    misses_failures = False  # Build 9222 often misses a child's end. It then lists it as loading, and never answers.
    load_error = {"error": {"code": 500, "message": "model name=x failed to load", "type": "server_error"}}  # noqa: RUF012

    def __init__(self, card=None):
        super().__init__(card)
        self.spilled = []
        self._starting = set()

    def guards(self, path):
        return path != "/models"

    def bring_up(self, name):
        """It makes room by the number of its models, never by their size."""
        while self.max_models and len(self.models) >= self.max_models:
            self.drop(min(self.models, key=lambda each: self.models[each].used))
        size = self.offered[name]
        on_gpu = min(size, max(0, self.free - FIT_TARGET_GIB)) if self._fits() else size
        if on_gpu > self.free:
            self.failed.append(name)
            return
        if on_gpu < size:
            self.spilled.append(name)
        self.hold(name, on_gpu)
        time.sleep(self.load_s)
        self.load(name, on_gpu)

    def route(self, request):
        name = request.query.get("model") if request.method == "GET" else (request.body or {}).get("model")
        match request.path:
            case "/props":
                return 200, {"role": "router", "max_instances": self.max_models}
            case "/models":
                return 200, {"data": [self._entry(name, self.models.get(name)) for name in list(self.offered)]}
            case "/models/load" if name in self.models or name in self._starting:
                return 400, {"error": {"code": 400, "message": "model is already running"}}
            case "/models/load" if name in self.offered:
                # It answers before it loads.
                self._starting.add(name)
                threading.Thread(target=self._start, args=(name,), daemon=True).start()
                return 200, {"success": True}
            case "/models/unload" if name in self._starting:
                self._starting.discard(name)
                return 200, {"success": True}
            case "/slots" | "/models/unload" if name not in self.models:
                return 400, {"error": {"code": 400, "message": "model is not loaded"}}
            case "/slots" if self.has_slots:
                model = self.models[name]
                model.status = "loaded"  # Even autoload=false wakes one that sleeps.
                return 200, [{"is_processing": False}, {"is_processing": model.busy or model.running > 0}]
            case "/slots":
                return 501, {"error": {"message": "This server does not support slots endpoint."}}
            case "/models/unload":
                self.unload(name)
                return 200, {"success": True}
            case "/v1/chat/completions":
                return self._chat(name)
        return super().route(request)

    def _fits(self):
        return ("--fit", "off") not in pairwise(self.arguments) and "--n-gpu-layers" not in self.arguments

    def _start(self, name):
        # The test may have ended, and its card with it.
        with self._loading, suppress(OSError):
            self.bring_up(name)
        if name in self.models or not self.misses_failures:
            self._starting.discard(name)

    def _chat(self, name):
        status, body = self.infer(name)
        if self.misses_failures and body == self.load_error:
            self._starting.add(name)
            return lambda handler: handler.hang()
        return status, body

    def _entry(self, name, model):
        if model:
            arguments = ["--port", str(getattr(model, "port", 0)), *self.arguments]
            status = {"value": getattr(model, "status", "loaded"), "args": arguments}
            return {"id": name, "aliases": [], "status": status, "meta": {"size": model.size}}
        # Each try has a new port.
        tries = self.failed.count(name)
        arguments = ["--port", str(tries), *self.arguments]
        if name in self._starting:
            return {"id": name, "status": {"value": "loading", "args": arguments}}
        return {"id": name, "status": {"value": "unloaded", "args": arguments, "failed": tries > 0}}
