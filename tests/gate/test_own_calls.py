"""A job that calls a gate and waits for the answer is served from its own room, and nobody else is."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.product import http, quick
from tests.support.standins import ComfyUi, Lemonade, Ollama
from tests.support.waiting import PATIENCE_S, eventually, free_port, soon

CALL_WHEN_TOLD = """
import sys, urllib.request
print("started", flush=True)
input()
print(urllib.request.urlopen(sys.argv[1], b'{"model": "chat"}').status, flush=True)
input()
"""


@pytest.mark.parametrize("upset", ["none", "fault", "around its gate"])
async def test_a_workflow_calls_ollama_beside_an_unrelated_client(rig, start, monkeypatch, caplog, upset):
    comfyui = start(ComfyUi)
    comfyui.weights = 6
    comfyui.activations = 12
    comfyui.may_answer.clear()
    ollama = start(Ollama, chat=8)
    other = start(Lemonade, unrelated=8)
    await rig.start(comfyui, ollama.entry(gate=f"127.0.0.1:{free_port()}"), other, eviction={"max_wait": "30s"})
    workflow = {"prompt": {"1": {"class_type": "OllamaGenerate", "inputs": {"url": rig.gate(ollama)}}}}
    address = comfyui.url if upset == "around its gate" else rig.gate(comfyui)
    async with rig.session.post(f"{address}/prompt", json=workflow):
        await soon(lambda: comfyui.models and rig.gpu.reserved)
    if upset == "fault":
        with monkeypatch.context() as broken:
            broken.setattr("vrammon.policy.demands.upkeep.patrol", lambda state: 1 / 0)
            await rig.daemon.watcher.next_reading()
        caplog.clear()
    unrelated = asyncio.create_task(rig.ask(other, "unrelated"))
    await soon(lambda: rig.daemon.watcher.gates["lemonade"].waiting)

    assert await rig.ask(ollama, "chat") == 200

    await soon(lambda: ollama.unloaded)
    assert not unrelated.done()
    comfyui.may_answer.set()
    await soon(lambda: comfyui.history)
    assert (await unrelated, comfyui.failed) == (200, [])


async def test_a_workflow_of_a_comfyui_without_a_gate_is_not_made_to_wait_for_itself(rig, start):
    comfyui = start(ComfyUi)
    comfyui.weights = 18
    comfyui.may_answer.clear()
    ollama = start(Ollama, chat=8)
    await rig.start(comfyui.entry(), ollama.entry(gate=f"127.0.0.1:{free_port()}"), eviction={"max_wait": "10s"})
    comfyui.submit({"1": {"inputs": {"url": rig.gate(ollama)}}})
    await soon(lambda: comfyui.models)

    assert await rig.ask(ollama, "chat") == 200

    comfyui.may_answer.set()
    await soon(lambda: comfyui.history)


def test_a_command_that_holds_the_gpu_calls_ollama_beside_an_unrelated_client(product, start):
    ollama = start(Ollama, chat=8, unrelated=8)
    daemon = product.start(quick(servers=[ollama.entry(gate="127.0.0.1:0")]))
    chat = eventually(lambda: daemon.status()["servers"][0]["gate"]) + "/api/chat"
    argv = product.argv("exec", "--need", "20GiB", "--hold", "--", sys.executable, "-c", CALL_WHEN_TOLD, chat)
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as command:
        assert command.stdout.readline() == "started\n"
        with ThreadPoolExecutor() as pool:
            unrelated = pool.submit(http, chat, {"model": "unrelated"})
            eventually(lambda: daemon.gpu()["waiting"])
            print(file=command.stdin, flush=True)
            assert command.stdout.readline() == "200\n"
            eventually(lambda: ollama.unloaded == ["chat"])
            assert not unrelated.done()
            command.communicate("\n", PATIENCE_S)
            assert unrelated.result()[0] == 200
