"""The three kinds of callback. Each one raises HookError with a cause that is safe to log."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable

import msgspec

from vrammon.plumbing import children
from vrammon.plumbing.http import Client, HttpError
from vrammon.plumbing.threads import off_loop
from vrammon.values.reports import Event, event_fields

Action = Callable[[Event], Awaitable[None]]


class HookError(Exception):
    pass


def command(argv: tuple[str, ...], timeout_s: float) -> Action:
    async def act(event: Event) -> None:
        fields = event_fields(event)
        variables = {f"VRAMMON_{name.upper()}": _variable(value) for name, value in fields.items()}
        try:
            finished = await children.run(
                argv, timeout_s, stdin=msgspec.json.encode(fields) + b"\n", variables=variables
            )
        except children.ChildError as error:
            raise HookError(str(error)) from None
        if finished.status:
            raise HookError(finished.failure())

    return act


def _variable(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return "" if value is None else msgspec.json.encode(value).decode()


def webhook(url: str, timeout_s: float) -> Action:
    async def act(event: Event) -> None:
        client, json = Client(), msgspec.json.encode(event_fields(event))
        try:
            reply = await client.request("POST", url, timeout_s, json=json, read_body=False)
        except HttpError as error:
            raise HookError(str(error)) from None
        finally:
            await client.close()
        if not 200 <= reply.status < 300:
            raise HookError(f"it answered {reply.status}")

    return act


def function(callback: Callable[[Event], object], timeout_s: float) -> Action:
    running = threading.Lock()

    def call_in_thread(event: Event) -> object:
        # A thread cannot be cancelled, so one that hangs must not be joined by more.
        if not running.acquire(blocking=False):
            raise HookError("its last call is still running")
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
            raise HookError(f"it did not finish in {timeout_s:g} s") from None
        except HookError:
            raise
        except (Exception, SystemExit) as error:
            raise HookError(f"it raised {error!r}") from error

    return act
