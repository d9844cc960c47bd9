"""What counts as use of a model: other names, routes that load nothing, streams that fail, and WebSockets."""

import asyncio

import aiohttp
import pytest

from tests.support.standins import ComfyUi, Lemonade, LlamaSwap, LmStudio, Vllm
from tests.support.waiting import soon
from vrammon.gate import socket_use
from vrammon.gate.failed_streams import FailureWatch
from vrammon.servers import KINDS

GET_OR_LOAD = {"type": "channelCreate", "endpoint": "getOrLoad", "creationParameter": {"identifier": "wanted"}}
LIST_LOADED = {"type": "rpcCall", "endpoint": "listLoaded"}


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    monkeypatch.setattr(socket_use, "QUIET_S", 0.5)


async def exchange(socket, message):
    await socket.send_json(message)
    return await socket.receive_json(timeout=30)


async def test_a_peer_and_a_static_file_evict_nothing_and_an_alias_gets_room(rig, start):
    idle = start(Lemonade, "idle")
    swap = start(LlamaSwap, wanted=16)
    swap.aliases["gpt"] = "wanted"
    swap.peers["far"] = "office"
    await rig.start(idle, swap)
    async with rig.session.get(f"{rig.gate(swap)}/upstream/wanted/x.js") as static:
        assert (static.status, await rig.ask(swap, "office/far"), idle.unloaded) == (409, 200, [])
    assert (await rig.ask(swap, "gpt"), idle.unloaded) == (200, ["idle"])


@pytest.mark.parametrize("name", ["alias", "collection"])
async def test_lemonade_keeps_the_model_that_is_asked_for_under_another_name(rig, start, name):
    server = start(Lemonade, "chat")
    server.aliases["alias"] = "chat"
    server.collections["collection"] = ["chat"]
    await rig.start(server)
    assert ([await rig.ask(server, name) for _ in range(2)], server.unloaded) == ([200, 200], [])


async def test_a_load_that_fails_inside_a_stream_is_a_failure(rig, start):
    swap = start(LlamaSwap, small=4, huge=99)
    swap.sends_loading_state = True
    await rig.start(swap)
    assert [await rig.ask(swap, {"model": name, "stream": True}) for name in ("small", "huge")] == [200, 200]
    failures = await soon(lambda: rig.told("load_failed"))
    assert [event.model for event in failures] == ["huge"]


@pytest.mark.parametrize(
    ("line", "failures"),
    [
        (b'data: {"src":"llama-swap","error":{"message":"upstream command exited prematurely"}}', 1),
        (b'{"error":"upstream command exited prematurely"}', 1),
        (b'data: {"choices":[{"delta":{"content":"\\n{\\"error\\": exited prematurely"}}]}', 0),
    ],
)
def test_a_failure_is_found_across_chunks_and_not_in_a_models_own_words(line, failures):
    found = []
    watch = FailureWatch(KINDS["llama-swap"].failed_load_in_stream, lambda: found.append(True))
    for byte in b"data: {}\n\n" + line + b"\n\n":
        watch.read(bytes([byte]))
    assert len(found) == failures


async def test_a_request_that_loads_nothing_is_not_cut(rig, start):
    swap = start(LlamaSwap, "busy")
    other = start(Lemonade, wanted=16)
    swap.may_answer.clear()
    await rig.start(swap, other, eviction={"turn": 0})
    running = asyncio.create_task(rig.ask(swap, {}, "/upstream/busy/report.json"))
    await soon(lambda: swap.running)
    held = asyncio.create_task(rig.ask(other, "wanted"))
    await soon(lambda: rig.daemon.watcher.gates["lemonade"].waiting)
    await rig.daemon.watcher.next_reading()
    swap.may_answer.set()
    assert (await running, await held, swap.unloaded) == (200, 200, ["busy"])


async def test_an_sdk_load_gets_room_and_pings_pass_while_it_waits(rig, start):
    other = start(Lemonade, "answering")
    studio = start(LmStudio, wanted=16)
    other.may_answer.clear()
    await rig.start(other, studio)
    answer = asyncio.create_task(rig.ask(other, "answering"))
    await soon(lambda: other.running)
    async with rig.session.ws_connect(f"{rig.gate(studio)}/llm", autoping=False) as socket:
        await socket.send_json(GET_OR_LOAD)
        await socket.send_json(LIST_LOADED)
        await socket.ping()
        assert (await socket.receive(timeout=30)).type is aiohttp.WSMsgType.PONG
        other.may_answer.set()
        replies = [await socket.receive_json(timeout=30) for _ in range(2)]
    assert replies == [{"type": "channelSend"}, {"type": "rpcResult", "result": ["wanted"]}]
    assert (await answer, other.unloaded) == (200, ["answering"])


async def test_an_sdk_load_that_gets_no_turn_closes_the_socket_with_the_reason(rig, start):
    other = start(Lemonade, "answering")
    studio = start(LmStudio, wanted=16)
    other.models["answering"].busy = True
    await rig.start(other, studio, eviction={"max_wait": 1})
    async with rig.session.ws_connect(f"{rig.gate(studio)}/llm") as socket:
        await socket.send_json(GET_OR_LOAD)
        closing = await socket.receive(timeout=30)
    assert (closing.data, closing.extra[:8], studio.failed) == (aiohttp.WSCloseCode.TRY_AGAIN_LATER, "vrammon:", [])


async def test_a_socket_keeps_its_model_while_it_predicts_and_not_while_it_polls(rig, start, monkeypatch):
    monkeypatch.setattr(socket_use, "QUIET_S", 2)
    studio = start(LmStudio, "chat")
    other = start(Lemonade, wanted=16)
    predict = {"endpoint": "predict", "creationParameter": {"modelSpecifier": {"query": {"identifier": "chat"}}}}
    await rig.start(studio, other, eviction={"turn": 0})
    async with rig.session.ws_connect(f"{rig.gate(studio)}/llm") as socket:
        await exchange(socket, predict)
        held = asyncio.create_task(rig.ask(other, "wanted"))
        for _ in range(15):
            assert await exchange(socket, predict) == {"type": "channelSend"}
            await asyncio.sleep(0.1)
        while not held.done():
            await exchange(socket, LIST_LOADED)
            await asyncio.sleep(0.1)
    assert (held.result(), studio.unloaded) == (200, ["chat"])


async def test_a_quiet_socket_lets_vllm_sleep_and_its_next_message_wakes_it(rig, start):
    vllm = start(Vllm, "speech")
    other = start(Lemonade, wanted=16)
    await rig.start(vllm, other, eviction={"turn": 0})
    async with rig.session.ws_connect(f"{rig.gate(vllm)}/v1/realtime") as socket:
        assert await exchange(socket, "first") == "first"
        assert (await rig.ask(other, "wanted"), vllm.models) == (200, {})
        assert (await exchange(socket, "second"), other.unloaded) == ("second", ["wanted"])


async def test_comfyuis_status_socket_is_never_use(rig, start):
    comfyui = start(ComfyUi, "checkpoint")
    other = start(Lemonade, wanted=16)
    await rig.start(comfyui, other)
    async with rig.session.ws_connect(f"{rig.gate(comfyui)}/ws") as socket:
        await socket.receive_json(timeout=30)
        assert (await rig.ask(other, "wanted"), comfyui.unloaded) == (200, ["checkpoint"])
