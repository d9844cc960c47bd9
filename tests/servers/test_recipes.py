"""The manual's `command` recipes, with the real curl and jq, against stand-ins."""

import re

import pytest
import yaml

from tests.support.product import REPOSITORY
from tests.support.standins import StandIn
from tests.support.waiting import program
from vrammon.plumbing.errors import CallError
from vrammon.servers import KINDS
from vrammon.settings import Settings

DOCKER = """#!/bin/sh
case "$*" in
  "top tts") test ! -e "$0.stopped" ;;
  "stop tts") touch "$0.stopped" ;;
  "start tts") rm "$0.stopped" ;;
  *) exit 125 ;;
esac
"""


class Servers(StandIn):
    """Forge, InvokeAI and KoboldCpp, whose routes do not meet."""

    is_loaded, is_busy = True, False

    def route(self, request):
        match request.method, request.path:
            case "GET", "/sdapi/v1/memory":
                return 200, {"cuda": {"reserved": {"current": 7e9 if self.is_loaded else 2e7}}}
            case "GET", "/sdapi/v1/progress":
                return 200, {"state": {"job_count": -self.is_busy}}  # -1 until it has counted them
            case "GET", "/api/v2/models/stats":
                return 200, {"in_cache": 4} if self.is_loaded else None
            case "GET", "/api/v1/queue/default/status":
                return 200, {"queue": {"pending": 0, "in_progress": int(self.is_busy)}}
            case "GET", "/api/v1/model":
                return 200, {"result": "koboldcpp/model" if self.is_loaded else "inactive"}
            case "GET", "/api/extra/perf":
                return 200, {"idle": int(not self.is_busy), "queue": 0}
            case "POST", "/sdapi/v1/unload-checkpoint" | "/api/v2/models/empty_model_cache":
                self.is_loaded = False
                return 200, {}
            case "POST", "/api/admin/reload_config":
                self.is_loaded = request.body["filename"] == "initial_model" if self.obeys else self.is_loaded
                return 200, {"success": self.obeys}
        return super().route(request)


@pytest.fixture
def server(standins):
    return standins.start(Servers)


@pytest.fixture
def recipe(server, monkeypatch):
    program("curl"), program("jq")
    monkeypatch.setenv("no_proxy", "*")
    text = (
        (REPOSITORY / "docs/reference/servers.md")
        .read_text()
        .partition("### Recipes")[2]
        .partition("```yaml")[2]
        .partition("```")[0]
    )
    settings = Settings.from_dict(yaml.safe_load(re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{server.port}", text)))
    return {entry.name: KINDS["command"](entry) for entry in settings.servers}


async def busy(adapter):
    return [model.busy for model in await adapter.models()]


@pytest.mark.parametrize("name", ["forge", "invokeai", "koboldcpp"])
async def test_a_recipe_shows_busy_and_idle_and_unloads(server, recipe, name):
    assert await busy(recipe[name]) == [False]
    server.is_busy = True
    assert await busy(recipe[name]) == [True]
    server.overrides = dict.fromkeys(server.paths()[1::2], lambda handler: handler.reply(500))
    assert await busy(recipe[name]) == [None]
    await recipe[name].unload(name)
    assert await busy(recipe[name]) == []


async def test_koboldcpp_is_restored_and_its_refusal_is_a_failure(server, recipe):
    server.is_loaded = False
    await recipe["koboldcpp"].restore("koboldcpp")
    server.obeys = False
    with pytest.raises(CallError):
        await recipe["koboldcpp"].unload("koboldcpp")
    assert await busy(recipe["koboldcpp"]) == [False]


async def test_a_container_is_stopped_and_started(recipe, folder):
    (folder / "bin").mkdir()
    (folder / "bin/docker").write_text(DOCKER)
    (folder / "bin/docker").chmod(0o755)
    await recipe["tts"].unload("tts")
    assert await busy(recipe["tts"]) == []
    await recipe["tts"].restore("tts")
    assert await busy(recipe["tts"]) == [None]
