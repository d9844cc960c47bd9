"""What every stand-in has: HTTP, a card, and requests that load a model and take time."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

from vrammon.values.text import GIB


class StandIn:
    kind, load_error = None, None
    drains = True  # else an unload cuts its requests
    load_s, room = 0.1, 24

    def __init__(self, card=None):
        self.card, self.models, self.requests, self.unloaded = card, {}, [], []
        self.offered, self.failed = {}, []  # the size of each model that a request can load; those that did not fit
        self.overrides = {}  # by path: a function that is given the handler, and answers in place of the route
        self.frees, self.obeys, self.key = True, True, None
        self.closing, self.may_answer, self._loading = threading.Event(), threading.Event(), threading.Lock()
        self.may_answer.set()
        self._http = _Server(("127.0.0.1", 0), _handler_for(self))
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def entry(self, **more):
        return {"kind": self.kind, "url": self.url, **more}

    def load(self, name, size, **more):
        self.hold(name, size)
        self.offered.setdefault(name, size)
        fields = {"size": int(size * GIB), "busy": False, "used": time.time(), "running": 0, "is_asked_to_go": False}
        self.models[name] = SimpleNamespace(**fields | more)

    def unload(self, name):
        self.unloaded.append(name)
        if self.obeys and (model := self.models.get(name)):
            model.is_asked_to_go = True
            if not (self.drains and model.running):
                self.drop(name)

    def drop(self, name):
        if self.models.pop(name, None) and self.frees:
            self.hold(name, 0)

    def hold(self, name, size):
        if self.card:
            self.card.hold((self.port, name), size)

    @property
    def free(self):
        return self.room - sum(self.card.held.values()) / GIB if self.card else self.room

    @property
    def running(self):
        return sum(model.running for model in list(self.models.values()))

    def bring_up(self, name):
        """Its memory is taken some time before the model is listed."""
        if self.offered[name] > self.free:
            return self.failed.append(name)
        self.hold(name, self.offered[name])
        time.sleep(self.load_s)
        return self.load(name, self.offered[name])

    def infer(self, name):
        if name not in self.offered:
            return 404, {"error": f"model '{name}' not found"}
        with self._loading:
            if name not in self.models:
                self.bring_up(name)
            if not (model := self.models.get(name)):
                return 500, self.load_error
            model.running += 1
        self.may_answer.wait(60)
        with self._loading:
            model.running, model.used = model.running - 1, time.time()
            if self.models.get(name) is not model:
                return 500, {"error": "cut"}
            if model.is_asked_to_go and not model.running:
                self.drop(name)
        return 200, {"model": name, "done": True}

    def paths(self, method=None):
        return [request.path for request in self.requests if method in (None, request.method)]

    def guards(self, path):
        return True

    def route(self, request):
        return 404, {"error": "not found"}

    def close(self):
        self.closing.set()
        self.may_answer.set()
        self._http.shutdown()
        self._http.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """A client that resets its connection is no news."""


def _handler_for(standin):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            url, raw = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = self.seen = SimpleNamespace(
                method=self.command,
                path=unquote(url.path),
                query=dict(parse_qsl(url.query)),
                raw=raw,
                body=None,
                headers=self.headers,
                at=time.monotonic(),
            )
            with suppress(ValueError):
                request.body = json.loads(raw)
            standin.requests.append(request)
            is_allowed = not standin.key or self.headers.get("Authorization") == f"Bearer {standin.key}"
            with suppress(OSError):
                if standin.closing.is_set():
                    self.close_connection = True
                elif override := standin.overrides.get(url.path) or standin.overrides.get("*"):
                    override(self)
                elif not is_allowed and standin.guards(url.path):
                    self.reply(401, {"error": f"wrong key {self.headers.get('Authorization')}"})
                elif callable(answer := standin.route(request)):
                    answer(self)
                else:
                    self.reply(*answer)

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
