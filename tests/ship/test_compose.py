"""The Compose example, as Compose itself reads it. No engine is needed, and no container runs."""

import json

import pytest

from tests.ship.steps import succeed
from tests.support.product import REPOSITORY
from tests.support.waiting import program
from vrammon.settings import Settings, units
from vrammon.values.addresses import DOCKERS_BRIDGE

EXAMPLE = REPOSITORY / "config/compose"


@pytest.fixture(scope="module")
def containers():
    model = succeed(program("docker-compose"), "--file", EXAMPLE / "compose.yaml", "config", "--format", "json")
    return json.loads(model)["services"]


@pytest.fixture
def servers():
    return {server.name: server for server in Settings.load(EXAMPLE / "vrammon.yaml").servers}


@pytest.mark.parametrize(
    ("server", "container", "variable"),
    [("ollama", "ollama", "OLLAMA_BASE_URL"), ("tts", "kokoro", "AUDIO_TTS_OPENAI_API_BASE_URL")],
)
def test_a_server_is_published_for_vrammon_and_its_client_uses_the_gate(
    containers, servers, server, container, variable
):
    (port,) = containers[container]["ports"]
    assert (port["host_ip"], int(port["published"])) == units.url_address(servers[server].url)

    client = containers["open-webui"]
    host, gate_port = units.url_address(client["environment"][variable])
    assert client["extra_hosts"] == [f"{host}=host-gateway"]
    assert (DOCKERS_BRIDGE, gate_port) in servers[server].gates


def test_the_service_has_a_fixed_name_and_stays_stopped(containers, servers):
    assert containers["kokoro"]["container_name"] == servers["tts"].container
    assert containers["kokoro"]["restart"] == "unless-stopped"
