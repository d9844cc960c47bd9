import json
import sys

import pytest

from tests.support.machines import DGPU, HOSTILE
from tests.support.product import quick
from tests.support.standins import Ollama, Webhook
from tests.support.waiting import eventually, is_running
from vrammon.plumbing import children, environment
from vrammon.values.text import GIB

RECORD = """
import json, os, sys
with open(sys.argv[1], "a") as file:
    print(json.dumps({"stdin": json.load(sys.stdin), "env": dict(os.environ)}), file=file)
"""


@pytest.fixture
def recorder(folder):
    class Recorder:
        argv = (sys.executable, "-IS", "-c", RECORD, str(folder / "calls"))

        def calls(self):
            text = (folder / "calls").read_text() if (folder / "calls").exists() else ""
            return [json.loads(line) for line in text.split("\n")[:-1]]

    return Recorder()


def test_a_command_and_a_webhook_get_each_change_of_level(product, card, standins, recorder):
    receiver, events = standins.start(Webhook), ["ok", "warning", "critical"]
    hooks = [{"events": events, "command": list(recorder.argv)}, {"events": events, "webhook": receiver.url}]
    product.start(quick(hooks=hooks), A_SECRET="hunter2")
    for count, used in enumerate((23, 20, 1), 1):
        card.hold("game", used)
        eventually(lambda count=count: len(recorder.calls()) == len(receiver.requests) == count)

    calls = recorder.calls()
    assert [call["stdin"] for call in calls] == [request.body for request in receiver.requests]
    assert [call["env"]["VRAMMON_EVENT"] for call in calls] == ["critical", "warning", "ok"]
    assert calls[0]["stdin"] | {"time": None} == {
        "event": "critical",
        "time": None,
        "gpu": DGPU,
        "level": "critical",
        "previous_level": "ok",
        "pressure": 23 / 24,
        "available": GIB,
        "message": "The AMD GPU 744c is at critical: 96% full, with 1.0 GiB available",
        "contended": True,
    }
    assert (calls[0]["env"]["VRAMMON_CONTENDED"], calls[0]["env"]["VRAMMON_AVAILABLE"]) == ("true", str(GIB))
    assert "A_SECRET" not in calls[0]["env"]


def test_a_models_name_stays_text_in_hooks_logs_labels_and_the_terminal(product, card, standins, recorder):
    server, name = standins.start(Ollama, card), HOSTILE + "\0"
    server.load(name, 8)
    daemon = product.start(
        quick(servers=[server.entry()], hooks=[{"events": "evicted", "command": list(recorder.argv)}])
    )
    daemon.wait_for_models(1)
    assert daemon.metric("vrammon_holder_bytes", holder=name) == 8 * GIB
    screen = product.out("status")
    card.hold("game", 15.5)

    (call,) = eventually(recorder.calls)
    assert call["stdin"]["model"] == daemon.wait_for("evicted")["model"] == name
    assert call["env"]["VRAMMON_MODEL"].startswith(HOSTILE)
    for text in (screen, product.out("history")):
        assert "[bold red]" in text and "\x1b" not in text


def test_repeat_fires_again_while_the_level_holds(product, card, standins):
    receiver = standins.start(Webhook)
    daemon = product.start(quick(hooks=[{"events": ["critical"], "webhook": receiver.url, "repeat": "200ms"}]))
    card.hold("game", 23)
    eventually(lambda: len(receiver.requests) >= 3)
    card.hold("game", 23.5)
    eventually(lambda: receiver.requests[-1].body["available"] == GIB // 2)
    card.hold("game", 0)
    daemon.wait_for("level changed", 2)
    daemon.wait_for_samples(2)
    count = len(receiver.requests)
    daemon.wait_for_samples(8)
    assert len(receiver.requests) == count


def test_hooks_that_hang_fork_or_flood_delay_nothing_and_are_killed(product, card, standins, folder):
    prompt, hanging, trickling, flooding = (standins.start(Webhook) for _ in range(4))
    hanging.overrides["*"] = lambda handler: handler.hang()
    trickling.overrides["*"] = lambda handler: handler.trickle()
    flooding.overrides["*"] = lambda handler: handler.flood()
    scripts = ("echo $$ >> $0; exec sleep 100", "sleep 100 & echo $! >> $0", "echo $$ >> $0; yes >&2 & yes")
    hooks = [{"command": ["sh", "-c", script, str(folder / "pids")], "timeout": "2s"} for script in scripts]
    hooks += [{"webhook": f"{each.url}/s3cret", "timeout": "2s"} for each in (hanging, trickling, flooding)]
    hooks += [{"command": ["/no/such/program"]}, {"webhook": prompt.url}]
    daemon = product.start(quick(hooks=[hook | {"events": ["critical", "ok"]} for hook in hooks]))
    card.hold("game", 23)
    eventually(lambda: prompt.requests)
    card.hold("game", 0)

    eventually(lambda: daemon.metric("vrammon_hook_failures_total") == 8)
    assert [request.body["event"] for request in prompt.requests] == ["critical", "ok"]
    assert prompt.requests[1].at < hanging.requests[1].at
    assert len(daemon.logged("hook failed")) == 4 and "s3cret" not in daemon.text
    eventually(lambda: not any(map(is_running, (folder / "pids").read_text().split())))


async def test_a_child_of_a_protected_daemon_writes_its_own_oom_score_back_to_zero(monkeypatch, folder):
    """A plain file stands in for the score, which only CAP_SYS_RESOURCE can really lower."""
    score = folder / "oom_score_adj"
    score.write_text("-900")
    monkeypatch.setattr(environment, "OOM_SCORE", str(score))
    assert (await children.run(["head", "-c1", str(score)], 30, capture="stdout")).output == "0"
