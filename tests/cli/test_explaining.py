"""What status, doctor and check-config say of holders, loads that fell short, rules and dry runs."""

import os
import re
import time

import pytest

from tests.support.machines import DGPU, DGPU2, NvidiaSmi, add_discrete, gib
from tests.support.product import quick
from tests.support.standins import LlamaCpp, Ollama
from tests.support.waiting import eventually, free_port


def test_holders_of_one_name_are_told_apart_by_user_and_age(commands, machine):
    add_discrete(machine, used=12)
    machine.put("etc/passwd", "ann:x:1000:1000::/:/bin/sh")
    machine.put("proc/stat", f"btime {int(time.time()) - 3 * 86400}")
    for pid, uid, started_s in ((10, 1000, 0), (11, 1001, 3 * 86400 - 1200)):
        machine.add_process(pid, "python", {DGPU: gib(6, 0)})
        machine.put(f"proc/{pid}/status", f"Uid:\t{uid}\t{uid}")
        machine.put(f"proc/{pid}/stat", f"{pid} (python) S 1{' 0' * 17} {started_s * os.sysconf('SC_CLK_TCK')}")
    assert re.search(
        r"python pid 10, user ann, up 3 d .* python pid 11, user 1001, up 2\d min", commands.words("status")
    )
    assert [holder["user"] for holder in commands.json("status")["gpus"][0]["holders"]] == ["ann", "1001"]


def test_nvidias_reserve_is_the_drivers(commands, machine):
    NvidiaSmi(machine).add(memory=(16376, 434, 500), apps=[(20, "app", 500)])
    for said in (commands.words("status"), commands.run("pick", "--need", "16G").stderr):
        assert re.search("434 MiB driver|driver 434 MiB", said) and "no known process" not in said


def test_radeons_have_their_names_and_the_order_of_their_devices(commands, machine):
    machine.put("usr/share/hwdata/pci.ids", "1002  AMD\n\t744c  Navi 31 [Radeon RX 7900 XTX]")
    add_discrete(machine, DGPU2)
    add_discrete(machine, DGPU)
    titles = re.findall(r"^.*Radeon RX 7900 XTX\S*  (\S+)  device (\d)", commands.out("status"), re.MULTILINE)
    assert titles == [(DGPU2, "0"), (DGPU, "1")]


@pytest.mark.parametrize("with_daemon", [False, True])
def test_a_spill_and_a_failed_load_are_shown_with_a_gate_as_their_remedy(
    product, commands, card, standins, with_daemon
):
    ollama, router = standins.start(Ollama, card), standins.start(LlamaCpp, card)
    product.configure(quick(servers=[ollama.entry(), router.entry()]))
    daemon = with_daemon and product.start()
    card.hold("game", 15.75)
    ollama.offered["large"], router.offered["coder"] = 14, 16
    ollama.infer("large"), router.infer("coder")
    if daemon:
        eventually(lambda: daemon.status()["servers"][1]["failed_loads"] and daemon.logged("spilled"))

    status = commands.words("status")
    assert re.search(r"large ollama spilled: 6.2 GiB is on the CPU[^.]* for want of room", status)
    assert "coder failed to load on llama.cpp. A gate would make room" in status
    spill, failure = commands.json("doctor")["findings"]
    assert "large spilled: 6.2 GiB" in spill["problem"] and failure["problem"] == "coder failed to load."
    gates = {re.search(r'Add `gate: "127.0.0.1:(\d+)"`', each["remedy"])[1] for each in (spill, failure)}
    assert len(gates) == 2


@pytest.mark.parametrize(("is_one_down", "named"), [(False, ["qwne*"]), (True, [])])
def test_doctor_names_a_rule_that_matches_nothing_that_any_server_has(
    product, commands, card, standins, is_one_down, named
):
    ollama, router = standins.start(Ollama), standins.start(LlamaCpp)
    ollama.offered["not-loaded:latest"], router.offered["coder"] = 1, 1
    servers = [ollama.entry(), router.entry(**{"url": f"127.0.0.1:{free_port()}"} if is_one_down else {})]
    rules = [{"match": match, "priority": 1} for match in ("not-loaded", "Cod*", "qwne*")]
    product.configure({"servers": servers, "models": rules})
    assert re.findall(r"The rule for '(.*?)'", commands.words("doctor")) == named


@pytest.mark.parametrize("with_daemon", [False, True])
def test_in_a_dry_run_a_refusal_names_the_setting_and_leaves_a_receipt(product, commands, card, standins, with_daemon):
    server = standins.start(Ollama, card)
    server.load("model", 12)
    product.configure(quick(servers=[server.entry()], eviction={"dry_run": True}))
    if with_daemon:
        product.start()
    refusals = commands.run("make-room", "16G"), product.run("exec", "--need", "16G", "--", "true")
    assert [(each.returncode, "eviction.dry_run" in each.stderr) for each in refusals] == [(1, True), (125, True)]
    commands.out("make-room", "16G", "--dry-run")
    receipts = [(each["outcome"], each["demanded_by"]) for each in commands.json("history")["receipts"]]
    assert receipts == [("dry_run", "make-room"), ("dry_run", "true")] and server.unloaded == []


@pytest.mark.parametrize(
    ("thresholds", "is_blamed"),
    [
        ("{warning: {above: 90%}, critical: off}", False),
        ("{warning: {above: 95%}, critical: off}", False),
        ("{warning: {above: 95%}}", True),
    ],
)
def test_check_config_blames_the_warning_only_where_that_dropped_critical(product, commands, thresholds, is_blamed):
    product.configure(f"thresholds: {thresholds}")
    remarks = commands.run("check-config").stderr
    assert "No critical level is in force" in remarks and ("The warning level is above" in remarks) == is_blamed


STOPPED_BY_COMMANDS = {"kind": "command", "test": ["true"], "unload": ["true"], "interrupt": True}
SERVICE = {"kind": "service", "unit": "tts.service", "url": "127.0.0.1:1", "interrupt": True}


@pytest.mark.parametrize(
    ("server", "remedy"),
    [
        (STOPPED_BY_COMMANDS | {"restore": ["true"]}, "Give it a `url` and a `gate`"),
        (SERVICE, "Give it a `gate`"),
        (STOPPED_BY_COMMANDS, None),
        (SERVICE | {"gate": "127.0.0.1:2"}, None),
    ],
)
def test_check_config_remarks_on_a_ttl_that_never_fires(product, commands, server, remedy):
    product.configure({"servers": [server | {"name": "tts"}], "models": [{"match": "t*", "ttl": "5m"}]})
    remarks = " ".join(commands.run("check-config").stderr.split())
    assert (f"The ttl on 't*' never stops tts, which has no gate. {remedy}" in remarks) == bool(remedy)
    assert ("ttl" in remarks) == bool(remedy)


@pytest.mark.parametrize(
    ("keys", "takes_any_name", "is_found"),
    [
        ({"gate": "0.0.0.0:1"}, False, True),
        ({"gate": "0.0.0.0:1"}, True, False),
        ({"gate": "0.0.0.0:1", "hosts": ["gpubox.lan"]}, False, False),
        ({"gate": "127.0.0.1:1"}, False, False),
        ({"gate": ["127.0.0.1:1", "172.17.0.1:1"]}, False, False),
    ],
)
def test_doctor_finds_an_ollama_that_would_refuse_host_names(
    product, commands, card, standins, keys, takes_any_name, is_found
):
    ollama = standins.start(Ollama)
    if takes_any_name:
        ollama.overrides["/api/version"] = lambda handler: handler.reply(200, {"version": ollama.version})
    product.configure({"servers": [ollama.entry(**keys)]})
    remedies = [finding["remedy"] for finding in commands.json("doctor")["findings"]]
    assert any("`hosts: [" in remedy for remedy in remedies) == is_found


def test_the_remedy_for_a_spill_in_a_dry_run_is_to_end_the_dry_run(product, commands, card, standins):
    ollama = standins.start(Ollama, card)
    daemon = product.start(quick(servers=[ollama.entry(gate="127.0.0.1:0")], eviction={"dry_run": True}))
    card.hold("game", 15.75)
    ollama.offered["large"] = 14
    ollama.infer("large")
    daemon.wait_for("spilled")

    remedies = {each["problem"].split(":")[0]: each["remedy"] for each in commands.json("doctor")["findings"]}
    assert "End the dry run" in remedies["large spilled"]
