"""Each kind of server behind its gate, beside an idle model."""

import asyncio
import gzip
import json

import pytest
import zstandard

from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, LlamaSwap, LmStudio, Ollama, Vllm
from tests.support.waiting import soon
from vrammon.values.text import GIB

WORKFLOW = {"prompt": {"1": {}}}


@pytest.fixture
def idle(standins, card):
    server = standins.start(Lemonade, card)
    server.load("idle", 14)
    return server


@pytest.fixture
def wanting(standins, card):
    def start(kind, size=16):
        server = standins.start(kind, card)
        server.offered["wanted"] = size
        return server

    return start


def entries(idle, server):
    return idle.entry(name="other"), server


@pytest.mark.parametrize("kind", [Ollama, LlamaCpp, Lemonade, LlamaSwap, LmStudio])
async def test_an_idle_model_goes_before_a_load_and_the_next_request_passes(rig, idle, wanting, kind):
    server = wanting(kind)
    await rig.start(*entries(idle, server))
    assert [await rig.ask(server, "wanted") for _ in range(2)] == [200, 200]
    assert (idle.unloaded, server.failed, server.free) == (["idle"], [], 8)
    (receipt,) = await soon(lambda: rig.receipts)
    assert (receipt.outcome, receipt.freed_bytes, receipt.demanded_by) == ("freed", 14 * GIB, "wanted")
    assert receipt.message == f"Unloaded idle (14.0 GiB) because wanted was asked for at the gate of {kind.kind}"
    counts = [await rig.metric("vrammon_gate_requests_total", outcome=each) for each in ("waited", "passed")]
    assert counts == [1, 1] and await rig.metric("vrammon_gate_wait_seconds_count") == 1
    await soon(lambda: rig.gpu.reserved == 0)


@pytest.mark.parametrize("kind", [Ollama, Lemonade, LmStudio])
async def test_nothing_goes_for_a_model_that_fits(rig, idle, wanting, kind):
    server = wanting(kind, 8)
    await rig.start(*entries(idle, server))
    assert (await rig.ask(server, "wanted"), idle.unloaded) == (200, [])


@pytest.mark.parametrize("kind", [Ollama, LlamaCpp, Lemonade, LlamaSwap, LmStudio])
async def test_nothing_goes_for_an_unknown_model_or_a_wrong_key(rig, idle, wanting, folder, kind):
    server = wanting(kind)
    server.key = "s3cret"
    (folder / "key").write_text(server.key)
    await rig.start(*entries(idle, server.entry(gate="127.0.0.1:0", api_key_file=str(folder / "key"))))
    assert await rig.ask(server, "wanted") == 401
    assert await rig.ask(server, "wanted", headers={"Authorization": "Bearer wrong"}) == 401
    assert await rig.ask(server, "unknown", headers={"Authorization": "Bearer s3cret"}) == 404
    assert idle.unloaded == []
    assert await rig.ask(server, "wanted", headers={"Authorization": "Bearer s3cret"}) == 200


@pytest.mark.parametrize(
    ("kind", "headers"),
    [
        (Ollama, {"Host": "box.lan"}),
        (Ollama, {"Origin": "http://else.example"}),
        (ComfyUi, {"Origin": "http://else.example"}),
    ],
)
async def test_nothing_goes_for_a_host_or_origin_that_the_server_refuses(rig, idle, wanting, kind, headers):
    server = wanting(kind)
    await rig.start(*entries(idle, server))
    path = "/prompt" if kind is ComfyUi else "/api/chat"
    assert (await rig.ask(server, WORKFLOW | {"model": "wanted"}, path, headers=headers), idle.unloaded) == (403, [])


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        (json.dumps({"prompt": "x" * 3_000_000, "model": "wanted"}).encode(), {}),
        (gzip.compress(b'{"model": "wanted"}'), {"Content-Encoding": "gzip"}),
        (zstandard.compress(b'{"model": "wanted"}'), {"Content-Encoding": "zstd"}),
        (
            b'--b\r\nContent-Disposition: form-data; name="file"; filename="model"\r\n\r\n'
            + b"x" * 2_000_000
            + b'\r\n--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nwanted\r\n--b--\r\n',
            {"Content-Type": "multipart/form-data; boundary=b"},
        ),
        (b'\xef\xbb\xbf{"prompt": "\\ud83d", "changed": NaN, "model": "wanted"} and more', {}),
    ],
    ids=["large", "gzip", "zstd", "after a file", "not quite JSON"],
)
async def test_the_model_is_found_wherever_it_is_in_a_body(rig, idle, wanting, data, headers):
    server = wanting(Ollama)
    await rig.start(*entries(idle, server))
    async with rig.session.post(f"{rig.gate(server)}/v1/audio/transcriptions", data=data, headers=headers):
        assert idle.unloaded == ["idle"] and data in (each.raw for each in server.requests)


async def test_ollama_swaps_its_own_models_at_once(rig, wanting):
    server = wanting(Ollama)
    server.load("own", 14)
    await rig.start(server, eviction={"min_idle": "1h", "turn": "1h"})
    assert (await rig.ask(server, "wanted"), server.unloaded, list(server.models)) == (200, [], ["wanted"])


@pytest.mark.parametrize("kind", [Ollama, LlamaCpp, LlamaSwap, LmStudio])
async def test_an_answer_is_never_cut_and_lists_pass_while_a_request_waits(rig, standins, card, wanting, kind):
    first, second = standins.start(kind, card), wanting(Lemonade)
    first.load("answering", 14)
    first.may_answer.clear()
    await rig.start(first, second, eviction={"turn": 0})
    answer = asyncio.create_task(rig.ask(first, "answering"))
    await soon(lambda: first.running)
    held = asyncio.create_task(rig.ask(second, "wanted"))
    (waiter,) = await soon(lambda: rig.gpu.waiting)
    assert (waiter.who, waiter.bytes) == ("wanted", 16 * GIB)
    await soon(lambda: rig.daemon.watcher.gates["lemonade"].waiting)
    assert await rig.metric("vrammon_gate_waiting", server="lemonade") == 1
    async with rig.session.get(f"{rig.gate(second)}/api/v1/models") as listed:
        assert listed.status == 200 and first.unloaded == []
    first.may_answer.set()
    assert (await answer, await held, first.unloaded) == (200, 200, ["answering"])


async def test_waiting_ends_with_503_that_names_who_has_the_gpu(rig, idle, wanting):
    server = wanting(Ollama)
    idle.models["idle"].busy = True
    await rig.start(*entries(idle, server), eviction={"max_wait": "1s"})
    reply = await rig.post(server, "wanted", "/api/chat")
    assert (reply.status, reply.headers["Retry-After"]) == (503, "10")
    assert (await reply.json())["error"].startswith("vrammon: wanted got no room in 1 s. It was waiting for idle")
    assert [(each.server, each.model) for each in rig.told("wait_expired")] == [("ollama", "wanted")]
    assert await rig.metric("vrammon_gate_requests_total", outcome="expired") == 1 and server.models == {}


async def test_nothing_goes_for_a_client_that_has_left(rig, idle, wanting):
    server = wanting(Ollama)
    idle.models["idle"].busy = True
    await rig.start(*entries(idle, server))
    request = asyncio.create_task(rig.ask(server, "wanted"))
    await soon(lambda: rig.gpu.waiting)
    request.cancel()
    await soon(lambda: not rig.gpu.waiting)
    idle.models["idle"].busy = False
    await soon(lambda: rig.gpu.models[0].reason != "busy")
    assert idle.unloaded == [] and await rig.metric("vrammon_gate_requests_total", outcome="abandoned") == 1


async def test_a_load_that_fails_gets_more_room_and_is_sent_once_more(rig, idle, wanting):
    server = wanting(LlamaCpp)
    await rig.start(*entries(idle, server), models=[{"match": "wanted", "needs": "8GiB"}])
    assert (await rig.ask(server, "wanted"), server.failed, idle.unloaded) == (200, ["wanted"], ["idle"])
    assert len(rig.told("load_failed")) == 1


async def test_a_load_that_fails_with_nothing_more_to_go_gets_its_servers_own_error(rig, card, wanting):
    server = wanting(LlamaCpp)
    card.hold("game", 12)
    await rig.start(server)
    reply = await rig.post(server, "wanted")
    assert (reply.status, json.loads(await reply.text()), server.failed) == (500, LlamaCpp.load_error, ["wanted"])
    assert "Content-Type" not in reply.headers  # as its server sent it
    await soon(lambda: rig.gpu.reserved == 0)


async def test_a_size_is_remembered_across_a_restart(rig, idle, wanting, folder):
    server = wanting(LlamaCpp, 4)  # which has no estimate here, so it gets the GPU to itself
    await rig.start(*entries(idle, server))
    assert (await rig.ask(server, "wanted"), idle.unloaded) == (200, ["idle"])
    await soon(lambda: rig.gpu.reserved == 0)
    await rig.parts.aclose()
    assert json.loads((folder / "state/vrammon/sizes.json").read_text())["format"] == 1
    server.drop("wanted")
    idle.load("idle", 14)
    await rig.start(*entries(idle, server))
    assert (await rig.ask(server, "wanted"), idle.unloaded) == (200, ["idle"])


async def test_a_sleeping_vllm_is_woken_once_there_is_room(rig, standins, card, wanting):
    vllm, other = standins.start(Vllm, card), wanting(Lemonade)
    vllm.load("engine", 18)
    await rig.start(vllm, other)
    assert (await rig.ask(other, "wanted"), vllm.unloaded) == (200, ["engine"])
    assert (await rig.ask(vllm, "unknown"), other.unloaded) == (404, [])
    assert await asyncio.gather(rig.ask(vllm, "engine"), rig.ask(vllm, "engine")) == [200, 200]
    assert (other.unloaded, vllm.failed, vllm.paths().count("/wake_up")) == (["wanted"], [], 1)


async def test_a_route_that_vllms_key_does_not_guard_wakes_it_without_one(rig, standins, card, folder):
    vllm = standins.start(Vllm, card)
    vllm.load("engine", 18)
    vllm.drop("engine")
    vllm.key = "s3cret"
    (folder / "key").write_text(vllm.key)
    await rig.start(vllm.entry(gate="127.0.0.1:0", api_key_file=str(folder / "key")))
    assert (await rig.ask(vllm, "engine"), vllm.models) == (401, {})
    await rig.ask(vllm, "engine", "/score")
    assert list(vllm.models) == ["engine"]


async def test_a_request_that_reached_vllm_just_after_it_was_put_to_sleep_wakes_it(rig, standins, card):
    vllm = standins.start(Vllm, card)
    vllm.load("engine", 18)
    await rig.start(vllm)
    vllm.drop("engine")
    assert await rig.ask(vllm, "engine") == 200


@pytest.mark.parametrize(
    ("arguments", "unloaded"), [([], ["idle"]), (["--n-cpu-moe", "30"], ["idle"]), (["--cpu-moe"], ["idle"])]
)
async def test_a_file_that_seems_too_large_gets_room(rig, idle, wanting, folder, arguments, unloaded):
    server = wanting(LlamaCpp)
    with (folder / "model.gguf").open("wb") as file:
        file.truncate(60 * GIB)
    server.arguments = ["--model", str(folder / "model.gguf"), *arguments]
    await rig.start(*entries(idle, server))
    assert (await rig.ask(server, "wanted"), idle.unloaded) == (200 if unloaded else 500, unloaded)


async def test_nothing_goes_for_a_llama_cpp_request_that_loads_nothing(rig, idle, wanting):
    server = wanting(LlamaCpp)
    server.load("wanted", 0, status="sleeping")
    await rig.start(*entries(idle, server))
    assert [await rig.ask(server, "wanted", path) for path in ("/api/show", "/v1/chat/completion")] == [404, 404]
    async with rig.session.get(f"{rig.gate(server)}/props?model=wanted") as reply:
        assert (reply.status, idle.unloaded) == (200, [])


async def test_room_is_made_although_ollama_cannot_list_its_sizes(rig, idle, wanting):
    server = wanting(Ollama)
    server.overrides["/api/tags"] = lambda handler: handler.reply(500)
    await rig.start(*entries(idle, server))
    assert (await rig.ask(server, "wanted"), idle.unloaded) == (200, ["idle"])


async def test_a_request_that_could_not_be_examined_is_not_cut_and_the_log_says_why(rig, wanting, caplog):
    server, other = wanting(LlamaCpp), wanting(Lemonade)
    server.has_slots = False
    server.may_answer.clear()
    await rig.start(server, other, eviction={"turn": 0})
    server.overrides["/props"] = lambda handler: handler.reply(503)
    first = asyncio.create_task(rig.ask(server, "wanted"))
    await soon(lambda: server.running)
    second = asyncio.create_task(rig.ask(other, "wanted"))
    await soon(lambda: [each for each in rig.gpu.waiting if "finish its answer" in each.reason])
    server.may_answer.set()
    assert await asyncio.gather(first, second) == [200, 200] and "/props answered 503" in caplog.text


async def test_nothing_goes_for_a_server_that_stops_while_its_request_waits(rig, idle, wanting):
    server = wanting(LlamaCpp)
    idle.models["idle"].busy = True
    await rig.start(*entries(idle, server), eviction={"turn": 0})
    answer = asyncio.create_task(rig.ask(server, "wanted"))
    await soon(lambda: rig.gpu.waiting)
    server.close()
    assert (await answer, idle.unloaded) == (502, [])


@pytest.mark.parametrize(("address", "status"), [("127.0.0.1:0", 200), ("0.0.0.0:0", 403)])
async def test_vllms_development_routes_are_refused_off_loopback(rig, standins, card, address, status):
    vllm = standins.start(Vllm, card)
    vllm.load("engine", 18)
    await rig.start(vllm.entry(gate=address))
    gate = rig.gate(vllm).replace("0.0.0.0", "127.0.0.1")
    for method, path in (("GET", "/is_sleeping"), ("GET", "/server_%69nfo"), ("POST", "/sleep?level=2")):
        async with rig.session.request(method, gate + path) as reply:
            assert reply.status == status


async def test_a_render_keeps_its_memory_until_its_queue_is_empty(rig, standins, card, wanting):
    comfyui, chat = standins.start(ComfyUi, card), wanting(Lemonade, 9)
    comfyui.weights, comfyui.activations = 13, 5
    comfyui.may_answer.clear()
    await rig.start(comfyui, chat, models=[{"match": "comfyui", "needs": "18GiB"}], eviction={"turn": 0})
    assert await rig.ask(comfyui, WORKFLOW, "/api/prompt") == 200
    await soon(lambda: comfyui.models and rig.gpu.reserved < 6 * GIB)
    answer = asyncio.create_task(rig.ask(chat, "wanted"))  # it would fit now, but not at the render's end
    await soon(lambda: rig.gpu.waiting)
    assert rig.gpu.reserved >= 5 * GIB
    comfyui.may_answer.set()
    assert (await answer, comfyui.failed, len(comfyui.history), comfyui.unloaded) == (200, [], 1, [])


async def test_a_job_that_comfyui_rejects_holds_nothing(rig, standins, card):
    comfyui = standins.start(ComfyUi, card)
    await rig.start(comfyui)
    assert await rig.ask(comfyui, {"prompt": {}}, "/prompt") == 400
    await soon(lambda: rig.gpu.reserved == 0)


async def test_a_fault_in_the_policy_lets_requests_through(rig, idle, wanting, monkeypatch, caplog):
    server = wanting(Ollama)
    await rig.start(*entries(idle, server))
    monkeypatch.setattr("vrammon.policy.demands.gate.plan", lambda *_: 1 / 0)
    assert [await rig.ask(server, "wanted") for _ in range(2)] == [200, 200]
    assert sum("internal error" in record.message for record in caplog.records) == 1
    caplog.clear()
