"""A stand-in for LM Studio."""

import json

from tests.support.standins.base import StandIn
from tests.support.standins.websocket import WebSocket
from vrammon.values.text import GIB


class LmStudio(StandIn):
    """By its documentation and its Python SDK alone."""

    kind, drains = "lmstudio", False
    load_error = {"error": {"message": "Failed to load model"}}  # noqa: RUF012
    auto_evicts = True

    def __init__(self, card=None):
        super().__init__(card)
        self._just_in_time = None

    def route(self, request):
        match request.path:
            case "/api/v1/models":
                return 200, {"models": [self._entry(*each) for each in list(self.offered.items())]}
            case "/api/v1/models/unload":
                self.unload(request.body["instance_id"])
                return 200, request.body
            case "/api/v1/models/load":
                status, answer = self.infer(request.body["model"])
                return status, {"instance_id": request.body["model"]} if status == 200 else answer
            case "/v1/chat/completions":
                return self._load_just_in_time(request.body["model"].removesuffix("@q4_k_m"))
            case "/llm" | "/embedding":
                return self._serve_sdk
        return 200, {"error": f"Unexpected endpoint or method. ({request.method} {request.path})"}

    def _load_just_in_time(self, name):
        if self.auto_evicts and name in self.offered and name not in self.models:
            self.drop(self._just_in_time)
            self._just_in_time = name
        status, answer = self.infer(name)
        return 404 if answer == self.load_error else status, answer

    def _serve_sdk(self, handler):
        socket = WebSocket(handler)
        for message in map(json.loads, socket):
            match message:
                case {"authVersion": _}:
                    answer = {"success": True}
                case {"type": "rpcCall"}:
                    answer = {"type": "rpcResult", "result": list(self.models)}
                case {"endpoint": "getOrLoad", "creationParameter": {"identifier": name}}:
                    answer = {"type": "channelSend" if self.infer(name)[0] == 200 else "channelError"}
                case {"endpoint": "predict", "creationParameter": {"modelSpecifier": {"query": {"identifier": name}}}}:
                    answer = {"type": "channelSend" if name in self.models else "channelError"}
            socket.send(json.dumps(answer))

    def _entry(self, name, size):
        return {
            "key": name,
            "size_bytes": int(size * GIB),
            "loaded_instances": [{"id": name}] * (name in self.models),
            "variants": [f"{name}@q4_k_m", f"{name}@q8_0"],
            "selected_variant": f"{name}@q4_k_m",
        }
