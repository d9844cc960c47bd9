import asyncio
import logging
import signal
import threading
import time

import prometheus_client
import pytest

import vrammon
from tests.support.machines import DGPU
from tests.support.product import QUICK
from tests.support.waiting import soon
from vrammon.machine import files
from vrammon.monitor import engine
from vrammon.values.text import GIB


class OwnModels:
    name = "app"

    def __init__(self, card, **sizes):
        self.card, self.loaded = card, {}
        for age, (name, size) in enumerate(reversed(sizes.items())):
            card.hold(name, size)
            self.loaded[name] = vrammon.Model(name, size=size * GIB, last_used=time.monotonic() - age)

    async def models(self):
        return list(self.loaded.values())

    async def unload(self, name):
        del self.loaded[name]
        self.card.hold(name, 0)


@pytest.fixture
def monitor(machine, card):
    return vrammon.Monitor(vrammon.Settings.from_dict(QUICK), root=machine.root)


def test_the_public_names_are_these():
    assert sorted(vrammon.__all__) == ["Event", "Gpu", "Model", "Monitor", "Server", "Settings", "reserve", "sample"]
    assert all(getattr(vrammon, name) for name in vrammon.__all__)


async def test_sample_works_inside_a_running_loop(machine, card):
    assert [gpu.id for gpu in vrammon.sample(root=machine.root)] == [DGPU]


async def test_callbacks_do_not_wait_for_one_that_is_slow_or_failing(monitor, card):
    heard, threads, release = [], [], threading.Event()

    async def listen(event):
        heard.append(event.event)

    async with monitor:
        monitor.subscribe(lambda event: release.wait(30), timeout=0.1)
        monitor.subscribe(lambda event: 1 / 0)
        monitor.subscribe(lambda event: threads.append(threading.current_thread()), events=["ok"])
        unsubscribe = monitor.subscribe(listen)
        card.hold("game", 23)
        await soon(lambda: heard)
        unsubscribe()
        card.hold("game", 0)
        await soon(lambda: threads)
        registry = prometheus_client.CollectorRegistry()
        registry.register(monitor.collector())
        await soon(lambda: registry.get_sample_value("vrammon_hook_failures_total") == 4)
    release.set()
    assert heard == ["critical"] and threads != [threading.current_thread()]


async def test_make_room_evicts_just_enough_or_nothing(monitor, card):
    server = OwnModels(card, idle=8, recent=8)
    async with monitor:
        monitor.add_server(server)
        assert await monitor.make_room(25 * GIB) is None and len(server.loaded) == 2
        assert (await monitor.make_room(12 * GIB, gpu="03:00.0")).available == 16 * GIB
        with pytest.raises(ValueError, match=DGPU):
            await monitor.make_room(GIB, gpu="0000:99:00.0")
    assert list(server.loaded) == ["recent"]


async def test_embedded_it_leaves_the_host_program_alone(monitor, card, folder, capfd):
    def host_state():
        default_series = {family.name for family in prometheus_client.REGISTRY.collect()}
        return signal.getsignal(signal.SIGTERM), list(logging.getLogger().handlers), default_series, asyncio.all_tasks()

    before, server = host_state(), OwnModels(card, model=8)
    async with monitor:
        monitor.add_server(server)
        await monitor.make_room(20 * GIB)
        assert host_state()[:3] == before[:3]
    assert host_state() == before and capfd.readouterr() == ("", "")
    assert not (folder / "state").exists() and not (folder / "run").exists()


async def test_the_collector_can_be_scraped_from_another_thread(monitor):
    registry = prometheus_client.CollectorRegistry()
    registry.register(monitor.collector())
    async with monitor:
        assert await asyncio.to_thread(registry.get_sample_value, "vrammon_pressure_ratio", {"gpu": DGPU}) == 0


async def test_after_a_suspend_no_old_figure_is_served_and_no_time_has_been_held(machine, card, monkeypatch, caplog):
    settings = vrammon.Settings.from_dict({"interval": "50ms", "thresholds": {"critical": {"for": "1s"}}})
    async with vrammon.Monitor(settings, root=machine.root) as monitor:
        card.hold("game", 23)
        await soon(lambda: monitor.gpus[0].pressure > 0.9)
        await asyncio.sleep(0.5)
        monkeypatch.setattr(engine, "uptime", lambda: files.uptime() + 3600)
        resumed = time.monotonic()
        assert (monitor.gpus[0].level, monitor.gpus[0].available) == ("unknown", None)
        await soon(lambda: monitor.gpus[0].level == "critical")
        assert time.monotonic() - resumed >= 1
    assert sum("sampling was interrupted" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize("jump", [-86400, 86400])
async def test_a_jump_of_the_wall_clock_changes_no_decision(machine, card, monkeypatch, jump):
    server, wall_clock = OwnModels(card, model=8), time.time
    settings = vrammon.Settings.from_dict(QUICK | {"eviction": {"min_idle": "2s"}})
    async with vrammon.Monitor(settings, root=machine.root) as monitor:
        used = server.loaded["model"].last_used
        monitor.add_server(server)
        await monitor.make_room(0)
        monkeypatch.setattr(time, "time", lambda: wall_clock() + jump)
        card.hold("game", 15.5)
        await soon(lambda: not server.loaded)
        assert time.monotonic() - used >= 2
