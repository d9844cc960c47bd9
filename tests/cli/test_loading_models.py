"""`load`, warm models, `--need all` and `pin` of a model that is not loaded, with a running daemon."""

import json

import pytest

from tests.support.product import http, quick
from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, LlamaSwap, LmStudio, Ollama, Vllm
from tests.support.standins.service import Managers
from tests.support.waiting import eventually

VOICE = "voice:latest"


@pytest.fixture
def ollama(standins, card):
    server = standins.start(Ollama, card)
    server.offered |= {VOICE: 8, "chat:latest": 14}
    return server


@pytest.fixture
def router(standins, card):
    server = standins.start(LlamaCpp, card)
    server.offered["coder"] = 18
    return server


def gated(*servers, **more):
    return quick(servers=[server.entry(gate="127.0.0.1:0") for server in servers], **more)


def warm(*names):
    return [{"match": name, "warm": True} for name in names]


def test_load_makes_room_and_returns_when_the_model_is_loaded(product, commands, ollama, router):
    router.load("coder", 18)
    daemon = product.start(gated(ollama, router))

    assert commands.out("load", "Voice") == "voice is loaded."

    assert router.unloaded == ["coder"]
    assert [model["name"] for model in daemon.gpu()["models"]] == [VOICE]
    assert commands.out("load", "llama.cpp/coder") == "coder is loaded."
    assert commands.out("load", "coder") == "coder is loaded."
    assert ollama.unloaded == [VOICE]


def test_load_says_what_is_wrong(product, commands, standins, card, ollama, router):
    router.offered |= {"voice": 1, "huge": 30}
    product.configure(gated(ollama, router, standins.start(ComfyUi, card)))
    assert "daemon" in commands.run("load", "voice").stderr
    product.start()

    for name, status, words in (
        ("", 2, "NAME"),
        ("vocie\x1b[2J", 2, "vocie"),
        ("voice", 2, "say ollama/voice or llama.cpp/voice"),
        ("comfyui", 1, "comfyui cannot be told to load a model"),
        ("huge", 1, "llama.cpp could not load huge"),
    ):
        done = commands.run("load", name)
        assert (done.returncode, words in done.stderr, "\x1b" in done.stderr) == (status, True, False), done.stderr
    assert not ollama.models


@pytest.mark.parametrize("kind", [Lemonade, LlamaSwap, LmStudio, LlamaCpp])
def test_a_warm_model_is_loaded_at_the_start(product, standins, card, kind):
    server = standins.start(kind, card)
    server.offered |= {"voice": 8, "other": 1}
    product.start(quick(servers=[server.entry()], models=warm("voice")))

    assert eventually(lambda: list(server.models)) == ["voice"]


def test_a_warm_service_is_started_and_a_warm_vllm_is_woken(product, folder, standins, card):
    vllm = standins.start(Vllm, card)
    vllm.load("qwen", 6)
    vllm.drop("qwen")
    with Managers(folder) as managers:
        tts = managers.add("kokoro", "docker", card=card, gib=4)
        rules = [{"match": "qwen", "warm": True, "priority": 1}, *warm("kokoro")]
        daemon = product.start(gated(vllm, tts, models=rules))

        eventually(lambda: vllm.models)
        eventually(lambda: tts.is_running)
        daemon.stop()


def test_a_warm_model_stays_out_after_unload_and_returns_after_a_reboot_with_its_options(product, commands, ollama):
    daemon = product.start(gated(ollama, models=warm("voice")))
    gate = eventually(lambda: daemon.status()["servers"][0]["gate"])
    assert http(f"{gate}/api/chat", {"model": VOICE, "options": {"num_ctx": 9000}})[0] == 200
    eventually(lambda: list(product.folder.rglob("sizes.json")))

    assert "It is not kept warm until it is next used or loaded" in commands.out("unload", "voice")
    assert commands.out("unload", "voice").startswith(f"{VOICE} is not loaded.")
    daemon.stop()
    (state,) = product.folder.rglob("state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"boot_id": "an earlier boot"}))
    product.start()

    assert eventually(lambda: ollama.models.get(VOICE)).context == 9000


def test_a_command_that_needs_all_keeps_the_gpu_until_it_ends(product, commands, ollama, router, launch):
    ollama.load(VOICE, 8)
    router.load("small", 1)
    rules = [{"match": "voice", "warm": True, "max_wait": 0}]
    daemon = product.start(gated(ollama, router, models=rules))

    game = launch("--need", "all", "--hold")

    assert game.stdout.readline() == "0\n"
    assert (ollama.unloaded, router.unloaded) == ([VOICE], ["small"])
    assert daemon.gpu()["reserved"] == daemon.gpu()["available"]
    status, text = http(daemon.status()["servers"][0]["gate"] + "/api/chat", {"model": VOICE})
    assert (status, "for which memory is reserved" in text) == (503, True)
    game.stdin.close()
    eventually(lambda: VOICE in ollama.models)


@pytest.mark.parametrize("with_daemon", [False, True])
def test_make_room_all_evicts_every_model_that_may_go(product, commands, ollama, router, with_daemon):
    ollama.load(VOICE, 8)
    ollama.load("embed:latest", 0.5)
    router.load("small", 1)
    product.configure(quick(servers=[ollama.entry(), router.entry()], models=[{"match": "voice", "pinned": True}]))
    if with_daemon:
        product.start()

    assert commands.run("make-room", "all", "--dry-run").returncode == 0
    assert (ollama.unloaded, router.unloaded) == ([], [])
    assert commands.run("make-room", "ALL").returncode == 0
    assert (ollama.unloaded, router.unloaded) == (["embed:latest"], ["small"])
    assert commands.run("make-room", "all").returncode == 0


@pytest.mark.parametrize(
    "arguments", [("pick", "--need", "all"), ("make-room", "al"), ("make-room", "all", "--count", "2")]
)
def test_all_is_refused_where_it_means_nothing(product, commands, ollama, arguments):
    ollama.load(VOICE, 8)
    product.configure(quick(servers=[ollama.entry()]))

    assert commands.run(*arguments).returncode == 2
    assert ollama.unloaded == []


def test_pin_takes_a_model_that_is_not_loaded(product, commands, ollama):
    product.start(gated(ollama))

    assert commands.run("pin", "vocie").returncode == 2
    assert commands.out("pin", "voice") == "Pinned voice until `vrammon unpin`."
    commands.out("load", VOICE)
    assert f"{VOICE} stays: pinned by hand" in commands.run("unload", "voice").stderr


GATED_OLLAMA = {"kind": "ollama", "url": "127.0.0.1:11435", "gate": "127.0.0.1:11434"}


@pytest.mark.parametrize(
    ("servers", "rule", "remark"),
    [
        ([GATED_OLLAMA], {"warm": True, "max_wait": 0, "on_timeout": "forward"}, ""),
        ([GATED_OLLAMA], {"warm": True, "ttl": "5m"}, "The `ttl` of 'voice' does nothing"),
        ([{"kind": "comfyui"}], {"warm": True}, "`warm` does nothing for 'voice'"),
        ([GATED_OLLAMA, {"kind": "comfyui"}], {"match": "comfyui", "warm": True}, "`warm` does nothing for 'comfyui'"),
        ([{"kind": "ollama"}], {"max_wait": "5s"}, "The `max_wait` of 'voice' has no effect"),
        ([{"kind": "ollama"}], {"on_timeout": "forward"}, "The `on_timeout` of 'voice' has no effect"),
    ],
)
def test_check_config_remarks_on_keys_that_do_nothing(product, commands, card, servers, rule, remark):
    product.configure({"servers": servers, "models": [{"match": "voice"} | rule]})

    done = commands.run("check-config")

    assert done.returncode == 0
    assert remark in done.stderr
    assert bool(remark) == bool(done.stderr)


@pytest.mark.parametrize("rule", [{"warm": "often"}, {"max_wait": "-1s"}, {"on_timeout": "cpu"}])
def test_a_bad_value_names_its_key(product, commands, card, rule):
    product.configure({"models": [{"match": "voice"} | rule]})

    done = commands.run("check-config")

    assert done.returncode == 2
    assert f"models[0].{next(iter(rule))}" in done.stderr
