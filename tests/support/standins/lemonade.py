"""A stand-in for Lemonade Server."""

from tests.support.standins.base import StandIn


class Lemonade(StandIn):
    kind = "lemonade"
    load_error = {"error": {"type": "model_load_error", "message": "Failed to load model"}}  # noqa: RUF012
    max_models = -1  # For each type. The real default is 1.

    def __init__(self, card=None):
        super().__init__(card)
        self.aliases = {}  # The target of each.
        self.collections = {}  # The components of each.
        self.details = {}  # What the catalogue says of a model beyond its size.

    def bring_up(self, name):
        details = self.details.get(name, {})
        kind = {"embeddings": "embedding"}.get(label := details.get("labels", ["llm"])[0], label)
        same_type = [each for each, model in self.models.items() if getattr(model, "type", "llm") == kind]
        if 0 < self.max_models <= len(same_type):
            self.drop(min(same_type, key=lambda each: self.models[each].used))
        if details.get("recipe") in ("kokoro", "moonshine", "onnxruntime"):
            self.load(name, 0, device="cpu")
        else:
            super().bring_up(name)
        if name in self.models:
            self.models[name].type = kind

    def route(self, request):
        match request.path:
            case "/api/v1/health":
                loaded = [self._entry(*each) for each in list(self.models.items())]
                limits = dict.fromkeys(("llm", "embedding", "image", "tts"), self.max_models)
                return 200, {"all_models_loaded": loaded, "max_models": limits}
            case "/api/v1/models":
                names = [*sorted([*self.offered, *self.collections]), *self.aliases]
                return 200, {"data": [self._offer(self.aliases.get(name, name)) | {"id": name} for name in names]}
            case "/api/v1/load":
                return self._serve(request.body["model_name"])
            case "/mcp":
                status, _ = self._serve(request.body["params"]["arguments"].get("model"))
                return 200, {"jsonrpc": "2.0", "result": {"isError": status != 200}}
            case "/api/v1/unload":
                name = (request.body or {}).get("model_name")
                for each in [name] if name else list(self.models):
                    self.unload(each)
                return 200, {"status": "success"}
            case "/v1/chat/completions":
                return self._serve(request.body["model"].removesuffix(":latest"))
            case "/api/version":
                return 200, {"version": "0.16.1"}
            case "/api/ps":
                return 200, {"models": []}
        return super().route(request)

    def _serve(self, name):
        name = self.aliases.get(name, name)
        answers = [self.infer(each) for each in self.collections.get(name, [name])]
        return max(answers, key=lambda answer: answer[0])

    def _offer(self, name):
        if name in self.collections:
            return {"recipe": "collection.omni", "checkpoint": "", "components": self.collections[name]}
        return {"recipe": "llamacpp", "checkpoint": f"org/{name}", "size": self.offered[name]} | self.details.get(
            name, {}
        )

    def _entry(self, name, model):
        is_busy, own = model.busy or model.running > 0, ("size", "busy", "used", "running", "is_asked_to_go")
        fields = {key: value for key, value in vars(model).items() if key not in own}
        return {"model_name": name, "device": "gpu", "status": "ready", "is_busy": is_busy, **fields}
