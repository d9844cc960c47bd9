"""Adapters for the servers that a test has started."""

import json

import pytest

from vrammon.gate.fields import read_fields
from vrammon.servers import KINDS
from vrammon.servers.calls import Call
from vrammon.settings import Settings
from vrammon.values.text import GIB


@pytest.fixture
async def adapter_of():
    """Makes an adapter from a server's entry in the configuration, and closes it when the test ends."""
    adapters = []

    def make(entry):
        adapters.append(KINDS[entry["kind"]](Settings.from_dict({"servers": [entry]}).servers[0]))
        return adapters[-1]

    yield make
    for adapter in adapters:
        await adapter.close()


def use_of(adapter, path, body):
    fields = read_fields(json.dumps(body).encode(), "application/json", adapter.body_fields)
    return adapter.use_of(Call("POST", path, {}, fields))


async def examine(adapter, use, gpu_bytes=8 * GIB):
    """Lists the server and then asks what the request would load, as a gate does."""
    await adapter.models()
    return await adapter.load_for(use, {}, gpu_bytes)
