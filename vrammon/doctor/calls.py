"""What `doctor` asks of the configured servers and hooks, beyond a list of what is loaded."""

import asyncio
from collections.abc import Iterator

from vrammon.doctor.finding import Finding
from vrammon.hooks.actions import action_of, ask_apprise
from vrammon.plumbing.errors import CallError
from vrammon.servers import KINDS
from vrammon.settings import Settings
from vrammon.values.reports import event_without_gpu

APPRISE_START_S = 30.0


def every_name(settings: Settings) -> list[str] | None:
    """Of every model that any server has, loaded or not. None if one of them does not tell."""

    async def ask() -> list[str] | None:
        names: list[str] = []
        for server in settings.servers:
            adapter = KINDS[server.kind](server)
            try:
                names += await adapter.catalogue()
            except CallError:
                return None
            finally:
                await adapter.close()
        return names

    return asyncio.run(ask())


def unreadable_notify_urls(settings: Settings) -> Iterator[Finding]:
    """Nothing is sent."""
    for place, hook in enumerate(settings.hooks):
        try:
            if hook.notify:
                asyncio.run(ask_apprise(hook.notify, APPRISE_START_S))
        except CallError as error:
            yield Finding(f"hooks[{place}]", f"{error}.", "Compare it with Apprise's list of services.")


def send_tests(settings: Settings) -> tuple[list[str], list[Finding]]:
    """A `command` hook may do anything, so none is run. Returns what was sent, and what was not."""
    event = event_without_gpu("test", "This is a test from vrammon")
    sent, findings = [], []

    async def send() -> None:
        for place, hook in enumerate(settings.hooks):
            if not hook.command:
                label, action = action_of(hook)
                try:
                    await action(event)
                    sent.append(f"hooks[{place}], {label}")
                except CallError as error:
                    remedy = "Check its URL, and that this machine can reach it."
                    findings.append(
                        Finding(f"hooks[{place}], {label}", f"The test was not delivered: {error}.", remedy)
                    )

    asyncio.run(send())
    return sent, findings
