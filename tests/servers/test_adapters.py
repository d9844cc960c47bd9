import contextlib
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import json

from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, LlamaSwap, LmStudio, LocalAi, Ollama, Vllm, Webhook
from tests.support.standins.comfyui import OUT_OF_MEMORY
from tests.support.waiting import free_port
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.http import Reply
from vrammon.servers import KINDS as ADAPTERS
from vrammon.servers import http_adapter
from vrammon.settings import Settings
from vrammon.values.models import Wanted
from vrammon.values.text import GIB

KINDS = [Ollama, LlamaCpp, Lemonade, Vllm, ComfyUi, LlamaSwap, LmStudio]


def adapter_for(entry):
    return ADAPTERS[entry["kind"]](Settings.from_dict({"servers": [entry]}).servers[0])


@pytest.fixture
async def connect(standins):
    adapters = []

    def connect(standin, **settings):
        server = standins.start(standin)
        server.load("model", 4)
        adapters.append(adapter_for(server.entry() | settings))
        return server, adapters[-1]

    yield connect
    for adapter in adapters:
        await adapter.close()


async def only(adapter):
    (model,) = await adapter.models()
    return model


async def shown(server, adapter, fields, names):
    server.load("model", 4, **fields)
    model = await only(adapter)
    return {name: getattr(model, name) for name in names}


@pytest.mark.parametrize("kind", KINDS)
async def test_watching_only_reads_and_an_unload_takes_the_model(connect, kind):
    server, adapter = connect(kind)
    model = await only(adapter)
    assert server.paths("POST") == [] and "/slots" not in server.paths()
    await adapter.unload(model.name)
    assert (server.unloaded, [each for each in await adapter.models() if not each.doubtful]) == (["model"], [])


@pytest.mark.parametrize(("kind", "other"), [(kind, other) for kind in KINDS for other in KINDS if kind is not other])
async def test_a_server_of_another_kind_is_refused(connect, kind, other):
    server, adapter = connect(other, kind=kind.kind)
    with pytest.raises(CallError):
        await adapter.models()
    assert server.paths("POST") == []


@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (lambda handler: handler.hang(), "no answer in"),
        (lambda handler: handler.trickle(), "no answer in"),
        (lambda handler: handler.flood(), "larger than 4 MiB"),
        (lambda handler: handler.reply(200, b"<html>"), "did not answer as lemonade does"),
        (lambda handler: handler.reply(200, b'{"x":' + b"[" * 100_000), "did not answer as lemonade does"),
        (lambda handler: handler.reply(500), "answered 500"),
        (lambda handler: handler.wfile.write(b"SSH-2.0\r\n\r\n"), "not HTTP"),
    ],
)
async def test_a_misbehaving_server_gives_its_cause(connect, misbehave, cause):
    server, adapter = connect(Lemonade)
    server.overrides["*"] = misbehave
    with pytest.raises(CallError, match=cause):
        await adapter.models()


async def test_a_closed_port_gives_its_cause(connect):
    _, adapter = connect(Ollama, url=f"127.0.0.1:{free_port()}")
    with pytest.raises(CallError, match="Connection refused"):
        await adapter.models()


async def test_a_key_is_read_as_people_save_it_and_is_in_no_error(connect, folder):
    server, adapter = connect(Lemonade, api_key_file=folder / "key")
    server.key = "s3cret"
    with pytest.raises(CallError, match="No such file"):
        await adapter.models()
    for wrong in ("s3cret-old", "s3cret\nsecond line"):
        (folder / "key").write_text(wrong)
        with pytest.raises(CallError, match="api_key_file") as error:
            await adapter.models()
        assert "s3cret" not in str(error.value)
    (folder / "key").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    assert (await only(adapter)).name == "model"


async def test_a_key_never_follows_a_redirect(connect, standins, folder):
    (folder / "key").write_text("s3cret")
    server, adapter = connect(Lemonade, api_key_file=folder / "key")
    elsewhere = standins.start(Webhook)
    server.overrides["*"] = lambda handler: handler.reply(307, Location=elsewhere.url)
    with pytest.raises(CallError, match="redirect"):
        await adapter.models()
    assert elsewhere.requests == []


async def test_ollama_is_sent_the_listed_name_and_keep_alive_zero_and_no_prompt(connect):
    server, adapter = connect(Ollama)
    await adapter.unload("team/Model:v1")
    assert server.requests[-1].body == {"model": "team/Model:v1", "keep_alive": 0, "stream": False}


async def test_ollama_answering_with_a_load_is_a_failure(connect):
    server, adapter = connect(Ollama)
    server.overrides["/api/generate"] = lambda handler: handler.reply(200, {"done_reason": "load"})
    with pytest.raises(CallError, match="did not take"):
        await adapter.unload("model")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"busy": None, "device": "gpu", "size": 4 * GIB}),
        ({"busy": True}, {"busy": True}),
        ({"size_vram": 0}, {"device": "cpu", "size": 4 * GIB}),
        ({"size_vram": GIB}, {"device": "gpu", "size": GIB}),
        ({"expires_at": "2319-04-06T15:09:13.798214754+02:00"}, {"busy": None, "pinned": False}),
        ({"expires_at": "0001-01-01T00:00:00Z"}, {"busy": None, "activity": None}),
    ],
)
async def test_what_ollamas_list_shows(connect, fields, expected):
    assert await shown(*connect(Ollama), fields, expected.keys()) == expected


async def test_ollamas_copies_and_short_names_are_aliases_so_that_a_pin_holds(connect):
    server, adapter = connect(Ollama)
    server.models.clear()
    server.load("big:latest", 4, digest="abc")
    server.tags = [{"name": "copy:latest", "digest": "abc"}, {"name": "other", "digest": "def"}]
    assert set((await only(adapter)).aliases) == {"big:latest", "big", "copy:latest", "copy"}


async def test_an_ollama_too_old_to_unload_is_never_asked_to(connect):
    server, adapter = connect(Ollama)
    server.version = "0.3.10"
    assert "0.3.11" in (await only(adapter)).obstacle


async def test_llamacpp_is_asked_about_busy_without_autoload(connect):
    server, adapter = connect(LlamaCpp)
    server.load("a&b c", 1, busy=True)
    assert (await adapter.is_busy("model"), await adapter.is_busy("a&b c")) == (False, True)
    assert server.requests[-1].query == {"model": "a&b c", "autoload": "false"}
    server.has_slots = False
    assert await adapter.is_busy("model") is None


async def test_localai_does_not_pass_as_ollama(connect):
    server, adapter = connect(LocalAi, kind="ollama")
    with pytest.raises(CallError, match="LocalAI"):
        await adapter.models()
    server.overrides["/system"] = lambda handler: handler.reply(401)  # it is an admin route
    with pytest.raises(CallError, match="LocalAI"):
        await adapter.models()


@pytest.mark.parametrize("jump_s", [3600, -3600])
async def test_a_jump_of_the_wall_clock_makes_no_ollama_model_busy(connect, monkeypatch, jump_s):
    _, adapter = connect(Ollama)
    await only(adapter)
    wall_clock = time.time
    monkeypatch.setattr(time, "time", lambda: wall_clock() + jump_s)  # the server's Date header jumps too
    assert (await only(adapter)).busy is None


async def test_a_server_on_another_machine_is_on_no_gpu_here_unless_gpus_says_so(connect, monkeypatch):
    async def is_this_machine(host):
        return False

    monkeypatch.setattr("vrammon.plumbing.http.is_this_machine", is_this_machine)
    assert [(await only(connect(Ollama, **more)[1])).device for more in ({}, {"gpus": ["03:00.0"]})] == [
        "remote",
        "gpu",
    ]


async def test_llamacpps_busy_check_wakes_no_sleeping_model_and_its_400_means_gone(connect):
    server, adapter = connect(LlamaCpp)
    server.load("model", 4, status="sleeping")
    assert (await adapter.is_busy("model"), server.models["model"].status) == (False, "sleeping")
    server.load("model", 4)
    server.overrides["/slots"] = lambda handler: server.drop("model") or handler.reply(400)
    assert await adapter.is_busy("model") is False
    await adapter.unload("model")


async def test_llamacpp_shows_each_failed_try(connect):
    server, adapter = connect(LlamaCpp)
    server.offered["large"], marks = 99, []
    for _ in range(2):
        server.infer("large")
        await adapter.models()
        marks.append(adapter.failed_loads["large"])
    assert marks[0] != marks[1]


@pytest.mark.parametrize(("names_requests", "other_is_busy"), [(True, False), (False, True)])
async def test_llamaswaps_event_stream_shows_busy(connect, names_requests, other_is_busy):
    server, adapter = connect(LlamaSwap)
    server.names_requests = names_requests
    assert await adapter.is_busy("model") is False
    server.load("team/busy", 1, busy=True)
    assert "s3cret" not in repr(await adapter.models())
    assert (await adapter.is_busy("team/busy"), await adapter.is_busy("model")) == (True, other_is_busy)
    await adapter.unload("team/busy")
    with pytest.raises(CallError, match="every model"):
        await adapter.unload("/")
    assert server.unloaded == ["team/busy"]


async def test_lmstudios_200_on_an_unknown_route_is_no_unload(connect):
    server, adapter = connect(LmStudio)
    server.overrides["/api/v1/models/unload"] = lambda handler: handler.reply(200, {"error": "Unexpected endpoint"})
    with pytest.raises(CallError):
        await adapter.unload("model")


async def test_llamacpp_lists_only_what_holds_memory(connect):
    server, adapter = connect(LlamaCpp)
    for status in ("unloaded", "sleeping", "downloading", "loading"):
        server.load(status, 1, status=status)
    assert [(model.name, model.loading) for model in await adapter.models()] == [("model", False), ("loading", True)]


async def test_a_single_model_llama_server_is_not_a_router(connect):
    server, adapter = connect(LlamaCpp)
    server.overrides["/props"] = lambda handler: handler.reply(200, {"model_path": "a.gguf"})
    with pytest.raises(CallError, match="kind: service"):
        await adapter.models()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"pinned": True, "pid": 7}, {"pinned": True, "pid": 7, "busy": False}),
        ({"status": "in_use", "is_busy": None}, {"busy": True}),
        ({"status": None, "is_busy": None}, {"busy": None}),
        ({"device": "npu"}, {"device": "elsewhere"}),
        ({"device": "gpu|npu"}, {"device": "gpu"}),
        ({"recipe": "cloud"}, {"device": "elsewhere"}),
        ({"last_use": 1500}, {"last_used": 1.5}),
        ({"last_use": time.time() * 1000}, {"last_used": None}),
    ],
)
async def test_what_lemonades_list_shows(connect, fields, expected):
    assert await shown(*connect(Lemonade), fields, expected.keys()) == expected


async def test_lemonade_is_never_sent_a_request_that_unloads_everything(connect):
    server, adapter = connect(Lemonade)
    with pytest.raises(CallError):
        await adapter.unload(" ")
    assert server.requests == []


async def test_vllm_sleeps_with_its_parameters_in_the_query_and_wakes(connect):
    server, adapter = connect(Vllm)
    await adapter.unload("model")
    assert server.requests[-1].query == {"level": "1", "mode": "wait"}
    await adapter.restore("model")
    assert (await only(adapter)).name == "model"


async def test_vllms_metrics_show_busy_and_use(connect):
    server, adapter = connect(Vllm)
    server.models["model"].busy, server.tokens = True, "1.2e+06"
    model = await only(adapter)
    assert (model.busy, model.activity) == (True, 1_200_000)


@pytest.mark.parametrize("version", ["0.16.0", "0.9.2", "0.1.dev123+gabc", "dev"])
async def test_a_vllm_on_which_sleep_crashes_is_refused(connect, version):
    server, adapter = connect(Vllm)
    server.version = version
    assert "0.17.0" in (await only(adapter)).obstacle
    with pytest.raises(CallError):
        await adapter.unload("model")
    assert server.paths("POST") == []


async def test_a_vllm_without_sleep_mode_says_how_to_start_it(connect):
    server, adapter = connect(Vllm)
    server.dev_mode = False
    assert "VLLM_SERVER_DEV_MODE=1" in (await only(adapter)).obstacle


async def test_a_vllm_with_its_routes_but_without_the_flag_is_never_put_to_sleep(connect):
    server, adapter = connect(Vllm)
    server.sleep_mode = False
    assert "--enable-sleep-mode" in (await only(adapter)).obstacle


async def test_a_vllm_that_is_paused_or_draining_still_holds_its_memory(connect):
    server, adapter = connect(Vllm)
    server.is_paused = True
    assert "paused" in (await only(adapter)).obstacle
    server.is_paused, server.models["model"].running = False, 1
    server.unload("model")
    assert (await only(adapter)).busy


async def test_a_comfyui_job_that_ran_out_of_memory_is_a_failed_load_and_no_finished_one(connect):
    server, adapter = connect(ComfyUi)
    loads = (await only(adapter)).loads
    server.history["job"] = {"status": {"status_str": "error", "messages": [["execution_error", OUT_OF_MEMORY]]}}
    assert ((await only(adapter)).loads, adapter.failed_loads) == (loads, {"comfyui": "job"})


async def test_while_no_memory_moves_comfyui_is_asked_one_question_and_no_job_is_missed(connect):
    server, adapter = connect(ComfyUi)
    before = await only(adapter)
    server.requests.clear()
    assert await adapter.models(Wanted(still=True)) == [before] and server.paths() == ["/history"]
    server.history["job"] = {"status": {"status_str": "success"}}
    assert (await adapter.models(Wanted(still=True)))[0].loads == before.loads + 1


async def test_comfyui_is_one_model_whose_load_ends_with_each_job(connect):
    server, adapter = connect(ComfyUi, name="painter")
    server.queued = 1
    running = await only(adapter)
    server.queued = 0
    ended = await only(adapter)
    assert [(each.name, each.busy, each.loads) for each in (running, ended)] == [
        ("painter", True, 0),
        ("painter", False, 1),
    ]


async def test_a_command_server_runs_the_users_argv(folder):
    mark = str(folder / "it; runs $HOME")
    adapter = adapter_for(
        {"kind": "command", "test": ["test", "-e", mark], "unload": ["rm", mark], "restore": ["touch", mark]}
    )
    await adapter.restore("command")
    assert (await only(adapter)).busy is None
    await adapter.unload("command")
    assert await adapter.models() == []
    with pytest.raises(CallError, match="rm exited with status 1"):
        await adapter.unload("command")


FIELDS = st.sampled_from(
    [
        *("models", "name", "size", "size_vram", "expires_at", "data", "id", "status", "value", "args", "version"),
        *("all_models_loaded", "model_name", "last_use", "backend_url", "devices", "exec_info", "is_sleeping"),
    ]
)
LEAVES = (
    st.none()
    | st.integers()
    | st.text(max_size=4)
    | st.sampled_from(["9999-12-31T23:59:59-23:00", "http://[", "loaded"])
)
ENTRIES = st.lists(
    st.dictionaries(FIELDS, LEAVES, max_size=3).map(lambda more: {"name": "a", "id": "a", "model_name": "a"} | more),
    max_size=2,
)


@pytest.mark.parametrize("kind", KINDS)
@given(body=st.dictionaries(FIELDS, ENTRIES | LEAVES, max_size=6).map(json.encode) | st.binary(max_size=8))
async def test_any_reply_gives_models_or_a_server_error(kind, body, monkeypatch):
    async def answer(*_, **__):
        return Reply(200, body)

    monkeypatch.setattr(http_adapter.HttpAdapter, "request", answer)
    with contextlib.suppress(CallError):
        assert all(
            model.name and (model.size or 0) >= 0 for model in await adapter_for({"kind": kind.kind}).listing(Wanted())
        )


async def test_ollamas_copies_are_asked_for_again_after_a_failure(connect):
    server, adapter = connect(Ollama)
    server.tags = [{"name": "copy", "digest": "model"}]
    server.overrides["/api/tags"] = lambda handler: handler.reply(500)
    assert "500" in (await only(adapter)).aliases_unknown
    server.overrides.clear()
    for model in (await only(adapter), await only(adapter)):
        assert "copy" in model.aliases and model.aliases_unknown is None
    assert server.paths().count("/api/tags") == 2


async def test_an_ollama_model_that_changes_size_has_loaded_again(connect):
    server, adapter = connect(Ollama)
    assert (await only(adapter)).loads == (await only(adapter)).loads == 1
    server.load("model", 9)
    assert (await only(adapter)).loads == 2


@pytest.mark.parametrize(("status", "busy"), [(0, True), (1, False), (7, None)])
async def test_a_broken_busy_command_does_not_pass_for_idle(status, busy):
    entry = {"kind": "command", "test": ["true"], "unload": ["true"], "busy": ["sh", "-c", f"exit {status}"]}
    assert (await only(adapter_for(entry))).busy is busy
