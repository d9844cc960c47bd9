"""A stand-in for llama-swap."""

import json
import re

from tests.support.standins.base import StandIn

COMFYUI = "comfyui_auto"
STATIC_FILE = re.compile(r".*\.(js|json|css|png|gif|jpg|jpeg|ico|txt)")
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"


class LlamaSwap(StandIn):
    kind = "llama-swap"
    drains = False
    load_error = {"src": "llama-swap", "error": {"message": "upstream command exited prematurely"}}  # noqa: RUF012
    names_requests = True  # Before version 235 it only counts them.
    marks_types = True  # Older versions list models, aliases and peers alike.
    lists_aliases = False
    is_exclusive = True  # Otherwise its groups let every model stay.
    sends_loading_state = False
    comfyui_jobs = 0

    def __init__(self, card=None):
        super().__init__(card)
        self.aliases = {}  # The model of each.
        self.unlisted = set()
        self.peers = {}  # The peer of each model.
        self.selectors = {}  # The strategy and the targets of each.
        self.profile_pins = {}
        self._unseen = []  # The model of each running request that its in-flight list omits.

    def bring_up(self, name):
        if self.is_exclusive:
            for other in list(self.models):
                self.drop(other)
        super().bring_up(name)

    def route(self, request):
        match request.path.split("/")[1:]:
            case ["running"]:
                entries = [{"model": name, "state": "ready", "cmd": "server --api-key s3cret"} for name in self.models]
                return 200, {"running": entries}
            case ["v1", "models"]:
                return 200, {"data": self._catalogue()}
            case ["api", "profiles"] if self.marks_types:
                return 200, {"active": "work", "profiles": [{"id": "work", "pins": self.profile_pins}]}
            case ["api", "events"]:
                return self._events
            case ["unload"] | ["api", "models", "unload"] | ["api", "models", "unload", ""]:
                for name in list(self.models):
                    self.unload(name)
                return 200, b"OK"
            case ["api", "models", "unload", *parts]:
                self.unload("/".join(parts))
                return 200, b"OK"
            case ["v1", "chat", "completions"] if self.sends_loading_state and request.body.get("stream"):
                return self._stream_with_loading_state
            case ["v1", "chat", "completions"] | ["audioapi", "v1", "tasks", "run"]:
                return self._dispatch(request.body["model"])
            case ["comfyui", "prompt"] if request.method == "GET" and COMFYUI in self.models:
                return 200, {"exec_info": {"queue_remaining": self.comfyui_jobs}}
            case ["comfyui", *parts]:
                return self._pass_on(COMFYUI, may_start=parts != ["ws"])
            case ["upstream", *parts]:
                return self._upstream("/".join(parts))
        return super().route(request)

    def _dispatch(self, name):
        name = self.profile_pins.get(name, name)
        if name in self.selectors:
            strategy, targets = self.selectors[name]
            running = [each for each in targets if strategy == "warm" and self.aliases.get(each, each) in self.models]
            name = (running or targets)[0]
        name = self.aliases.get(name, name)
        if name not in self.offered and any(name in (each, f"{peer}/{each}") for each, peer in self.peers.items()):
            return 200, {"model": name, "done": True}
        return self.infer(name)

    def _upstream(self, path):
        name = next((each for each in (*self.offered, *self.aliases) if path.startswith(f"{each}/")), "")
        return self._pass_on(self.aliases.get(name, name), may_start=not STATIC_FILE.fullmatch(path))

    def _pass_on(self, name, may_start):
        if name in self.offered and name not in self.models and not may_start:
            return 409, {"error": f"model {name} is not loaded"}
        self._unseen.append(name)
        try:
            return self.infer(name)
        finally:
            self._unseen.remove(name)

    def _aliases_of(self, name):
        return [alias for alias, model in self.aliases.items() if model == name]

    def _catalogue(self):
        marks = {}
        for name in set(self.offered) - self.unlisted:
            marks[name] = {"type": "model", "aliases": self._aliases_of(name)}
            if self.lists_aliases:
                marks |= {alias: {"type": "alias", "modelID": name} for alias in self._aliases_of(name)}
        for name, peer in self.peers.items():
            marks[f"{peer}/{name}"] = {"type": "peer", "peerID": peer}
        for name, (strategy, targets) in self.selectors.items():
            marks[name] = {"type": "selector", "strategy": strategy, "targets": targets}
        if not self.marks_types:
            return [{"id": name} for name in sorted(marks)]
        return [{"id": name, "meta": {"llamaswap": marks[name]}} for name in sorted(marks)]

    def _stream_with_loading_state(self, handler):
        """Answers 200 before the load, so that a failure can only be told in the stream."""
        handler.close_connection = True
        handler.wfile.write(STREAM_HEAD + b'data: {"choices":[{"delta":{"reasoning_content":"loading"}}]}\n\n')
        _, answer = self._dispatch(handler.seen.body["model"])
        handler.wfile.write(f"data: {json.dumps(answer, separators=(',', ':'))}\n\ndata: [DONE]\n\n".encode())

    def _events(self, handler):
        """The log comes first, and the stream never ends."""
        models = [{"id": name, "peerID": "", "aliases": self._aliases_of(name)} for name in list(self.offered)]
        models += [{"id": name, "peerID": peer} for name, peer in self.peers.items()]
        busy = [name for name, model in self.models.items() if model.busy or model.running > self._unseen.count(name)]
        flights = {"total": len(busy)}
        if self.names_requests:
            flights["requests"] = [{"model": name} for name in busy]
        handler.wfile.write(STREAM_HEAD)
        for kind, data in (("logData", {"data": "x" * 100_000}), ("modelStatus", models), ("inflight", flights)):
            message = json.dumps({"type": kind, "data": json.dumps(data)}, separators=(",", ":"))
            handler.wfile.write(f"event:message\ndata:{message}\n\n".encode())
        handler.hang()
