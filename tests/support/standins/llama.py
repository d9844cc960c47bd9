"""A stand-in for llama.cpp's router."""

from tests.support.standins.base import StandIn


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
