"""The kinds of callback. Each one raises CallError."""

import asyncio
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable

import msgspec

from vrammon.hooks import notifier
from vrammon.plumbing import children
from vrammon.plumbing.errors import CallError, CallTimeout
from vrammon.plumbing.threads import off_loop
from vrammon.settings.entries import HookSettings
from vrammon.values.reports import Event, event_fields

Action = Callable[[Event], Awaitable[None]]

# Apprise sends with requests, which finds a proxy and a private certificate authority by these variables.
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
AUTHORITY_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
NETWORK_VARIABLES = (*PROXY_VARIABLES, *map(str.upper, PROXY_VARIABLES), *AUTHORITY_VARIABLES)
NOTICE_TYPES = {
    "ok": "success",
    "restored": "success",
    "evicted": "info",
    "test": "info",
    "warning": "warning",
    "server_up": "success",
}
LOAD_NOTICE_TYPES = {"spilled": "warning", "failed": "failure"}


def action_of(hook: HookSettings) -> tuple[str, Action]:
    """With what may be logged of it."""
    if hook.webhook:
        return "a webhook", webhook(hook.webhook, hook.timeout_s)
    if hook.notify:
        return "a notification", notify(hook.notify, hook.timeout_s)
    return hook.command[0], command(hook.command, hook.timeout_s)


def command(argv: tuple[str, ...], timeout_s: float) -> Action:
    async def act(event: Event) -> None:
        fields = event_fields(event)
        variables = {f"VRAMMON_{name.upper()}": _variable(value) for name, value in fields.items()}
        finished = await children.run(argv, timeout_s, stdin=msgspec.json.encode(fields) + b"\n", variables=variables)
        if finished.status:
            raise CallError(finished.failure())

    return act


def _variable(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return "" if value is None else msgspec.json.encode(value).decode()


def webhook(url: str, timeout_s: float) -> Action:
    async def act(event: Event) -> None:
        from vrammon.plumbing.http import Client  # aiohttp is a third of a short command's time

        client, json = Client(), msgspec.json.encode(event_fields(event))
        try:
            reply = await client.request("POST", url, timeout_s, json=json, read_body=False)
        finally:
            await client.close()
        if not 200 <= reply.status < 300:
            raise CallError(f"it answered {reply.status}")

    return act


def notify(url: str, timeout_s: float) -> Action:
    async def act(event: Event) -> None:
        title = f"vrammon on {os.uname().nodename}"
        await ask_apprise(url, timeout_s, title=title, body=event.message, type=_notice_type(event))

    return act


def _notice_type(event: Event) -> str:
    if event.event == "loaded":
        return LOAD_NOTICE_TYPES.get(event.outcome or "", "info")
    return NOTICE_TYPES.get(event.event, "failure")


async def ask_apprise(url: str, timeout_s: float, **notice: str) -> None:
    """Without a notice, it only reads the URL."""
    argv, order = (sys.executable, "-P", notifier.__file__), msgspec.json.encode({"url": url, **notice})
    variables = {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}  # where this program finds Apprise
    variables |= {name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ}
    try:
        status = (await children.run(argv, timeout_s, capture=None, stdin=order, variables=variables)).status
    except CallTimeout:
        raise CallTimeout(f"no answer in {timeout_s:g} s") from None
    if status:
        raise CallError("Apprise does not know this URL" if status == notifier.BAD_URL else "Apprise could not send it")


def function(callback: Callable[[Event], object], timeout_s: float) -> Action:
    running = threading.Lock()

    def call_in_thread(event: Event) -> object:
        # A thread cannot be cancelled, so one that hangs must not be joined by more.
        if not running.acquire(blocking=False):
            raise CallError("its last call is still running")
        try:
            return callback(event)
        finally:
            running.release()

    async def act(event: Event) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                is_async = inspect.iscoroutinefunction(callback)
                result = callback(event) if is_async else await off_loop(call_in_thread)(event)
                if inspect.isawaitable(result):
                    await result
        except TimeoutError:
            raise CallError(f"it did not finish in {timeout_s:g} s") from None
        except CallError:
            raise
        except (Exception, SystemExit) as error:
            raise CallError(f"it raised {error!r}") from error

    return act
