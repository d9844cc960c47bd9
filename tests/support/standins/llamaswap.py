"""A stand-in for llama-swap."""

import json

from tests.support.standins.base import StandIn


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
