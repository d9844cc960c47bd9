"""Handles one request at a gate: finds what it would load, waits for its turn, and retries a load that fails."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from vrammon.gate import forwarding, hosts
from vrammon.gate.admission import Admission, WaitingRoom
from vrammon.gate.bodies import Body, BodyStore, LimitExceeded
from vrammon.gate.examinations import UNREADABLE, Examiner
from vrammon.gate.failed_streams import FailureWatch
from vrammon.gate.pacing import Pacer
from vrammon.gate.services import ServiceFront
from vrammon.gate.socket_use import SocketUse
from vrammon.gate.stalls import StallWatch
from vrammon.gate.websockets import relay_websocket
from vrammon.monitor.tickets import Ticket
from vrammon.monitor.watcher import GateTally
from vrammon.plumbing.http import cause_of
from vrammon.servers.calls import Call
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.values.models import Use

RETRY_AFTER_S = 10  # OpenAI's clients try again only if it is under two minutes.
MAX_ERROR_BYTES = 64 * 1024  # A server says that a load failed well within this much of its reply.

FRAMING_ERRORS = (web.RequestPayloadError, HttpProcessingError)


class Shared(NamedTuple):
    """What all the gates have in common."""

    waiting_room: WaitingRoom
    pacer: Pacer
    bodies: BodyStore
    session: aiohttp.ClientSession


class Upstream(NamedTuple):
    """The server behind a gate."""

    address: str
    adapter: HttpAdapter
    examiner: Examiner
    tally: GateTally
    service: ServiceFront | None


class RequestHandler:
    """Takes one request from its headers to the end of its reply."""

    def __init__(self, shared: Shared, upstream: Upstream, request: web.BaseRequest) -> None:
        self._shared = shared
        self._upstream = upstream
        self._adapter = upstream.adapter
        self._request = request
        self._path = unquote(request.raw_path.partition("?")[0])
        self._admission = Admission(shared.waiting_room, upstream.tally)
        self._socket: SocketUse | None = None  # A WebSocket has this once its handshake has had its turn.

    @property
    def may_load(self) -> bool:
        """Whether the request's route is one that can make its server load a model."""
        method = "GET" if self._request.method == "HEAD" else self._request.method
        return bool(re.fullmatch(self._adapter.loading_routes, f"{method} {self._path}"))

    @property
    def is_answering(self) -> bool:
        """Whether a stop should wait for this request. A feed of status, such as ComfyUI's, never ends by itself."""
        if self._socket:
            return self._socket.is_in_use
        is_feed = self._request.method == "GET" and "text/event-stream" in self._request.headers.get("Accept", "")
        return self.may_load or not is_feed

    async def handle(self, *, on_loopback: bool) -> web.StreamResponse:
        """Answers the request with its server's reply, or with a refusal."""
        if not self._request.raw_path.startswith("/"):
            return self._refusal(400, "a gate is not a forward proxy; request a path")
        if not on_loopback and re.fullmatch(self._adapter.private_routes, self._path):
            return self._refusal(403, "this route is served only by a gate on loopback")
        try:
            if service := self._upstream.service:
                answer = await service.answer(self._request, self._path, self._refusal)
                if answer is not None:
                    return answer
            if forwarding.is_websocket(self._request):
                return await self._relay_socket()
            if self.may_load:
                return await self._read_and_forward()
            return await self._stream_through()
        except LimitExceeded as limit:
            if limit.status == 503:
                return self.turn_away(str(limit))
            return self._refusal(limit.status, str(limit))
        except (*FRAMING_ERRORS, *forwarding.UPSTREAM_ERRORS) as error:
            # While a body streams to the server, aiohttp reports a fault in it as the server's.
            if isinstance(self._request.content.exception(), FRAMING_ERRORS):
                return self._refusal(400, "the chunks of the request's body are malformed")
            return self._refusal(502, f"{self._adapter.traits.name} did not answer: {cause_of(error)}")
        finally:
            self._admission.count()

    def turn_away(self, reason: str) -> web.Response:
        """Answers 503 without asking the policy, and closes the connection to make room for another."""
        self._upstream.tally.outcomes["expired"] += 1
        response = self._refusal(503, reason)
        response.force_close()
        return response

    async def _stream_through(self) -> web.StreamResponse:
        """Forwards a request that cannot load a model, without waiting for its body."""
        forwarding.invite_body(self._request)
        if not self._request.body_exists:
            return await self._forward(None)
        return await self._forward(self._request.content.iter_any())

    async def _read_and_forward(self) -> web.StreamResponse:
        """Reads the whole body first, since the model's name may be anywhere in it."""
        with self._shared.bodies.open(self._request) as body:
            forwarding.invite_body(self._request)
            await body.read()
            use = await self._use_of(body)
            if use is None:
                return await self._forward(body.to_send())
            return await self._forward_in_turn(use, body)

    async def _use_of(self, body: Body) -> Use | None:
        """Returns what the request asks its server to load, if anything."""
        fields = await body.fields(self._adapter.body_fields)
        use = self._adapter.use_of(Call(self._request.method, self._path, self._request.query, fields or {}))
        if use is None and fields is None and not body.is_empty:
            return UNREADABLE
        return use

    async def _forward_in_turn(self, use: Use, body: Body) -> web.StreamResponse:
        """Forwards the request when the policy allows it, and once more if its load fails and more room is made."""
        admission = self._admission
        headers = hosts.headers_for(self._adapter.settings, self._request)
        await self._shared.pacer.pace()
        with (
            await admission.demand(self._upstream.address, use, self._request) as ticket,
            self._upstream.examiner.for_request(use, headers) as examine,
            self._stall_watch(),
        ):
            if refusal := await admission.wait_for_turn(ticket, examine):
                await self._shared.pacer.pace()
                return self._refusal(503, refusal)
            for may_retry in (True, False):
                try:
                    reply = await self._send(body.to_send())
                except aiohttp.ClientConnectorError:
                    if not (may_retry and self._adapter.traits.is_service):
                        raise
                    # The service has ended since it was last listed. It received nothing, so it is started again.
                    admission.report_failed_load(ticket, may_retry=True)
                    if refusal := await admission.wait_for_turn(ticket, examine):
                        return self._refusal(503, refusal)
                    continue
                async with reply:
                    error_text = await _read_start_of_error(reply, self._adapter.failed_load_status)
                    if any(sign in error_text for sign in self._adapter.failed_load_signs):
                        admission.report_failed_load(ticket, may_retry=may_retry)
                        if may_retry and await admission.wait_for_turn(ticket, examine) is None:
                            continue
                    admission.count()
                    return await forwarding.relay(self._request, reply, error_text, self._failure_watch(ticket, reply))
        raise AssertionError("the second try always answers")

    def _failure_watch(self, ticket: Ticket, reply: aiohttp.ClientResponse) -> Callable[[bytes], None] | None:
        """Returns a reader for a stream in which the server may yet report that the load failed."""
        sign = self._adapter.failed_load_in_stream
        if sign is None or reply.status != 200 or reply.content_type != "text/event-stream":
            return None
        # The client has the start of the stream by then, so the request cannot be sent again.
        return FailureWatch(sign, partial(self._admission.report_failed_load, ticket, may_retry=False)).read

    async def _relay_socket(self) -> web.StreamResponse:
        """Relays a WebSocket, after the turn of whatever its route loads."""
        use = None
        if self.may_load:
            use = self._adapter.use_of(Call(self._request.method, self._path, self._request.query, {}))
        with closing(SocketUse(self._adapter, self._path, use, self._wait_for_socket_turn, self._activity)) as socket:
            if use and (refusal := await socket.take_turn(use)):
                return self._refusal(503, refusal)
            self._admission.count_as_passed()
            self._socket = socket
            return await relay_websocket(self._shared.session, self._adapter.settings, self._request, socket)

    async def _wait_for_socket_turn(self, use: Use, turn: ExitStack) -> str | None:
        """Waits as a request does. The metrics count a socket once, by its handshake."""
        headers = hosts.headers_for(self._adapter.settings, self._request)
        await self._shared.pacer.pace()
        ticket = turn.enter_context(await self._admission.demand(self._upstream.address, use, self._request))
        with self._upstream.examiner.for_request(use, headers) as examine:
            return await self._admission.wait_for_turn(ticket, examine)

    def _activity(self) -> AbstractContextManager[object]:
        """Keeps the model that the request reaches busy, or all of the server's if that cannot be told."""
        return self._shared.waiting_room.watcher.activity(self._upstream.address, self._adapter.model_at(self._path))

    def _is_anyone_waiting(self) -> bool:
        """Whether a request at any gate, or a launch, is waiting for a GPU."""
        room = self._shared.waiting_room
        return room.waiting > 0 or any(gpu.waiting for gpu in room.watcher.status().gpus)

    async def _send(self, body: forwarding.Payload) -> aiohttp.ClientResponse:
        return await forwarding.send(self._shared.session, self._adapter.settings, self._request, body)

    async def _forward(self, body: forwarding.Payload) -> web.StreamResponse:
        """Forwards a request that loads nothing, and relays the reply."""
        self._admission.count_as_passed()
        with ExitStack() as until_answered:
            if self._adapter.is_use(self._request.method, self._path):
                until_answered.enter_context(self._activity())
                until_answered.enter_context(self._stall_watch())
            async with await self._send(body) as reply:
                return await forwarding.relay(self._request, reply)

    def _stall_watch(self) -> StallWatch:
        return StallWatch(self._request, self._adapter.traits.name, self._is_anyone_waiting)

    def _refusal(self, status: int, message: str) -> web.Response:
        """Returns an error of the gate's own, in the shape that the server's API uses."""
        error = self._adapter.error_body(self._path, status, f"vrammon: {message}")
        response = web.Response(body=msgspec.json.encode(error), status=status, content_type="application/json")
        if status == 503:
            response.headers["Retry-After"] = str(RETRY_AFTER_S)
        if not self._request.content.at_eof():
            response.force_close()
        return response


async def _read_start_of_error(reply: aiohttp.ClientResponse, lowest_status: int) -> bytes:
    """Reads the start of an error, which says whether a load failed. Any other reply is left unread."""
    text = b""
    while reply.status >= lowest_status and not reply.content.at_eof() and len(text) < MAX_ERROR_BYTES:
        text += await reply.content.readany()
    return text
