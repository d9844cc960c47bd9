"""A gate with several addresses, and clients that call it by a host name."""

import socket

import pytest

from tests.support.standins import Ollama
from tests.support.waiting import free_port, soon
from vrammon.plumbing import ports
from vrammon.settings import Settings


def server_with(**keys):
    return Settings.from_dict({"servers": [{"kind": "ollama", **keys}]}).servers[0]


@pytest.fixture
def ollama(standins):
    return standins.start(Ollama)


async def status_of(rig, url, **headers):
    async with rig.session.get(f"{url}/api/version", headers={"Host": "localhost", **headers}) as reply:
        return reply.status


async def test_every_address_of_a_gate_serves_and_all_count_together(rig, ollama):
    port = free_port()
    await rig.start(ollama.entry(gate=[f"127.0.0.1:{port}", f"127.0.0.2:{port}"]))
    assert [await status_of(rig, f"http://127.0.0.{last}:{port}") for last in (1, 2)] == [200, 200]
    assert rig.gate(ollama) == f"http://127.0.0.1:{port}"
    assert await rig.metric("vrammon_gate_requests_total", outcome="passed") == 2
    (connection,) = rig.daemon.watcher.connections.by_address.values()
    assert connection.traits.gate_ports == {port}


async def test_the_other_addresses_serve_until_a_taken_one_is_free(rig, ollama, monkeypatch):
    monkeypatch.setattr(ports, "RETRY_S", 0.02)
    with socket.create_server(("127.0.0.2", 0)) as squatter:
        port = squatter.getsockname()[1]
        await rig.start(ollama.entry(gate=[f"127.0.0.2:{port}", "127.0.0.1:0"]))
        (server,) = rig.daemon.status().servers
        assert server.gate_cause == f"127.0.0.2:{port}: Address already in use"
        assert await status_of(rig, server.gate) == 200
    await soon(lambda: rig.gate(ollama) == f"http://127.0.0.2:{port}")
    assert rig.daemon.status().servers[0].gate_cause is None


async def test_a_reload_that_drops_one_address_keeps_the_other(rig, ollama):
    await rig.start(ollama.entry(gate=["127.0.0.1:0", "127.0.0.2:0"]))
    first = rig.gate(ollama)
    rig.configure(ollama.entry(gate=["127.0.0.2:0"]))
    await rig.daemon.reload()
    assert await status_of(rig, rig.gate(ollama)) == 200
    with pytest.raises(OSError):
        await status_of(rig, first)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "gpubox.lan:11434"}, 200),
        ({"Host": "GPUbox.lan."}, 200),
        ({"Host": "gpubox.lan.example"}, 403),
        ({"Host": "other.gpubox.lan"}, 403),
        ({"Host": "gpubox.lan", "Origin": "http://gpubox.lan"}, 403),
    ],
)
async def test_only_an_exact_name_in_hosts_is_replaced_and_origin_never(rig, ollama, headers, status):
    await rig.start(ollama.entry(gate="127.0.0.1:0", hosts=["gpubox.lan"]))
    assert await status_of(rig, rig.gate(ollama), **headers) == status


async def test_the_log_explains_a_refused_host_name_once_and_does_not_quote_it(rig, ollama, caplog):
    await rig.start(ollama)
    assert await status_of(rig, rig.gate(ollama), Origin="http://elsewhere") == 403
    assert "`hosts`" not in caplog.text
    for _ in range(2):
        assert await status_of(rig, rig.gate(ollama), Host="gpubox.lan") == 403
    assert caplog.text.count("add that name to its `hosts`") == 1
    assert "gpubox" not in caplog.text


@pytest.mark.parametrize(
    ("gate", "addresses"),
    [
        ("127.0.0.1:1", [("127.0.0.1", 1)]),
        (1, [("127.0.0.1", 1)]),
        ("off", []),
        ([], []),
        (["http://127.0.0.1:1/", "172.17.0.1:1"], [("127.0.0.1", 1), ("172.17.0.1", 1)]),
        (["0.0.0.0:1", "[::]:1"], [("0.0.0.0", 1), ("::", 1)]),
        (["172.17.0.1:11434"], [("172.17.0.1", 11434)]),
    ],
)
def test_a_gate_is_one_address_or_a_list(gate, addresses):
    assert list(server_with(gate=gate).gates) == addresses


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gate": ["127.0.0.1:1", "localhost:1"]}, "overlap; keep one"),
        ({"gate": ["0.0.0.0:1", "172.17.0.1:1"]}, "overlap; keep one"),
        ({"gate": ["127.0.0.1:1", "127.0.0.1:11434"]}, "127.0.0.1:11434 is the url of ollama"),
        ({"gate": list(range(1, 10))}, "has 9 addresses; the most is 8"),
        ({"gate": "127.0.0.1:1, 172.17.0.1:1"}, "must be HOST:PORT"),
        ({"hosts": ["*.lan"]}, "must be one exact host name"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cause(keys, message):
    with pytest.raises(ValueError, match=message):
        server_with(**keys)


def test_a_host_may_be_pasted_as_the_url_that_clients_use():
    assert server_with(hosts=["http://GPUbox.lan:11434/", "ollama"]).hosts == {"gpubox.lan", "ollama"}
