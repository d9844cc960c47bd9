"""vLLM. Nothing but /wake_up wakes it, and requests hang while it sleeps."""

from tests.support.standins.base import StandIn
from tests.support.standins.websocket import WebSocket


class Vllm(StandIn):
    kind, version, tokens = "vllm", "0.33.0", 0
    dev_mode = sleep_mode = shows_its_flags = True
    is_paused = False
    has_weights = True  # A level-2 sleep discards them, and a plain wake-up does not bring them back.
    can_reload = True
    logs_stats = True
    shows_discard = False
    _has_room_for_weights = False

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
            case "/metrics" if self.logs_stats:
                return 200, self._metrics()
            case "/server_info" if self.dev_mode and self.shows_its_flags:
                return 200, {"vllm_config": {"model_config": {"enable_sleep_mode": self.sleep_mode}}}
            case "/is_sleeping" if self.dev_mode:
                return 200, {"is_sleeping": not self.models or self.is_paused or is_draining}
            case "/sleep" if self.dev_mode:
                self.shows_discard = request.query.get("level") == "2"
                self.has_weights = self.has_weights and not self.shows_discard
                self.unload(name)
                while self.obeys and self.models and not self.closing.wait(0.02):  # it answers when it has slept
                    pass
                return 200, b""
            case "/wake_up" if self.dev_mode and request.query.get("tags") == "weights":
                self._has_room_for_weights = True
                self.shows_discard = False
                return 200, b""
            case "/collective_rpc" if self.dev_mode and request.body == {"method": "reload_weights"}:
                self.has_weights = self.can_reload and self._has_room_for_weights
                return (200 if self.has_weights else 500), b""
            case "/wake_up" if self.dev_mode:
                self._has_room_for_weights = False
                self.shows_discard = False
                if not self.models and self.frees and size > self.free:
                    return self.failed.append(name) or (500, {"error": "CUDA out of memory"})
                self.load(name, size)
                return 200, b""
            case "/v1/realtime":
                return self._transcribe
            case "/tokenize" | "/v1/chat/completions" if request.body["model"] != name:
                return 404, {"error": {"message": f"The model `{request.body['model']}` does not exist."}}
            case "/v1/chat/completions":
                while not self.models and not self.closing.wait(0.02):
                    pass
                status, answer = self.infer(name)
                return status, answer if self.has_weights else {"text": "!!!!"}
        return super().route(request)

    def _transcribe(self, handler):
        socket = WebSocket(handler)
        for message in socket:
            while not self.models and not self.closing.wait(0.02):
                pass
            socket.send(message)

    def _metrics(self):
        running = float(any(model.busy or model.running for model in self.models.values()))
        series = {"num_requests_running": running, "num_requests_waiting": 0.0, "prompt_tokens_total": self.tokens}
        lines = [f'vllm:{key}{{engine="0"}} {value}\n' for key, value in series.items()]
        states = {
            "awake": bool(self.models),
            "weights_offloaded": not self.models and not self.shows_discard,
            "discard_all": self.shows_discard,
        }
        lines += [f'vllm:engine_sleep_state{{sleep_state="{key}"}} {float(value)}\n' for key, value in states.items()]
        return "".join(lines).encode()
