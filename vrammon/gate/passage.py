"""One request's way through a gate: is it a load, when may it go on, and what if that load fails."""

import re
import time
from typing import NamedTuple
from urllib.parse import unquote

import aiohttp
import msgspec
from aiohttp import web

from vrammon.gate import forwarding
from vrammon.gate.bodies import Bodies, Body, TooMuch
from vrammon.monitor.tickets import Released, Ticket
from vrammon.monitor.watcher import WAIT_BUCKETS_S, GateTally, Watcher
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.http import cause_of
from vrammon.policy import actions, events
from vrammon.servers.calls import Call
from vrammon.servers.http_adapter import HttpAdapter, Refused
from vrammon.values.models import Load, Use
from vrammon.values.wishes import Visit

MAX_WAITING = 256  # at all the gates together
RETRY_AFTER_S = 10  # OpenAI's clients try again only if it is under two minutes
MAX_ERROR_BYTES = 64 * 1024
UNREADABLE = Use("")
STOPPING = "the gate is closing, because the daemon is stopping"


class Shared:
    """What all the gates have in common."""

    def __init__(self, watcher: Watcher, bodies: Bodies) -> None:
        self.watcher, self.bodies, self.session = watcher, bodies, forwarding.new_session()
        self.undecided: set[Ticket] = set()
        self.waiting, self.is_stopping = 0, False


class Upstream(NamedTuple):
    address: str
    adapter: HttpAdapter
    tally: GateTally


class Passage:
    def __init__(self, shared: Shared, upstream: Upstream, request: web.BaseRequest) -> None:
        self._shared, self._request = shared, request
        self._address, self._adapter, self._tally = upstream
        self._path = unquote(request.raw_path.partition("?")[0])
        self._outcome, self._is_counted = "passed", False
        self._waited_s: float | None = None

    @property
    def may_load(self) -> bool:
        method = "GET" if self._request.method == "HEAD" else self._request.method
        return bool(re.fullmatch(self._adapter.loading_routes, f"{method} {self._path}"))

    async def go(self, *, on_loopback: bool) -> web.StreamResponse:
        request = self._request
        if not request.raw_path.startswith("/"):
            return self._refusal(400, "this is no proxy; give a path")
        if not on_loopback and re.fullmatch(self._adapter.private_routes, self._path):
            return self._refusal(403, "this route is served only by a gate on loopback")
        try:
            if not self.may_load:
                forwarding.invite_body(request)
                return await self._forward(request.content.iter_any() if request.body_exists else None)
            with self._shared.bodies.of(request) as body:
                forwarding.invite_body(request)
                await body.read()
                fields = await body.fields()
                use = self._adapter.use_of(Call(request.method, self._path, request.query, fields))
                use = use or (UNREADABLE if not fields and not body.is_empty else None)
                return await (self._visit(use, body) if use else self._forward(body.to_send()))
        except TooMuch as limit:
            return self._refusal(limit.status, str(limit))
        except forwarding.UPSTREAM_ERRORS as error:
            return self._refusal(502, f"{self._adapter.traits.name} did not answer: {cause_of(error)}")
        finally:
            self._count()

    async def _visit(self, use: Use, body: Body) -> web.StreamResponse:
        watcher = self._shared.watcher
        with watcher.demand(Visit(self._address, use)) as ticket:
            if refusal := await self._await_turn(ticket, use):
                return self._refusal(503, refusal)
            if forwarding.is_websocket(self._request):
                return await self._forward(None)
            for may_retry in (True, False):
                async with await self._send(body.to_send()) as reply:
                    first = await self._start_of_error(reply)
                    if any(sign in first for sign in self._adapter.failed_load_signs):
                        watcher.tell(events.LoadFailed(ticket.number, may_retry, at=time.monotonic()))
                        if may_retry and await self._await_turn(ticket, use) is None:
                            continue
                    self._count()
                    return await forwarding.relay(self._request, reply, first)
        raise AssertionError("the second try always answers")

    async def _await_turn(self, ticket: Ticket, use: Use) -> str | None:
        """Returns why it may not go on, if it may not."""
        shared, since, is_waiting = self._shared, time.monotonic(), False
        shared.undecided.add(ticket)
        self._outcome = "abandoned"  # if this is cancelled
        try:
            while True:
                match STOPPING if shared.is_stopping else await ticket.next():
                    case actions.Examine(gpu_bytes=gpu_bytes):
                        load, error = await self._examine(use, gpu_bytes)
                        shared.watcher.tell(events.Examined(ticket.number, load, error, at=time.monotonic()))
                    case actions.Progress() if not is_waiting:
                        if shared.waiting >= MAX_WAITING:
                            self._outcome = "expired"
                            return f"{MAX_WAITING} requests are waiting for a GPU already"
                        is_waiting, shared.waiting, self._tally.waiting = (
                            True,
                            shared.waiting + 1,
                            self._tally.waiting + 1,
                        )
                    case actions.Forward() | Released() if not shared.is_stopping:  # without a policy, it fails open
                        self._outcome = "waited" if is_waiting or self._waited_s else "passed"
                        return None
                    case actions.Conclude(answer=answer) if not shared.is_stopping:
                        self._outcome = "expired" if answer.refusal else "waited" if self._waited_s else "passed"
                        return " ".join(answer.refusal) or "nothing more can go"
                    case _ if shared.is_stopping:
                        self._outcome = "expired"
                        return STOPPING
        finally:
            shared.undecided.discard(ticket)
            if is_waiting:
                shared.waiting, self._tally.waiting = shared.waiting - 1, self._tally.waiting - 1
                self._waited_s = (self._waited_s or 0.0) + time.monotonic() - since

    async def _examine(self, use: Use, gpu_bytes: int) -> tuple[Load | None, str | None]:
        if use is UNREADABLE:
            return None, "no model's name could be read in its body"
        headers = forwarding.end_to_end(self._request.headers, "content-", "accept", "if-", "range", "sec-websocket-")
        try:
            load = await self._adapter.load_for(use, headers, gpu_bytes)
        except Refused:  # the server can tell the client itself
            return None, None
        except Exception as error:  # only a CallError is sure to quote nothing
            return None, str(error) if isinstance(error, CallError) else type(error).__name__
        return load and msgspec.structs.replace(load, device="remote" if self._adapter.is_remote else load.device), None

    async def _send(self, body: forwarding.Payload) -> aiohttp.ClientResponse:
        return await forwarding.send(self._shared.session, self._adapter.settings.url, self._request, body)

    async def _forward(self, body: forwarding.Payload) -> web.StreamResponse:
        self._count()
        if forwarding.is_websocket(self._request):
            return await forwarding.relay_websocket(self._shared.session, self._adapter.settings.url, self._request)
        async with await self._send(body) as reply:
            return await forwarding.relay(self._request, reply)

    async def _start_of_error(self, reply: aiohttp.ClientResponse) -> bytes:
        first = b""
        while reply.status >= 500 and not reply.content.at_eof() and len(first) < MAX_ERROR_BYTES:
            first += await reply.content.readany()
        return first

    def _refusal(self, status: int, message: str) -> web.Response:
        body = msgspec.json.encode(self._adapter.error_body(self._path, status, f"vrammon: {message}"))
        headers = {"Retry-After": str(RETRY_AFTER_S)} if status == 503 else {}
        response = web.Response(body=body, status=status, content_type="application/json", headers=headers)
        if not self._request.content.at_eof():
            response.force_close()
        return response

    def _count(self) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._tally.outcomes[self._outcome] += 1
            if self._waited_s is not None:
                self._tally.waits[next(bound for bound in WAIT_BUCKETS_S if self._waited_s <= bound)] += 1
                self._tally.waited_s += self._waited_s
