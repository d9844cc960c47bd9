"""`notify`, through the real Apprise, to a receiver on loopback."""

import ssl
import subprocess
from pathlib import Path

from tests.support.in_process import Commands
from tests.support.machines import DGPU, gib
from tests.support.product import quick
from tests.support.standins import Ollama, Webhook
from tests.support.waiting import eventually, program

SECRET = "s3cret"


def url_of(receiver):
    return f"json://127.0.0.1:{receiver.port}/{SECRET}"


def test_an_eviction_is_sent_as_one_sentence_by_a_child_that_shows_no_url(product, machine, card, standins):
    server, receiver, children = standins.start(Ollama, card), standins.start(Webhook), []

    def look_at_the_sender(handler):
        for task in Path(f"/proc/{daemon.process.pid}/task").iterdir():
            for pid in (task / "children").read_text().split():
                children.append(b"".join(Path(f"/proc/{pid}/{file}").read_bytes() for file in ("cmdline", "environ")))
        handler.reply(200)

    receiver.overrides["*"] = look_at_the_sender
    server.load("qwen3:14b", 9)
    hook = {"events": ["evicted"], "notify": url_of(receiver), "timeout": "1m"}
    daemon = product.start(quick(servers=[server.entry()], hooks=[hook]), PYTHONPROFILEIMPORTTIME="1")
    daemon.wait_for_models(1)
    machine.add_process(10, "blender", {DGPU: gib(14, 0)})
    card.hold("blender", 14)

    (child,), (request,) = eventually(lambda: children), receiver.requests
    assert request.body["message"] == "Unloaded qwen3:14b (9.0 GiB) because blender took 14.0 GiB of the AMD GPU 744c"
    assert request.path == f"/{SECRET}" and daemon.receipts()[0]["demanded_by"] == "blender"
    assert b"notifier.py" in child and SECRET.encode() not in child
    assert "aiohttp" in daemon.text and "apprise" not in daemon.text and SECRET not in daemon.text


def test_doctor_sends_a_test_to_each_notify_and_webhook_and_runs_no_command(product, card, standins, folder):
    notified, called, broken = (standins.start(Webhook) for _ in range(3))
    broken.overrides["*"] = lambda handler: handler.reply(500)
    notified.overrides["*"] = lambda handler: handler.reply(200)
    actions = [{"command": ["touch", str(folder / "ran")]}, {"notify": url_of(notified)}, {"webhook": called.url}]
    actions += [{"webhook": f"{broken.url}/{SECRET}"}, {"notify": url_of(broken)}, {"notify": f"nfty://{SECRET}"}]
    product.configure({"hooks": [action | {"events": ["evicted"], "timeout": "1m"} for action in actions]})
    commands = Commands(product)
    unsent = commands.json("doctor")["findings"]
    assert [(each["subject"], each["problem"]) for each in unsent] == [("hooks[5]", "Apprise does not know this URL.")]
    assert notified.requests == called.requests == []

    done = commands.run("doctor", "--send-test")
    said = " ".join(done.stdout.split())
    assert [each.requests[0].body["message"] for each in (notified, called)] == ["This is a test from vrammon"] * 2
    assert "Sent a test to hooks[1], a notification. Sent a test to hooks[2], a webhook. Needs" in said
    assert all(cause in said for cause in ("it answered 500", "could not send it", "does not know this URL"))
    assert done.returncode == 1 and not (folder / "ran").exists() and SECRET not in said + done.stderr


def test_doctor_says_when_there_is_nothing_to_send_a_test_to(product, card):
    assert "No test was sent" in Commands(product).out("doctor", "--send-test")


def test_a_notification_goes_through_the_proxy_that_the_daemon_was_given(product, card, standins):
    proxy, receiver = standins.start(Webhook), standins.start(Webhook)
    proxy.overrides["*"] = lambda handler: handler.reply(200)
    product.configure({"hooks": [{"events": ["evicted"], "notify": url_of(receiver), "timeout": "1m"}]})
    assert "Sent a test" in product.out("doctor", "--send-test", http_proxy=proxy.url, no_proxy="", NO_PROXY="")
    assert (proxy.paths(), receiver.requests) == ([f"/{SECRET}"], [])


def test_a_notification_trusts_the_certificate_authority_that_the_daemon_was_given(product, card, standins, folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    options = (
        "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    argv = [program("openssl"), "req", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(argv, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    receiver = standins.start(Webhook)
    receiver._http.socket = context.wrap_socket(receiver._http.socket, server_side=True)
    receiver.overrides["*"] = lambda handler: handler.reply(200)
    url = url_of(receiver).replace("json:", "jsons:")
    product.configure({"hooks": [{"events": ["evicted"], "notify": url, "timeout": "1m"}]})
    assert "Sent a test" in product.out("doctor", "--send-test", REQUESTS_CA_BUNDLE=str(certificate))
