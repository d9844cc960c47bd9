"""What the TCP port serves. Nothing here changes anything."""

import re
from collections.abc import Callable
from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web

from vrammon.control.messages import Trends
from vrammon.metrics.exposition import exposition
from vrammon.metrics.process import process_exposition
from vrammon.metrics.series import points
from vrammon.service.face import Service
from vrammon.service.listener import Listener
from vrammon.values.addresses import is_loopback
from vrammon.values.notices import Notice, notices_of
from vrammon.values.reports import LEVEL_EVENTS, Event, Status, record_fields

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Server": "vrammon",
    "X-Content-Type-Options": "nosniff",
}
METRICS_TYPE = "text/plain; version=0.0.4"
PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
EVENTS_ON_PAGE = 100  # receipts, as many changes of level, and as many others
LOADS_ON_PAGE = 20  # Enough for the last few swaps. The page reads them again at every interval.

Route = Callable[[], web.Response]


class PageData(msgspec.Struct, frozen=True, kw_only=True):
    """All that the page shows. It is no public interface."""

    status: Status
    notices: list[Notice]
    receipts: list[Event]
    events: list[Event]
    loads: list[Event]
    older: int  # how many more are stored
    trend: Trends
    interval: float
    caption: str | None


def _reply(body: bytes | str, content_type: str = "text/plain", status: int = 200) -> web.Response:
    data = body.encode() if isinstance(body, str) else body
    return web.Response(body=data, status=status, headers=HEADERS | {"Content-Type": f"{content_type}; charset=utf-8"})


def _json(value: object) -> web.Response:
    return _reply(msgspec.json.encode(value), "application/json")


def _page_files() -> dict[str, Route]:
    routes: dict[str, Route] = {}
    for file in (files(__package__) / "page").iterdir():
        if content_type := PAGE_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            routes[path] = partial(_reply, file.read_bytes(), content_type)
    return routes


class Routes:
    def __init__(self, service: Service) -> None:
        self._service, watcher = service, service.watcher
        self.listener = Listener(self._handle)
        self._always: dict[str, Route] = {
            "/metrics": lambda: _reply(
                exposition(points(watcher, watcher.status())) + process_exposition(), METRICS_TYPE
            ),
            "/healthz": lambda: _reply("stalled\n", status=503) if watcher.is_stalled else _reply("ok\n"),
        }
        self._details: dict[str, Route] = {
            "/api/v1/status": lambda: _json(service.status()),
            "/api/v1/history": lambda: _json({"receipts": list(map(record_fields, watcher.store.receipts))}),
            "/page/data.json": self._page_data,
            **_page_files(),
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
        service = self._service
        status = service.status()
        store = service.watcher.store
        receipts = store.receipts
        events = store.other_events
        levels = [event for event in events if event.event in LEVEL_EVENTS]
        others = [event for event in events if event.event not in LEVEL_EVENTS]
        return _json(
            PageData(
                status=status,
                notices=notices_of(status),
                receipts=receipts[-EVENTS_ON_PAGE:],
                events=levels[-EVENTS_ON_PAGE:] + others[-EVENTS_ON_PAGE:],
                loads=store.loads[-LOADS_ON_PAGE:],
                older=sum(len(log[:-EVENTS_ON_PAGE]) for log in (receipts, levels, others)),
                trend=service.trend.ages(),
                interval=service.watcher.settings.interval_s,
                caption=service.caption,
            )
        )
