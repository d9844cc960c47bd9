"""The adapter of a service, against simulated managers. tests/ship/test_services.py has the real ones."""

import asyncio
import os

import pytest

from tests.support.standins.service import Managers
from tests.support.waiting import soon
from vrammon.plumbing.errors import CallError
from vrammon.servers import KINDS
from vrammon.servers.service import containers as service_containers
from vrammon.servers.service import lifecycle as service_lifecycle
from vrammon.servers.service import units as service_units
from vrammon.settings import Settings

NAMES = {"systemctl": "tts.service", "docker": "tts", "podman": "tts"}


@pytest.fixture
def managers(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)  # A user's daemon looks for that user's units.
    with Managers(folder) as managers:
        yield managers


@pytest.fixture(params=NAMES)
def service(request, managers):
    return managers.add(NAMES[request.param], request.param)


@pytest.fixture
def unit(managers):
    return managers.add("tts.service")


@pytest.fixture
async def adapt():
    adapters = []

    def adapt(entry):
        (settings,) = Settings.from_dict({"servers": [entry]}).servers
        adapters.append(KINDS[settings.kind](settings))
        return adapters[-1]

    yield adapt
    for adapter in adapters:
        await adapter.close()


async def listed(adapter):
    return [(model.name, "loading" if model.loading else "ready") for model in await adapter.models()]


async def until_listed(adapter, wanted):
    async with asyncio.timeout(30):
        while await listed(adapter) != wanted:
            await asyncio.sleep(0.02)


async def test_it_is_one_model_from_a_restore_to_an_unload(service, adapt):
    adapter = adapt(service.entry())
    assert await listed(adapter) == []

    service.behaviour = "hang"
    restoring = asyncio.create_task(adapter.restore("tts"))
    await soon(lambda: len(service.requests) > 2)
    assert await listed(adapter) == [("tts", "loading")]
    assert not restoring.done()

    service.ready_at = 0
    await restoring
    assert await listed(adapter) == [("tts", "ready")]

    await adapter.unload("tts")
    assert not service.is_running
    assert await listed(adapter) == []


async def test_a_start_and_a_stop_by_someone_else_are_seen(service, adapt):
    adapter = adapt(service.entry())
    await adapter.models()
    service.behaviour = "hang"
    service.start()
    assert await listed(adapter) == [("tts", "loading")]
    service.ready_at = 0
    assert await listed(adapter) == [("tts", "ready")]
    service.stop()
    assert await listed(adapter) == []


async def test_a_restart_by_someone_else_is_loading_again(service, adapt):
    adapter = adapt(service.entry())
    await adapter.restore("tts")
    await adapter.models()
    service.stop()
    service.behaviour = "hang"
    service.start()
    assert await listed(adapter) == [("tts", "loading")]


@pytest.mark.parametrize("is_running", [False, True])
async def test_while_nothing_changes_a_list_costs_no_command_and_no_request(service, managers, adapt, is_running):
    adapter = adapt(service.entry())
    if is_running:
        await adapter.restore("tts")
    await adapter.models()
    before = managers.commands, service.paths()
    for _ in range(5):
        await adapter.models()
    assert (managers.commands, service.paths()) == before


async def test_a_start_that_ends_says_how_and_where_the_log_is(service, adapt):
    service.behaviour = "crash"
    adapter = adapt(service.entry())
    with pytest.raises(CallError, match=r"ended .*status 1.*; see `(journalctl --user -u|docker logs|podman logs) tts"):
        await adapter.restore("tts")
    assert await listed(adapter) == []


async def test_a_start_that_hangs_is_stopped(service, adapt):
    service.behaviour = "hang"
    service.start()  # On a loaded machine, the time could be up before the command that starts it has run.
    with pytest.raises(CallError, match=r"not ready after 1 s \(.*\); check its log.*raise `timeout`"):
        await adapt(service.entry(timeout="1s")).restore("tts")
    assert not service.is_running


async def test_one_that_others_started_and_that_never_gets_ready_becomes_evictable(unit, adapt):
    unit.behaviour = "hang"
    unit.start()
    adapter = adapt(unit.entry(timeout="300ms"))
    assert await listed(adapter) == [("tts", "loading")]
    await until_listed(adapter, [("tts", "ready")])


@pytest.mark.parametrize(
    ("health", "status", "is_ready"),
    [(None, 404, True), (None, 500, False), ("/", 404, False), ("/", 204, True), ("/", 401, True)],
)
async def test_what_counts_as_ready(unit, adapt, health, status, is_ready):
    unit.load_s = 0
    unit.replies["/"] = status, {}, b""
    unit.start()
    (model,) = await adapt(unit.entry(health=health)).models()
    assert model.loading != is_ready


async def test_one_that_a_stop_would_delete_is_never_stopped(service, adapt):
    service.start()
    adapter = adapt(service.entry())
    await adapter.models()
    service.removes_itself = True  # It has been made anew since that list.
    with pytest.raises(CallError, match="a stop would delete it"):
        await adapter.unload("tts")
    (model,) = await adapter.models()
    assert service.is_running
    assert "a stop would delete it" in model.obstacle


async def test_nor_is_it_stopped_when_it_does_not_get_ready(service, adapt):
    service.removes_itself = True
    service.behaviour = "hang"
    service.start()
    with pytest.raises(CallError, match="not ready"):
        await adapt(service.entry(timeout="300ms")).restore("tts")
    assert service.is_running


async def test_a_container_that_could_not_be_stopped_again_is_not_started(managers, adapt):
    container = managers.add("tts", "docker")
    container.removes_itself = True
    with pytest.raises(CallError, match="made with --rm"):
        await adapt(container.entry()).restore("tts")
    assert container.starts == 0


async def test_a_refused_permission_names_the_remedy(unit, adapt, monkeypatch):
    unit.behaviour = "denied"
    monkeypatch.setattr(service_units, "is_daemon_user", lambda: True)
    adapter = adapt(unit.entry())
    with pytest.raises(CallError, match=r"not permitted to start tts.service; `sudo vrammon setup` installs[^.]*$"):
        await adapter.restore("tts")
    assert await listed(adapter) == []


@pytest.mark.parametrize(
    ("key", "message"),
    [("unit", "systemd has no unit absent.service; `systemctl list"), ("container", "No such container.*ps -a")],
)
async def test_an_unknown_name_is_down_with_the_remedy_and_is_not_asked_for_at_each_list(
    managers, adapt, key, message, monkeypatch
):
    monkeypatch.setattr(service_lifecycle, "FIRST_RETRY_S", 60)
    adapter = adapt({"kind": "service", key: "absent", "url": "127.0.0.1:1"})
    counts = []
    for _ in range(2):
        with pytest.raises(CallError, match=message):
            await adapter.models()
        counts.append(len(managers.commands))
    assert counts[0] == counts[1]


async def test_a_missing_runtime_is_named(adapt, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(CallError, match="neither docker nor podman is on the PATH"):
        await adapt({"kind": "service", "container": "tts", "url": "127.0.0.1:1"}).models()


async def test_the_systems_service_never_runs_a_container_runtime(managers, adapt, monkeypatch):
    monkeypatch.setattr(service_containers, "is_daemon_user", lambda: True)
    with pytest.raises(CallError, match="`sudo vrammon setup`"):
        await adapt(managers.add("tts", "docker").entry()).models()
    assert managers.commands == ["systemctl --no-ask-password start -- vrammon-container-inspect-tts.service"]


class TestCommandWithUrl:
    @pytest.fixture
    def entry(self, unit):
        return {
            "kind": "command",
            "name": "tts",
            "url": unit.url,
            "test": ["sh", "-c", "systemctl show tts.service | grep -q =active"],
            "unload": ["systemctl", "stop", "tts.service"],
            "restore": ["systemctl", "start", "tts.service"],
            "busy": ["true"],
        }

    async def test_a_restore_returns_when_it_is_ready(self, unit, entry, adapt):
        adapter = adapt(entry)
        await adapter.restore("tts")
        (model,) = await adapter.models()
        assert (model.loading, model.busy, adapter.traits.kind) == (False, True, "command")
        await adapter.unload("tts")
        assert await listed(adapter) == []

    async def test_a_restore_joins_a_start_and_runs_no_second_copy(self, unit, managers, entry, adapt):
        unit.start()
        await adapt(entry).restore("tts")
        assert not [command for command in managers.commands if "start" in command]

    async def test_nor_while_the_first_copy_has_yet_to_open_its_port(self, entry, adapt, folder):
        runs = folder / "runs"
        commands = {"test": ["test", "-e", str(runs)], "restore": ["false"], "unload": ["true"]}
        adapter = adapt(entry | commands | {"timeout": "1s"})
        assert await listed(adapter) == []
        runs.touch()
        with pytest.raises(CallError, match="not ready"):
            await adapter.restore("tts")

    async def test_one_that_appears_late_and_then_ends_is_not_waited_for(self, entry, adapt, folder):
        count = folder / "count"
        runs_at_third_test = ["sh", "-c", f"echo >> {count}; test $(wc -l < {count}) = 3"]
        adapter = adapt(entry | {"test": runs_at_third_test, "restore": ["true"], "timeout": "30s"})
        with pytest.raises(CallError, match="ended before it was ready"):
            await adapter.restore("tts")

    async def test_without_restore_it_is_left_to_load_by_itself(self, entry, adapt):
        traits = adapt(entry | {"restore": None}).traits
        assert (traits.needs_restore, traits.loadable) == (False, False)
