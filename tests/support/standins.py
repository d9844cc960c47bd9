"""Stand-ins for servers, written from their sources. Each keeps the traps of the real one."""

import json
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from vrammon.values.text import GIB


class StandIn:
    kind = None

    def __init__(self, card=None):
        self.card, self.models, self.requests, self.unloaded = card, {}, [], []
        self.overrides = {}  # by path: a function that is given the handler, and answers in place of the route
        self.frees, self.obeys, self.key = True, True, None
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _handler_for(self))
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def entry(self, **more):
        return {"kind": self.kind, "url": self.url, **more}

    def load(self, name, size, **more):
        if self.card:
            self.card.hold((self.port, name), size)
        self.models[name] = SimpleNamespace(**{"size": int(size * GIB), "busy": False, "used": time.time(), **more})

    def unload(self, name):
        self.unloaded.append(name)
        if self.obeys and self.models.pop(name, None) and self.frees and self.card:
            self.card.hold((self.port, name), 0)

    def paths(self, method=None):
        return [request.path for request in self.requests if method in (None, request.method)]

    def route(self, request):
        return 404, {"error": "not found"}

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()


def _handler_for(standin):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            url, raw = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(
                method=self.command,
                path=url.path,
                query=dict(parse_qsl(url.query)),
                body=json.loads(raw) if raw else None,
                headers=self.headers,
                at=time.monotonic(),
            )
            standin.requests.append(request)
            with suppress(OSError):
                if standin.closing.is_set():
                    self.close_connection = True
                elif override := standin.overrides.get(url.path) or standin.overrides.get("*"):
                    override(self)
                elif standin.key and self.headers.get("Authorization") != f"Bearer {standin.key}":
                    self.reply(401, {"error": f"wrong key {self.headers.get('Authorization')}"})
                else:
                    self.reply(*standin.route(request))

        do_GET = do_POST = answer

        def reply(self, status, body=b"", **headers):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def hang(self):
            standin.closing.wait(60)
            self.close_connection = True

        def trickle(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n")
            while not standin.closing.wait(0.1):
                self.wfile.write(b" ")

        def flood(self):
            self.close_connection = True
            self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
            for _ in range(100):
                self.wfile.write(b" " * 2**20)

        def log_message(self, *_):
            pass

    return Handler


class Webhook(StandIn):
    def route(self, request):
        return 204, b""


class Ollama(StandIn):
    kind, version = "ollama", "0.24.0"
    tags = ()

    def route(self, request):
        match request.path:
            case "/api/version":
                return 200, {"version": self.version}
            case "/api/ps":
                return 200, {"models": [self._entry(name, model) for name, model in list(self.models.items())]}
            case "/api/tags":
                return 200, {"models": list(self.tags)}
            case "/api/show":
                return 200, {"modelfile": f"FROM /blobs/{getattr(self.models[request.body['model']], 'blob', '')}\n"}
            case "/api/generate" if request.body.get("keep_alive") == 0:
                self.unload(request.body["model"])
                return 200, {"done": True, "done_reason": "unload"}
        return super().route(request)

    def _entry(self, name, model):
        expires = datetime.fromtimestamp(model.used + (-1 if model.busy else 300), UTC)
        return {
            "name": name,
            "size": model.size,
            "size_vram": getattr(model, "size_vram", model.size),
            "digest": getattr(model, "digest", name),
            "expires_at": getattr(model, "expires_at", expires.strftime("%Y-%m-%dT%H:%M:%S.%f123Z")),
        }


class LlamaCpp(StandIn):
    kind, has_slots = "llama.cpp", True

    def route(self, request):
        match request.path:
            case "/props":
                return 200, {"role": "router"}
            case "/models":
                return 200, {"data": [self._entry(name, model) for name, model in list(self.models.items())]}
            case "/slots" if self.has_slots:
                return 200, [{"is_processing": False}, {"is_processing": self.models[request.query["model"]].busy}]
            case "/slots":
                return 501, {"error": {"message": "This server does not support slots endpoint."}}
            case "/models/unload":
                self.unload(request.body["model"])
                return 200, {"success": True}
        return super().route(request)

    def _entry(self, name, model):
        status = {"value": getattr(model, "status", "loaded"), "args": ["--port", str(getattr(model, "port", 0))]}
        return {"id": name, "aliases": [], "status": status, "meta": {"size": model.size}}


class Lemonade(StandIn):
    kind = "lemonade"

    def route(self, request):
        match request.path:
            case "/api/v1/health":
                return 200, {"all_models_loaded": [self._entry(*each) for each in list(self.models.items())]}
            case "/api/v1/unload":
                name = (request.body or {}).get("model_name")
                for each in [name] if name else list(self.models):
                    self.unload(each)
                return 200, {"status": "success"}
            case "/api/version":
                return 200, {"version": "0.16.1"}
            case "/api/ps":
                return 200, {"models": []}
        return super().route(request)

    def _entry(self, name, model):
        fields = {key: value for key, value in vars(model).items() if key not in ("size", "busy", "used")}
        return {"model_name": name, "device": "gpu", "status": "ready", "is_busy": model.busy, **fields}


class Vllm(StandIn):
    kind, version, dev_mode, tokens = "vllm", "0.33.0", True, 0

    def load(self, name, size, **more):
        self._served = name, size
        super().load(name, size, **more)

    def route(self, request):
        name, size = self._served
        match request.path:
            case "/version":
                return 200, {"version": self.version}
            case "/v1/models":
                return 200, {"data": [{"id": name}]}
            case "/metrics":
                running = float(any(model.busy for model in self.models.values()))
                series = {
                    "num_requests_running": running,
                    "num_requests_waiting": 0.0,
                    "prompt_tokens_total": self.tokens,
                }
                return 200, "".join(f'vllm:{key}{{engine="0"}} {value}\n' for key, value in series.items()).encode()
            case "/is_sleeping" if self.dev_mode:
                return 200, {"is_sleeping": not self.models}
            case "/sleep" if self.dev_mode:
                self.unload(name)
                return 200, b""
            case "/wake_up" if self.dev_mode:
                self.load(name, size)
                return 200, b""
        return super().route(request)


class ComfyUi(StandIn):
    kind, queued = "comfyui", 0

    def route(self, request):
        match request.path:
            case "/prompt":
                return 200, {"exec_info": {"queue_remaining": self.queued}}
            case "/system_stats":
                held = sum(model.size for model in self.models.values())
                return 200, {"devices": [{"type": "cuda", "torch_vram_total": held}]}
            case "/free":
                for name in list(self.models) if request.body.get("free_memory") else ():
                    self.unload(name)
                return 200, b""
        return super().route(request)


class StandIns:
    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for standin in self._started:
            standin.close()

    def start(self, kind, card=None):
        self._started.append(kind(card))
        return self._started[-1]
