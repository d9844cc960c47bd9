import json
import os
import re
import signal
import socket
import subprocess

import pytest

from tests.support.machines import APU, DGPU, DGPU2, HOSTILE, NvidiaSmi, add_discrete, add_halo, gib
from tests.support.product import http, quick
from tests.support.standins import Ollama
from tests.support.waiting import eventually, free_port, program
from vrammon.metrics.series import MOST_HOLDERS
from vrammon.service.listener import MAX_CONNECTIONS
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB


def test_with_no_gpu_it_says_so_once_and_keeps_serving(product):
    daemon = product.start(quick())
    daemon.wait_for_samples(5)
    assert [line["event"] for line in daemon.logged()].count("no GPU found") == 1 and "vrammon demo" in daemon.text
    assert (daemon.get("/healthz"), daemon.status()["gpus"], daemon.stop()) == ((200, "ok\n"), [], 0)


def test_the_start_is_recorded_before_what_the_daemon_finds_at_its_start(product, machine, card):
    NvidiaSmi(machine).add()  # The start waits for its first answer, and finds the server down meanwhile.
    daemon = product.start(quick(servers=[{"kind": "ollama", "url": f"http://127.0.0.1:{free_port()}"}]))

    def events():
        return [each["event"] for each in product.json("history", "--all")["events"]]

    eventually(lambda: "server_down" in events())
    assert events() == ["daemon_started", "server_down"]
    assert daemon.stop() == 0


def test_without_a_gate_nothing_of_it_or_of_the_terminal_is_loaded(product, card, standins):
    daemon = product.start(quick(servers=[standins.start(Ollama).entry()]), PYTHONPROFILEIMPORTTIME="1")
    daemon.wait_for_samples(2)
    loaded = re.findall(r"\| +(\S+)$", daemon.text, re.MULTILINE)
    assert "aiohttp" in loaded and not [
        name for name in loaded if name.startswith(("vrammon.gate", "rich.", "apprise"))
    ]


def test_metrics_are_clean_and_what_is_unknown_is_absent(product, machine, standins):
    add_halo(machine)
    add_discrete(machine)
    NvidiaSmi(machine).add()
    (machine.root / device_folder(DGPU) / "mem_info_vram_used").unlink()
    machine.add_process(10, HOSTILE, {APU: gib(0, 1)})
    daemon = product.start(quick(servers=[standins.start(Ollama).entry()]))
    eventually(lambda: daemon.metric("vrammon_holder_bytes", holder=HOSTILE) == GIB)

    lint = subprocess.run(
        [program("promtool"), "check", "metrics"], input=daemon.get("/metrics")[1], text=True, capture_output=True
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")
    assert daemon.metric("vrammon_combined_pressure_ratio", gpu=APU) == pytest.approx(1.98 / 126)
    assert daemon.metric("vrammon_gpu_state", gpu=DGPU, state="unreadable") == 1
    assert daemon.metric("vrammon_evictions_total", gpu=APU, server="ollama", outcome="failed") == 0
    assert daemon.metric("process_resident_memory_bytes") > 0
    for name in ("pressure_ratio", "memory_available_bytes", "gpu_contended", "evictable_bytes"):
        assert daemon.metric(f"vrammon_{name}", gpu=DGPU) is None


def test_holders_are_a_bounded_number_of_series(product, machine, card):
    card.hold("all", 20)
    for pid in range(10, 50):
        machine.add_process(pid, f"worker{pid // 2}", {DGPU: gib(0.5, 0)})
    daemon = product.start(quick())
    series = eventually(lambda: [each for each in daemon.samples() if each.name == "vrammon_holder_bytes"])
    assert (len(series), sum(each.value for each in series)) == (MOST_HOLDERS + 1, 20 * GIB)


def test_the_port_is_read_only_and_refuses_a_foreign_host(product, card):
    daemon = product.start()
    foreign = {"Host": "evil.example"}
    assert [daemon.get(path, headers=foreign)[0] for path in ("/", "/api/v1/status", "/metrics")] == [403, 403, 200]
    assert [daemon.get("/", headers={"Host": host})[0] for host in ("localhost:1", "[::1]:1", "127.0.0.1.evil")] == [
        200,
        200,
        403,
    ]
    assert [daemon.get("/api/v1/status", body={})[0], daemon.get("/page/../daemon.py")[0]] == [405, 404]
    assert daemon.get("/metrics", body={}, method="GET")[0] == 413
    assert daemon.get("/metrics", headers={"X": "x" * 9000})[0] == 400


@pytest.mark.parametrize(("expose", "details"), [(False, 403), (True, 200)])
def test_off_loopback_details_need_to_be_exposed(product, card, expose, details):
    daemon = product.start({"expose_details": expose}, listen="0.0.0.0:0")
    paths = ("/metrics", "/healthz", "/", "/api/v1/status", "/api/v1/history", "/page/data.json")
    assert [daemon.get(path)[0] for path in paths] == [200, 200, *[details] * 4]


def test_idle_clients_cannot_starve_a_scrape(product, card):
    daemon = product.start(quick())
    address = "127.0.0.1", int(daemon.url.rpartition(":")[2])
    clients = [socket.create_connection(address) for _ in range(3 * MAX_CONNECTIONS)]
    clients[-1].sendall(b"GET /metrics HTTP/1.1\r\nHost")
    daemon.wait_for_samples(2)
    assert daemon.metric("process_open_fds") < MAX_CONNECTIONS + 30
    for client in clients:
        client.close()


def test_a_reload_applies_a_good_file_and_survives_a_bad_one(product, card, standins):
    card.hold("game", 18)
    daemon = product.start(quick(listen="127.0.0.1:0"), listen=None)
    product.configure("thresholds: {critical: {above: 1}}")
    daemon.process.send_signal(signal.SIGHUP)
    assert "thresholds.critical.above" in daemon.wait_for("reload refused; the old settings stay")["cause"]
    assert (daemon.metric("vrammon_config_last_reload_successful"), daemon.gpu()["level"]) == (0, "ok")

    port, critical = free_port(), {"critical": {"above": "70%", "for": 0}}
    product.configure(quick(listen=f"127.0.0.1:{port}", thresholds=critical, servers=[standins.start(Ollama).entry()]))
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for("reloaded")
    eventually(lambda: daemon.gpu()["level"] == "critical" and daemon.metric("vrammon_server_up") == 1)
    assert daemon.url.endswith(f":{port}") and daemon.metric("vrammon_config_last_reload_successful") == 1


def test_a_limit_larger_than_the_pool_is_ignored_with_one_warning(product, machine, card):
    add_discrete(machine, DGPU2, used=20, size=48)
    daemon = product.start(quick(thresholds={"critical": {"available_below": "30GiB", "for": 0}}))
    daemon.wait_for_samples(5)
    assert [gpu["level"] for gpu in daemon.status()["gpus"]] == ["ok", "critical"]
    assert [line["gpu"] for line in daemon.logged() if "available_below" in line] == [DGPU]


def test_systemd_is_told_ready_status_watchdog_and_stopping(product, card, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(30)
        daemon = product.start(NOTIFY_SOCKET=str(folder / "notify"), WATCHDOG_USEC="30000000")
        told = [systemd.recv(200).decode() for _ in range(3)]
        daemon.stop()
        assert [*told, systemd.recv(200).decode()] == [
            "READY=1",
            "STATUS=Watching GPUs: 1 ok",
            "WATCHDOG=1",
            "STOPPING=1",
        ]


def test_a_second_daemon_on_the_same_socket_is_refused(product, card):
    product.start()
    second = product.run("run", "--listen", "127.0.0.1:0")
    assert second.returncode == 1 and "already running" in second.stderr
    assert product.json("status")["daemon"]


def test_with_its_port_in_use_it_keeps_watching_and_binds_later(product, card):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        daemon = product.start(quick(), listen=f"127.0.0.1:{squatter.getsockname()[1]}", wait=False)
        failure = "cannot listen; still watching, and trying again"
        assert "already in use" in daemon.wait_for(failure)["cause"]
        card.hold("game", 23)
        daemon.wait_for("level changed")
    daemon.wait_for("listening")
    assert daemon.get("/healthz")[0] == 200 and len(daemon.logged(failure)) == 1


def test_a_blocked_stderr_stalls_neither_the_loop_nor_the_exit(product, card):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    while os.write(writing, b"\n" * 2**20) == 2**20:
        pass
    os.set_blocking(writing, True)
    port = free_port()
    daemon = product.start(quick(), listen=f"127.0.0.1:{port}", wait=False, stderr=writing)
    card.hold("game", 23)
    eventually(lambda: '"level":"critical"' in http(f"http://127.0.0.1:{port}/api/v1/status")[1])
    assert daemon.stop() == 0
    os.close(reading)
    os.close(writing)


def test_on_a_terminal_the_log_is_plain_text(product, card, standins, terminal):
    server, (ours, theirs) = standins.start(Ollama), terminal
    server.load(HOSTILE, 1)
    product.start({"servers": [server.entry()]}, wait=False, stderr=theirs)
    text = b""
    while b"$(id)" not in text:
        text += os.read(ours, 4096)
    assert b" info    models changed server='ollama'" in text and b"\x1b" not in text


@pytest.mark.parametrize("request_line", [b"nonsense\n", b'{"type":"AskRoom"}\n', b"[" * 300_000 + b"\n"], ids=len)
def test_the_socket_refuses_what_it_cannot_read(product, card, folder, request_line):
    product.start().wait_for("taking commands")
    path = folder / "run/vrammon/control.sock"
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.send(request_line)
        assert json.loads(client.recv(1000))["type"] == "Refused"
    assert path.stat().st_mode & 0o777 == 0o660 and product.json("status")["daemon"]


def test_a_daemon_that_watches_another_root_is_not_used(product, card, folder):
    product.start()
    (folder / "empty").mkdir()
    product.root = folder / "empty"
    status = product.json("status")
    assert (status["daemon"], status["gpus"]) == (False, [])
