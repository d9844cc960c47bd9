"""A stand-in for Lemonade Server."""

from tests.support.standins.base import StandIn


class Lemonade(StandIn):
    kind = "lemonade"
    load_error = {"error": {"type": "model_load_error", "message": "Failed to load model"}}  # noqa: RUF012

    def route(self, request):
        match request.path:
            case "/api/v1/health":
                return 200, {"all_models_loaded": [self._entry(*each) for each in list(self.models.items())]}
            case "/api/v1/models":
                return 200, {"data": [{"id": name, "size": size} for name, size in list(self.offered.items())]}
            case "/api/v1/unload":
                name = (request.body or {}).get("model_name")
                for each in [name] if name else list(self.models):
                    self.unload(each)
                return 200, {"status": "success"}
            case "/v1/chat/completions":
                return self.infer(request.body["model"].removesuffix(":latest"))
            case "/api/version":
                return 200, {"version": "0.16.1"}
            case "/api/ps":
                return 200, {"models": []}
        return super().route(request)

    def _entry(self, name, model):
        is_busy, own = model.busy or model.running > 0, ("size", "busy", "used", "running", "is_asked_to_go")
        fields = {key: value for key, value in vars(model).items() if key not in own}
        return {"model_name": name, "device": "gpu", "status": "ready", "is_busy": is_busy, **fields}
