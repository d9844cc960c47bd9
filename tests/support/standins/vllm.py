"""vLLM. Nothing but /wake_up wakes it, and requests hang while it sleeps."""

from tests.support.standins.base import StandIn


class Vllm(StandIn):
    kind, version, tokens = "vllm", "0.33.0", 0
    dev_mode = sleep_mode = shows_its_flags = True
    is_paused = False

    def load(self, name, size, **more):
        self._served = name, size
        super().load(name, size, **more)

    def drop(self, name):
        self.frees = self.frees and self.sleep_mode
        super().drop(name)

    def guards(self, path):
        return path.startswith("/v1")

    def route(self, request):
        name, size = self._served
        is_draining = any(model.is_asked_to_go for model in self.models.values())
        match request.path:
            case "/version":
                return 200, {"version": self.version}
            case "/v1/models":
                return 200, {"data": [{"id": name}]}
            case "/metrics":
                return 200, self._metrics()
            case "/server_info" if self.dev_mode and self.shows_its_flags:
                return 200, {"vllm_config": {"model_config": {"enable_sleep_mode": self.sleep_mode}}}
            case "/is_sleeping" if self.dev_mode:
                return 200, {"is_sleeping": not self.models or self.is_paused or is_draining}
            case "/sleep" if self.dev_mode:
                self.unload(name)
                while self.obeys and self.models and not self.closing.wait(0.02):  # it answers when it has slept
                    pass
                return 200, b""
            case "/wake_up" if self.dev_mode:
                if not self.models and self.frees and size > self.free:
                    return self.failed.append(name) or (500, {"error": "CUDA out of memory"})
                self.load(name, size)
                return 200, b""
            case "/tokenize" | "/v1/chat/completions" if request.body["model"] != name:
                return 404, {"error": {"message": f"The model `{request.body['model']}` does not exist."}}
            case "/v1/chat/completions":
                while not self.models and not self.closing.wait(0.02):
                    pass
                return self.infer(name)
        return super().route(request)

    def _metrics(self):
        running = float(any(model.busy or model.running for model in self.models.values()))
        series = {"num_requests_running": running, "num_requests_waiting": 0.0, "prompt_tokens_total": self.tokens}
        lines = [f'vllm:{key}{{engine="0"}} {value}\n' for key, value in series.items()]
        states = {"awake": bool(self.models), "weights_offloaded": not self.models, "discard_all": False}
        lines += [f'vllm:engine_sleep_state{{sleep_state="{key}"}} {float(value)}\n' for key, value in states.items()]
        return "".join(lines).encode()
