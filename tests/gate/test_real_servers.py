"""A real Ollama and a real llama.cpp behind gates, on a simulated GPU whose counters follow their RSS."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.product import http, quick
from tests.support.real_servers import MODEL_MIB
from tests.support.standins import Lemonade
from vrammon.values.text import MIB

TOKENS, ROUNDS = 12, 2
CALM = {"critical": {"available_below": "1MiB"}, "warning": "off", "host_floor": 0}


def start(product, servers, **more):
    entries = [server.entry | {"gate": "127.0.0.1:0"} for server in servers]
    daemon = product.start(quick(servers=entries, thresholds=CALM, eviction={"settle": "15s", "turn": "1s"}, **more))
    return daemon, [server["gate"] for server in daemon.status()["servers"]]


def test_the_official_clients_stream_from_both_and_the_two_are_never_loaded_together(
    product, ollama, router, rss_gpu, monkeypatch
):
    monkeypatch.delenv("SSL_CERT_FILE")  # these clients refuse an empty one
    import ollama as ollama_client
    import openai

    rss_gpu.servers = [ollama, router]
    rss_gpu.leave((MODEL_MIB + 400) * MIB)
    daemon, (ollama_gate, router_gate) = start(product, [ollama, router])
    together, done = [], threading.Event()

    def from_ollama():
        client, options = ollama_client.Client(ollama_gate, trust_env=False), {"num_predict": TOKENS}
        return [list(client.generate("first", "a", stream=True, options=options))[-1].eval_count for _ in range(ROUNDS)]

    def from_llamacpp():
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{router_gate}/v1", api_key="none", max_retries=0, http_client=direct)
        chat = {"model": "second", "messages": [{"role": "user", "content": "a"}], "max_completion_tokens": TOKENS}
        streams = (
            client.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True})
            for _ in range(ROUNDS)
        )
        return [list(stream)[-1].usage.completion_tokens for stream in streams]

    def watch():
        while not done.wait(0.05):
            together.append(all(sum(server.runners().values()) > MODEL_MIB * MIB / 2 for server in (ollama, router)))

    with ThreadPoolExecutor() as pool:
        pool.submit(watch)
        try:
            answers = [each.result() for each in (pool.submit(from_ollama), pool.submit(from_llamacpp))]
        finally:
            done.set()
    assert answers == [[TOKENS] * ROUNDS] * 2 and together and not any(together)
    assert {each["outcome"] for each in daemon.receipts()} == {"freed"}


def test_nothing_goes_for_what_the_real_servers_would_not_load(product, ollama, router, rss_gpu):
    rss_gpu.servers = [ollama, router]
    ollama.ask("/api/create", {"model": "derived", "from": "first", "system": "Be brief.", "stream": False})
    ollama.use("first")
    rss_gpu.leave(100 * MIB)
    daemon, (ollama_gate, router_gate) = start(product, [ollama, router])
    daemon.wait_for_models(1)
    one_token = {"prompt": "a", "stream": False, "options": {"num_predict": 1}}
    statuses = [
        http(f"{router_gate}/completion", {"model": "SECOND", "prompt": "a"})[0],
        http(f"{router_gate}/completion?autoload=false", {"model": "second", "prompt": "a"})[0],
        http(f"{router_gate}/props")[0],
        http(f"{router_gate}/models")[0],
        *(
            http(f"{ollama_gate}/api/generate", one_token | name)[0]
            for name in ({"MODEL": "library/First"}, {"model": "derived"})
        ),
    ]
    assert statuses == [400, 400, 200, 200, 200, 200] and daemon.receipts() == []

    assert http(f"{router_gate}/tokenize", {"model": "second", "content": "a"})[0] == 200  # even this loads
    assert (ollama.loaded(), router.loaded()) == ([], ["second"])
    statuses = [
        http(f"{ollama_gate}/api/generate", one_token | {"model": "absent"})[0],
        http(f"{ollama_gate}/api/generate", one_token | {"model": "first"}, {"Host": "box.lan"})[0],
        http(f"{ollama_gate}/api/generate", one_token | {"model": "first"}, {"Origin": "http://else.example"})[0],
        http(f"{ollama_gate}/api/generate", {"model": "first", "keep_alive": "0s"})[0],
    ]
    assert statuses == [404, 403, 403, 200] and router.loaded() == ["second"]


def test_a_model_made_from_a_resident_one_gets_room_for_its_longer_context(product, ollama, rss_gpu, standins):
    rss_gpu.servers, idle = [ollama], standins.start(Lemonade)
    idle.load("idle", 1)
    ollama.ask("/api/create", {"model": "long", "from": "first", "parameters": {"num_ctx": 8192}, "stream": False})
    ollama.use("first")
    rss_gpu.leave(500 * MIB)
    servers = [ollama.entry | {"gate": "127.0.0.1:0"}, idle.entry()]
    daemon = product.start(quick(servers=servers, thresholds=CALM, models=[{"match": "long", "needs": "1GiB"}]))
    daemon.wait_for_models(2)
    request = {"model": "long", "prompt": "a", "stream": False, "options": {"num_predict": 1}}
    assert http(f"{daemon.status()['servers'][0]['gate']}/api/generate", request)[0] == 200
    assert (idle.unloaded, ollama.loaded()) == (["idle"], ["long:latest"])


def test_a_real_ollama_on_loopback_answers_to_a_name_in_hosts_and_the_log_explains_any_other(product, ollama):
    daemon = product.start(quick(servers=[ollama.entry | {"gate": "127.0.0.1:0", "hosts": ["gpubox.lan"]}]))
    (server,) = daemon.status()["servers"]
    request = {"model": "first", "prompt": "a", "stream": False, "options": {"num_predict": 1}}
    assert http(f"{server['gate']}/api/generate", request, {"Host": "gpubox.lan:11434"})[0] == 200
    assert http(f"{server['gate']}/api/generate", request, {"Host": "other.lan:11434"})[0] == 403
    daemon.wait_for("the server refused a client that calls it by a host name; add that name to its `hosts`")
