import json
import logging
from contextlib import AsyncExitStack

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.product import quick
from tests.support.waiting import soon
from vrammon.machine.files import Files
from vrammon.service.daemon import Daemon
from vrammon.settings import Settings


class Rig:
    """The daemon, in this process, with a gate before each server."""

    def __init__(self, root, parts, session):
        self.root, self.parts, self.session = root, parts, session

    async def start(self, *servers, store=None, **settings):
        self.configure(*servers, **settings)
        self.daemon = Daemon(Files(self.root), self.settings, lambda: self.settings, store=store)
        await self.parts.enter_async_context(self.daemon)
        await soon(lambda: all(server.up is not None for server in self.daemon.status().servers))
        await self.daemon.watcher.next_reading()
        return self

    def configure(self, *servers, **settings):
        entries = [each if isinstance(each, dict) else each.entry(gate="127.0.0.1:0") for each in servers]
        self.settings = Settings.from_dict(quick(servers=entries, listen="127.0.0.1:0", **settings))

    def gate(self, server):
        return next(each.gate for each in self.daemon.status().servers if each.url == server.url)

    async def post(self, server, body, path="/v1/chat/completions", **options):
        body = {"model": body} if isinstance(body, str) else body
        async with self.session.post(self.gate(server) + path, data=json.dumps(body), **options) as reply:
            await reply.read()
            return reply

    async def ask(self, server, body, path="/v1/chat/completions", **options):
        return (await self.post(server, body, path, **options)).status

    async def metric(self, name, **labels):
        async with self.session.get(f"{self.daemon.listener.port.url}/metrics") as reply:
            samples = [each for family in text_string_to_metric_families(await reply.text()) for each in family.samples]
        return next(
            (each.value for each in samples if each.name == name and labels.items() <= each.labels.items()), None
        )

    @property
    def gpu(self):
        return self.daemon.status().gpus[0]

    @property
    def receipts(self):
        return self.daemon.watcher.store.receipts

    def told(self, name):
        return [event for event in self.daemon.watcher.store.other_events if event.event == name]


@pytest.fixture
async def rig(machine, standins, caplog):
    caplog.set_level(logging.INFO)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)
    async with AsyncExitStack() as parts, session:
        yield Rig(machine.root, parts, session)
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not errors, [(record.getMessage(), record.exc_info) for record in errors]


@pytest.fixture
def start(standins, card):
    """Starts a stand-in that offers models of these sizes in GiB, and has one of 14 GiB `loaded`."""

    def start(kind, loaded=None, **offered):
        server = standins.start(kind, card)
        server.offered |= offered
        if loaded:
            server.load(loaded, 14)
        return server

    return start
