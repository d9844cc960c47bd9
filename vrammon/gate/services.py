"""Answers the requests at a service's gate that must not start the service: polls, and those of strangers.

None of them is told to the policy, so none counts as use.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from vrammon.gate import forwarding
from vrammon.gate.passive_replies import PassiveReplies
from vrammon.gate.websockets import relay_websocket
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.http import bearer_key
from vrammon.plumbing.tasks import Tasks
from vrammon.servers.adapter import Adapter
from vrammon.servers.service.adapter import Service
from vrammon.servers.service.callers import objection_to

HEALTHY = b'{"status":"ok"}'
FETCH_TIMEOUT_S = 10.0  # This is for one passive path. The service may be busy with the request that started it.

Refuse = Callable[[int, str], web.Response]  # Makes an error of the gate's own from a status and a message.


class ServiceFront:
    """Stands in for one service while that is not ready."""

    def __init__(self, service: Service, replies: PassiveReplies, session: aiohttp.ClientSession) -> None:
        self._service = service
        self._settings = service.settings
        self._replies = replies
        self._session = session

    async def answer(self, request: web.BaseRequest, path: str, refuse: Refuse) -> web.StreamResponse | None:
        """Returns the response, or None if the request is to take its turn like any other."""
        if self._is_poll(request, path):
            return await self._answer_poll(request, path, refuse)
        if forwarding.is_websocket(request) and path in self._settings.passive:
            return await self._answer_status_socket(request, refuse)
        if self._is_ready:
            return None
        name = self._settings.name
        try:
            if objection := await objection_to(request.headers, self._settings.api_key_file):
                return refuse(objection.status, f"{name} is stopped, and {objection.reason}")
            # Nothing is evicted for a unit or container that is known to be missing.
            await self._service.lifecycle.check()
        except CallError as error:
            return refuse(503, f"{name} cannot be started: {error}")
        return None

    async def fetch_passive_paths(self) -> None:
        """Gets the replies for clients that have the configured key, or none, and that have not polled yet."""
        key_file = self._settings.api_key_file
        for path in self._settings.passive:
            with suppress(CallError, *forwarding.UPSTREAM_ERRORS):
                headers = CIMultiDict(await bearer_key(key_file) if key_file else {})
                async with (
                    asyncio.timeout(FETCH_TIMEOUT_S),
                    self._session.get(self._settings.url + path, headers=headers, allow_redirects=False) as reply,
                ):
                    await self._replies.keep(path, headers, reply)

    @property
    def _is_ready(self) -> bool:
        # A `command` server without `restore` loads by itself, so it gets every request.
        return self._service.lifecycle.phase == "ready" or not self._service.traits.needs_restore

    def _is_poll(self, request: web.BaseRequest, path: str) -> bool:
        is_plain_get = request.method in ("GET", "HEAD") and not forwarding.is_websocket(request)
        return is_plain_get and (path == self._settings.health or path in self._settings.passive)

    async def _answer_poll(self, request: web.BaseRequest, path: str, refuse: Refuse) -> web.StreamResponse:
        if self._is_ready:
            try:
                return await self._forward_poll(request, path)
            except forwarding.UPSTREAM_ERRORS:
                # An eviction may have begun during this request. Any other silence is a fault that a poll should see.
                if self._is_ready and not self._service.lifecycle.is_changing:
                    raise
        name = self._settings.name
        if problem := self._service.lifecycle.problem:
            return refuse(503, f"{name} cannot be started: {problem}")
        if kept := self._replies.find(request.raw_path, request.headers):
            return web.Response(body=kept.body, headers=kept.headers)
        if path == self._settings.health:
            return web.Response(body=HEALTHY, content_type="application/json")
        return refuse(503, f"{name} is stopped, and a poll does not start it; `vrammon load {name}` does")

    async def _answer_status_socket(self, request: web.BaseRequest, refuse: Refuse) -> web.StreamResponse:
        if not self._is_ready:
            return refuse(503, f"{self._settings.name} is stopped, and a WebSocket on a passive path does not start it")
        return await relay_websocket(self._session, self._settings, request)

    async def _forward_poll(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        body = request.content.iter_any() if request.body_exists else None
        async with await forwarding.send(self._session, self._settings, request, body) as reply:
            start = b""
            if request.method == "GET" and path in self._settings.passive and body is None:
                start = await self._replies.keep(request.raw_path, request.headers, reply)
            return await forwarding.relay(request, reply, start)


class ServiceFronts:
    """Makes the fronts anew at each reload, and lets each service keep its replies."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._replies: dict[str, PassiveReplies] = {}  # By the service's address.
        self._fetches = Tasks()

    def front_for(self, address: str, adapter: Adapter) -> ServiceFront | None:
        """Returns None for a server that is no service."""
        if not isinstance(adapter, Service):
            return None
        front = ServiceFront(adapter, self._replies.setdefault(address, PassiveReplies()), self._session)
        adapter.lifecycle.on_ready = lambda: self._fetches.start(front.fetch_passive_paths())
        if adapter.lifecycle.phase == "ready":
            adapter.lifecycle.on_ready()
        return front

    async def stop(self) -> None:
        await self._fetches.stop()
