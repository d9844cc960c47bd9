"""What a signal does to the answers at a gate, without systemd's store."""

import signal
import socket
from contextlib import closing

import pytest

from tests.support.product import http, quick
from tests.support.restarts import WAITING_FOR_ANSWERS, Chat, connection_to
from tests.support.standins import Ollama


@pytest.fixture
def ollama(standins, card):
    ollama = standins.start(Ollama, card)
    ollama.load("chat", 6)
    return ollama


def start(product, ollama, variables=None, **settings):
    daemon = product.start(quick(servers=[ollama.entry(gate="127.0.0.1:0")], **settings), **variables or {})
    return daemon, daemon.status()["servers"][0]["gate"]


def test_it_serves_and_feeds_the_watchdog_until_the_last_answer_has_ended(product, ollama, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(30)
        variables = {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "900000"}
        daemon, gate = start(product, ollama, variables, stop_timeout="10m")
        chat = Chat(ollama, gate)
        while systemd.recv(200) != b"WATCHDOG=1":
            pass
        daemon.process.terminate()
        told = iter(lambda: systemd.recv(200), None)
        for message in (b"STOPPING=1", b"EXTEND_TIMEOUT_USEC=620000000", b"WATCHDOG=1", b"WATCHDOG=1"):
            assert message in told
    assert http(f"{gate}/api/generate", {"model": "chat", "prompt": "more"})[0] == 200
    assert daemon.get("/healthz")[0] == 200
    assert chat.finish().is_whole
    assert daemon.process.wait(30) == 0
    assert not daemon.logged("cut running answers")


def test_at_stop_timeout_the_answer_is_cut_and_the_log_says_so(product, ollama):
    daemon, gate = start(product, ollama, stop_timeout="300ms")
    chat = Chat(ollama, gate)
    daemon.process.terminate()
    assert not chat.is_whole
    assert daemon.process.wait(30) == 0
    (line,) = daemon.logged("cut running answers")
    assert (line["server"], line["answers"], line["cause"]) == ("ollama", 1, "stop_timeout has passed")


def test_a_second_signal_ends_it_at_once(product, ollama):
    daemon, gate = start(product, ollama, stop_timeout="1h")
    chat = Chat(ollama, gate)
    daemon.process.terminate()
    daemon.wait_for(WAITING_FOR_ANSWERS)
    daemon.process.send_signal(signal.SIGINT)
    assert not chat.is_whole
    assert daemon.process.wait(30) == 0
    assert daemon.logged("cut running answers")[0]["cause"] == "a second signal came"


def test_neither_a_feed_of_status_nor_an_idle_connection_holds_up_a_stop(product, ollama):
    ollama.overrides["/events"] = lambda handler: handler.trickle()
    daemon, gate = start(product, ollama, stop_timeout="1h")
    with closing(connection_to(gate)) as feed, closing(connection_to(gate)) as idle:
        feed.request("GET", "/events", headers={"Accept": "text/event-stream"})
        with feed.getresponse():
            idle.connect()
            daemon.process.terminate()
            assert daemon.process.wait(30) == 0
    assert not daemon.logged("cut running answers")
