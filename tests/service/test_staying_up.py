"""Reloads, faults in the loop and large files must end neither the daemon nor what it has under way."""

import signal
import socket
import sys

import pytest

import vrammon
from tests.support.product import quick
from tests.support.standins import Ollama
from tests.support.waiting import eventually
from vrammon.values.names import Patterns

BREAKS_ON_A_FILE = """
import os, sys
from vrammon.cli import main
from vrammon.policy.demands import pressure
switch, patrol, sys.argv = sys.argv[1], pressure.patrol, sys.argv[2:]
pressure.patrol = lambda state: 1 / 0 if os.path.exists(switch) else patrol(state)
main()
"""


def test_a_loop_that_keeps_raising_logs_once_fails_its_health_and_starves_the_watchdog(product, card, folder):
    def fed():
        told = []
        with pytest.raises(BlockingIOError):
            while True:
                told.append(systemd.recv(200))
        return b"WATCHDOG=1" in told

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind(str(folder / "notify"))
        prefix = [sys.executable, "-c", BREAKS_ON_A_FILE, folder / "switch"]
        daemon = product.start(quick(), prefix=prefix, NOTIFY_SOCKET=str(folder / "notify"), WATCHDOG_USEC="400000")
        eventually(fed)
        (folder / "switch").touch()
        eventually(lambda: daemon.get("/healthz")[0] == 503)
        fed()
        daemon.wait_for_samples(5)
        assert not fed() and daemon.gpu()["available"] is None
        (folder / "switch").unlink()
        eventually(lambda: fed() and daemon.get("/healthz")[0] == 200)
    assert daemon.stop() == 0 and daemon.text.count("Traceback") == 1
    daemon.forget_log()


@pytest.mark.parametrize("key", ["listen", "gate", "url"])
@pytest.mark.parametrize("address", ["[127.0..1]:0", "a..b:1", f"{'a' * 70}.local:1", "[::1%\0]:1"])
def test_an_address_that_could_never_be_used_is_an_error_in_the_file(key, address):
    with pytest.raises(ValueError, match=key):
        vrammon.Settings.from_dict(
            {"listen": address} if key == "listen" else {"servers": [{"kind": "ollama", key: address}]}
        )


def test_reloads_become_one_and_a_stop_goes_first(product, card):
    daemon = product.start(quick(models=[{"match": f"model{number}*", "priority": 1} for number in range(999)]))
    for _ in range(300):
        daemon.process.send_signal(signal.SIGHUP)
        daemon.get("/healthz") if _ % 50 == 0 else None
    assert daemon.stop() == 0 and len(daemon.logged("reloaded")) < 30


def test_among_a_thousand_rules_the_first_that_matches_any_name_counts():
    patterns = Patterns(tuple(f"model{number}*" for number in range(1000)))
    assert [patterns.first(names) for names in (["model5"], ["other"], ["other", "MODEL999x"])] == [5, None, 9]


def test_an_unload_and_a_hook_outlive_an_edit_of_their_entries(product, card, standins, folder):
    server, done = standins.start(Ollama, card), folder / "hook ended"
    server.load("idle", 8)
    server.load("recent", 8)
    server.may_answer.clear()
    server.overrides["/api/generate"] = lambda handler: (
        server.may_answer.wait(60),
        handler.reply(*server.route(handler.seen)),
    )
    script = 'touch "$0.began"; while [ ! -e "$0.may" ]; do sleep 0.05; done; touch "$0"'
    hook = {"events": ["critical"], "command": ["sh", "-c", script, str(done)], "timeout": "1m"}
    daemon = product.start(quick(servers=[server.entry()], hooks=[hook], eviction={"settle": "30s"}))
    daemon.wait_for_models(2)
    card.hold("game", 7.5)
    eventually(lambda: "/api/generate" in server.paths() and done.with_suffix(".began").exists())

    product.configure(quick(servers=[server.entry(name="renamed")], hooks=[], eviction={"settle": "30s"}))
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for("reloaded")
    server.may_answer.set()
    done.with_suffix(".may").touch()
    eventually(lambda: done.exists() and daemon.receipts())
    daemon.wait_for_samples(5)
    assert ([each["outcome"] for each in daemon.receipts()], server.unloaded) == (["freed"], ["idle"])
