"""Servers, GPUs and the configuration change while a request waits or loads, and it is served all the same."""

import asyncio
import shutil
import threading

import pytest

from tests.support.machines import APU, DGPU, NvidiaSmi, add_halo
from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, Ollama
from tests.support.waiting import soon
from vrammon.policy import core, events
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB


class Shared:
    """Memory whose users are counted as on a `Card`. `show` is given the bytes in use."""

    def __init__(self, show):
        self.held = {}
        self._show = show
        self._lock = threading.Lock()

    def hold(self, user, size):
        with self._lock:
            self.held[user] = size * GIB
            self._show(sum(self.held.values()))


async def take_turns(rig, standins, memory, room, size):
    """Two servers load models that do not fit together, twice each."""
    servers = [standins.start(kind, memory) for kind in (Ollama, Lemonade)]
    for server in servers:
        server.room = room
        server.offered["model"] = size
    await rig.start(*servers)
    assert [await rig.ask(server, "model") for server in servers * 2] == [200] * 4
    assert [len(server.unloaded) for server in servers] == [2, 1]
    assert servers[1].failed == []
    await soon(lambda: len(rig.daemon.watcher.store.loads) == 4)
    assert {load.outcome for load in rig.daemon.watcher.store.loads} == {"whole"}


@pytest.mark.parametrize("hides_pool", [False, True])
async def test_servers_take_turns_where_host_ram_is_the_limit(rig, standins, machine, hides_pool):
    add_halo(machine, host=(125, 100), **{} if hides_pool else {"GPUReclaim": 0})
    most = [0]

    def show(used):
        most[0] = max(most[0], used)
        machine.set_used(APU, "gtt", used)
        if hides_pool:
            machine.set_host(125 * GIB, 100 * GIB - most[0])
        else:
            machine.set_host(125 * GIB, 100 * GIB - used, GPUReclaim=0)

    await take_turns(rig, standins, Shared(show), room=100, size=60)


async def test_servers_take_turns_on_an_nvidia_card(rig, standins, machine):
    smi = NvidiaSmi(machine).add(memory=(16376, 434, 0))
    memory = Shared(lambda used: smi.change(memory=(16376, 434, int(used) // 2**20)))
    await take_turns(rig, standins, memory, room=15.5, size=10)


async def test_nothing_is_evicted_again_for_a_server_whose_list_is_refused(rig, start):
    idle = start(Ollama)
    idle.load("idle", 4)
    server = start(Ollama, "chat")
    server.key = "s3cret"
    await rig.start(idle, server.entry(name="locked", gate="127.0.0.1:0"))
    assert await rig.ask(server, "chat", headers={"Authorization": "Bearer s3cret"}) == 200
    assert idle.unloaded == []


async def test_one_unreadable_moment_does_not_let_a_request_into_a_render(rig, start, card, machine):
    comfyui = start(ComfyUi)
    comfyui.weights = 6
    comfyui.activations = 12
    comfyui.may_answer.clear()
    chat = start(Lemonade, wanted=14)
    await rig.start(comfyui, chat)
    assert await rig.ask(comfyui, {"prompt": {"1": {}}}, "/prompt") == 200
    held = asyncio.create_task(rig.ask(chat, "wanted"))
    await soon(lambda: comfyui.models and rig.daemon.watcher.gates["lemonade"].waiting)
    machine.put(f"{device_folder(DGPU)}/mem_info_vram_used", "")
    await soon(lambda: rig.gpu.state == "unreadable")
    card.hold("nobody", 0)
    await soon(lambda: rig.gpu.state != "unreadable")
    comfyui.may_answer.set()
    assert await held == 200
    await soon(lambda: comfyui.history)
    assert comfyui.failed == []


async def test_a_gpu_that_vanishes_during_a_load_holds_no_request(rig, standins, machine, card):
    memory = Shared(lambda used: None)
    first = standins.start(Ollama, memory)
    second = standins.start(Lemonade)
    first.offered["a"] = second.offered["b"] = 16
    first.may_answer.clear()
    await rig.start(first, second)
    loading = asyncio.create_task(rig.ask(first, "a"))
    await soon(lambda: memory.held)
    held = asyncio.create_task(rig.ask(second, "b"))
    await soon(lambda: rig.gpu.waiting)
    shutil.rmtree(machine.root / device_folder(DGPU))
    await soon(lambda: rig.gpu.state == "unreadable")
    await rig.daemon.reload()
    first.may_answer.set()
    assert (await loading, await held) == (200, 200)


@pytest.mark.parametrize("how", ["dies", "hangs"])
async def test_a_victims_server_fails_during_its_eviction(rig, start, how):
    idle = start(Lemonade, "idle")
    server = start(Ollama, wanted=16)

    def fail(handler):
        idle.overrides["*"] = type(handler).hang if how == "hangs" else lambda each: each.connection.close()
        idle.drop("idle")
        idle.overrides["*"](handler)

    idle.overrides["/api/v1/unload"] = fail
    await rig.start(idle, server, eviction={"max_wait": "20s"})
    assert await rig.ask(server, "wanted") == 200
    assert server.models["wanted"].size_vram == 16 * GIB


async def test_a_server_that_dies_during_its_load_holds_up_nobody(rig, start):
    dying = start(LlamaCpp, first=16)
    other = start(Lemonade, wanted=16)
    may_die = threading.Event()

    def load_and_die(handler):
        dying.hold("first", 16)
        may_die.wait(30)
        dying.closing.set()
        dying.hold("first", 0)
        handler.close_connection = True

    dying.overrides["/v1/chat/completions"] = load_and_die
    await rig.start(dying, other, eviction={"max_wait": "15s"})
    first = asyncio.create_task(rig.ask(dying, "first"))
    await soon(lambda: dying.free < 24)
    held = asyncio.create_task(rig.ask(other, "wanted"))
    await soon(lambda: rig.gpu.waiting)
    may_die.set()
    assert (await first, await held, other.failed) == (502, 200, [])


async def test_reloads_at_every_moment_fail_no_request(rig, start):
    servers = [start(kind, model=14) for kind in (LlamaCpp, Lemonade)]
    await rig.start(*servers)

    async def keep_reloading():
        for count in range(10_000):
            rig.configure(*servers, eviction={"turn": f"{count % 2}s"})
            await rig.daemon.reload()
            await asyncio.sleep(0.03)

    reloading = asyncio.create_task(keep_reloading())
    statuses = await asyncio.gather(*(rig.ask(server, "model") for server in servers * 2))
    reloading.cancel()
    assert (statuses, [server.failed for server in servers]) == ([200] * 4, [[], []])


@pytest.mark.parametrize(
    "kind", [events.DemandMade, events.Examined, events.Observed, events.UnloadAnswered, events.DemandEnded]
)
async def test_a_fault_at_any_step_fails_no_request(rig, start, monkeypatch, caplog, kind):
    idle = start(Lemonade, "idle")
    server = start(LlamaCpp, wanted=16)
    await rig.start(idle, server)
    step = core.Policy.step

    def step_and_raise(policy, event):
        actions = step(policy, event)
        if isinstance(event, kind):
            monkeypatch.setattr(core.Policy, "step", step)
            raise RuntimeError
        return actions

    monkeypatch.setattr(core.Policy, "step", step_and_raise)
    assert (await rig.ask(server, "wanted"), await rig.ask(idle, "idle")) == (200, 200)
    assert (server.failed, idle.failed, rig.daemon.watcher.supervisor.faults) == ([], [], 1)
    caplog.clear()
