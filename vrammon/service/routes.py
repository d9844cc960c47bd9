"""What the TCP port serves. Nothing here changes anything."""

import re
from collections.abc import Callable
from importlib.resources import files

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from vrammon.metrics.exposition import exposition
from vrammon.metrics.series import points
from vrammon.service.face import Service
from vrammon.service.listener import Listener
from vrammon.values.addresses import is_loopback

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Server": "vrammon",
    "X-Content-Type-Options": "nosniff",
}
METRICS_TYPE = "text/plain; version=0.0.4"
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("app", "chart", "dom")},
}
EVENTS_ON_PAGE = 100  # receipts, and as many others

Route = Callable[[], web.Response]


def _reply(body: bytes | str, content_type: str = "text/plain", status: int = 200) -> web.Response:
    data = body.encode() if isinstance(body, str) else body
    return web.Response(body=data, status=status, headers=HEADERS | {"Content-Type": f"{content_type}; charset=utf-8"})


def _json(value: object) -> web.Response:
    return _reply(msgspec.json.encode(value), "application/json")


def _page_file(name: str, content_type: str) -> Route:
    body = (files(__package__) / "page" / name).read_bytes()
    return lambda: _reply(body, content_type)


class Routes:
    def __init__(self, service: Service) -> None:
        self._service, watcher = service, service.watcher
        self.listener = Listener(self._handle)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._always: dict[str, Route] = {
            "/metrics": lambda: _reply(
                exposition(points(watcher, watcher.status())) + generate_latest(registry), METRICS_TYPE
            ),
            "/healthz": lambda: _reply("stalled\n", status=503) if watcher.is_stalled else _reply("ok\n"),
        }
        self._details: dict[str, Route] = {
            "/api/v1/status": lambda: _json(service.status()),
            "/api/v1/history": lambda: _json({"receipts": watcher.store.receipts}),
            "/page/data.json": self._page_data,
            **{path: _page_file(*file) for path, file in PAGE_FILES.items()},
        }

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD") or request.body_exists:
            refusal = _reply("This port is read-only.\n", status=413 if request.method in ("GET", "HEAD") else 405)
            refusal.headers["Allow"] = "GET, HEAD"
            refusal.force_close()
            return refusal
        if route := self._always.get(request.path):
            return route()
        if not (route := self._details.get(request.path)):
            return _reply("Not found.\n", status=404)
        if not self.listener.port.on_loopback and not self._service.watcher.settings.expose_details:
            return _reply("Off loopback only /metrics and /healthz are served; see expose_details.\n", status=403)
        # A web page elsewhere can point its own name at 127.0.0.1, and so read from here.
        host = re.sub(r":[0-9]*$", "", request.headers.get("Host", "localhost")).strip("[]")
        if self.listener.port.on_loopback and not is_loopback(host):
            return _reply("Use localhost or a loopback address as the host.\n", status=403)
        return route()

    def _page_data(self) -> web.Response:
        service, store = self._service, self._service.watcher.store
        return _json(
            {
                "status": service.status(),
                "receipts": store.receipts[-EVENTS_ON_PAGE:],
                "events": store.other_events[-EVENTS_ON_PAGE:],
                "trend": service.trend.ages(),
                "interval": service.watcher.settings.interval_s,
                "caption": service.caption,
            }
        )
