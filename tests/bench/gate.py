"""What a gate costs, beside nginx and a direct connection in the same run."""

import asyncio
import json
import random
import re
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

from tests.bench import upstream
from tests.bench.rig import Row, bench_machine, own_places, resident_mib
from tests.support.machines import Card
from tests.support.make_gguf import write
from tests.support.product import http
from tests.support.real_servers import real_router, serving
from tests.support.standins import Lemonade, Ollama, StandIns
from tests.support.waiting import eventually, free_port
from vrammon.values.text import MIB

REQUESTS, STREAMS, HANDOVERS = 2000, 64, 30
TOKENS, ANSWERS = 100, 9
BODY = json.dumps({"model": "m", "messages": [{"role": "user", "content": "word " * 400}]}).encode()
NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_temp_path {folder}/body; proxy_temp_path {folder}/proxy;
  upstream server {{ server {server}; keepalive 64; }}
  server {{
    listen 127.0.0.1:{port}; keepalive_requests 100000;
    proxy_buffering off; proxy_http_version 1.1; proxy_set_header Connection "";
    location / {{ proxy_pass http://server; }}
  }}
}}"""


def gate():
    url = f"http://127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        machine, product = stack.enter_context(bench_machine())
        stack.enter_context(
            serving([sys.executable, upstream.__file__, str(_port(url))], {}, url, product.folder / "log")
        )
        daemon, ways = stack.enter_context(_three_ways(machine, product, {"kind": "ollama", "url": url}))
        yield _added(ways)
        late = {way: asyncio.run(_late_ms(url)) for way, url in ways.items()}
        yield Row(
            f"{STREAMS} streams of 100 chunks a second: p99 lateness", _each(late, "ms"), "20 ms", late["gate"] <= 20
        )
        _post(_connect(ways["gate"]), "/api/blobs", (bytes(MIB) for _ in range(1024)), 1024 * MIB)
        yield _peak("Peak memory with a 1 GiB upload", daemon, 64)
    yield _tokens()
    yield from _waiting()


@contextmanager
def _three_ways(machine, product, entry):
    Card(machine).hold("model", 1)
    daemon = product.start(own_places(product) | {"servers": [entry | {"gate": "127.0.0.1:0"}]})
    daemon.wait_for_models(1)
    ways = {"direct": entry["url"], "gate": daemon.status()["servers"][0]["gate"]}
    with ExitStack() as stack:
        if nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx"):
            port, file = free_port(), product.folder / "nginx.conf"
            file.write_text(NGINX.format(folder=product.folder, server=entry["url"].partition("//")[2], port=port))
            ways["nginx"] = f"http://127.0.0.1:{port}"
            stack.enter_context(
                serving([nginx, "-c", file], {}, f"{ways['nginx']}/models", product.folder / "nginx.log")
            )
        yield daemon, ways


def _added(ways):
    times = {way: (_connect(url), []) for way, url in ways.items()}
    for _ in range(REQUESTS):
        for connection, taken in times.values():
            started = time.perf_counter()
            _post(connection, "/api/chat", BODY)
            taken.append(1000 * (time.perf_counter() - started))
    medians = {way: statistics.median(taken) for way, (_, taken) in times.items()}
    added = {way: median - medians["direct"] for way, median in medians.items() if way != "direct"}
    ratio = f": {added['gate'] / added['nginx']:.1f} times" if "nginx" in added else ""
    return Row("Added to a request for a resident model", _each(added, "ms") + ratio, "2 ms", added["gate"] <= 2)


async def _late_ms(url):
    async def listen(delay_s):
        await asyncio.sleep(delay_s)
        reader, writer = await asyncio.open_connection("127.0.0.1", _port(url))
        writer.write(
            b"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
        )
        for _ in range(upstream.CHUNKS):
            while not (sent := re.fullmatch(rb" *(\d+\.\d{6})\n", await reader.readline())):
                assert not reader.at_eof()
            late.append(1000 * (time.monotonic() - float(sent[1])))
        writer.close()

    late = []
    await asyncio.gather(*(listen(number / STREAMS / 3) for number in range(STREAMS)))
    return statistics.quantiles(late, n=100)[-1]


def _tokens():
    what = "Tokens a second from a real llama.cpp"
    if not shutil.which("llama-server"):
        return Row(what, "llama-server is not installed")
    with bench_machine() as (machine, product):
        (product.folder / "weights").mkdir()
        write(str(product.folder / "weights/m.gguf"), 200, 0, embedding=False)
        with real_router(product.folder, product.folder / "weights") as router:
            router.use("m")
            with _three_ways(machine, product, router.entry) as (_, ways):
                rates, body = (
                    {way: [] for way in ways},
                    {"model": "m", "prompt": "a", "n_predict": TOKENS, "stream": True},
                )
                for _ in range(ANSWERS):
                    for way, url in ways.items():
                        started = time.perf_counter()
                        assert f'"tokens_predicted":{TOKENS}' in http(f"{url}/completion", body)[1]
                        rates[way].append(TOKENS / (time.perf_counter() - started))
    ratio = statistics.median(gated / direct for gated, direct in zip(rates["gate"], rates["direct"], strict=True))
    measured = _each({way: statistics.median(each) for way, each in rates.items()}, "")
    return Row(what, f"{measured}: {ratio:.1%}", "98% of direct", ratio >= 0.98)


def _waiting():
    with bench_machine() as (machine, product), StandIns() as standins, ThreadPoolExecutor(STREAMS) as pool:
        card = Card(machine)
        other, server = standins.start(Lemonade, card), standins.start(Ollama, card)
        other.frees, server.offered["m"], server.load_s = False, 16, 0
        settings = {"servers": [other.entry(), server.entry(gate="127.0.0.1:0")], "eviction": {"min_idle": 0}}
        daemon = product.start(own_places(product) | settings)
        url, delays, phases = daemon.status()["servers"][1]["gate"], [], random.Random(0)
        for number in range(1, HANDOVERS + 1):
            _swap(daemon, server, other)
            answer = pool.submit(_post, _connect(url), "/api/chat", BODY)
            eventually(lambda number=number: len(other.unloaded) == number)
            time.sleep(0.3 + phases.random() * 0.2)
            freed = time.monotonic()
            other.hold("other", 0)
            answer.result()
            delays.append(1000 * (next(each.at for each in server.requests[::-1] if each.path == "/api/chat") - freed))
        p95 = statistics.quantiles(delays, n=20)[-1]
        measured = f"p95 {p95:.0f} ms, median {statistics.median(delays):.0f} ms"
        yield Row("From the memory being free to the request being forwarded", measured, "150 ms", p95 <= 150)

        _swap(daemon, server, other, busy=True)
        large = json.dumps({"messages": "x" * 10 * MIB, "model": "m"}).encode()
        answers = [pool.submit(_post, _connect(url), "/api/chat", large) for _ in range(STREAMS)]
        eventually(lambda: daemon.metric("vrammon_gate_waiting") == STREAMS)
        other.frees, other.models["other"].busy = True, False
        for answer in answers:
            answer.result()
        yield _peak(f"Peak memory with {STREAMS} requests of 10 MiB waiting", daemon, 80)


def _swap(daemon, server, other, **fields):
    eventually(lambda: not daemon.gpu()["reserved"] and len(daemon.receipts()) == len(other.unloaded))
    server.drop("m")
    other.load("other", 14, **fields)
    eventually(lambda: [model["name"] for model in daemon.gpu()["models"]] == ["other"])


def _peak(what, daemon, target):
    peak = resident_mib(daemon.process.pid, "VmHWM")
    return Row(what, f"{peak:.1f} MiB", f"{target} MiB", peak <= target)


def _port(url):
    return int(url.rpartition(":")[2])


def _connect(url):
    return HTTPConnection("127.0.0.1", _port(url))


def _post(connection, path, body, length=None):
    connection.request("POST", path, body, {"Content-Length": str(length or len(body))})
    reply = connection.getresponse()
    assert (reply.read(), reply.status)[1] == 200


def _each(figures, unit):
    return "; ".join(f"{way} {figure:.2f} {unit}".strip() for way, figure in figures.items())
