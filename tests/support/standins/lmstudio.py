"""A stand-in for LM Studio."""

from tests.support.standins.base import StandIn
from vrammon.values.text import GIB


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
