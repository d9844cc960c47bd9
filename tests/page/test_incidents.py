"""What the page tells after something has happened to a real daemon."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.page.looking import keep_sights, texts, was_seen
from tests.support.product import http, quick
from tests.support.standins import Ollama
from tests.support.waiting import eventually


def test_a_model_that_frees_a_sliver_is_marked_as_short(page, product, card, standins):
    ollama = standins.start(Ollama, card)
    ollama.load("gemma:27b", 18)
    ollama.drop = lambda name: (ollama.models.pop(name), ollama.hold(name, 17.9))
    daemon = product.start(quick(servers=[ollama.entry()]))
    daemon.wait_for_models(1)
    card.hold("game", 5)
    daemon.wait_for("evicted")
    page.goto(daemon.url)

    expect(page.locator(".event.short")).to_contain_text("freed 102 MiB of 18.0 GiB")
    assert page.locator(".event.freed").count() == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_an_unload_that_a_stop_interrupts_has_an_unknown_effect(page, product, folder, card, standins, stop):
    ollama = standins.start(Ollama, card)
    ollama.load("chat", 18)
    ollama.overrides["/api/generate"] = lambda handler: handler.hang()
    daemon = product.start(quick(servers=[ollama.entry()], state_dir=str(folder / "kept")))
    daemon.wait_for_models(1)
    card.hold("game", 5)
    eventually(lambda: "/api/generate" in ollama.paths())
    saved = folder / "kept" / "state.json"
    eventually(lambda: saved.exists() and '"evicted"' in saved.read_text())
    daemon.process.send_signal(stop)
    daemon.process.wait()
    ollama.drop("chat")
    page.goto(product.start().url)

    expect(page.locator(".event.no_effect b")).to_have_text(["effect unknown"])
    assert page.locator(".event.failed").count() == 0
    assert page.locator(".event.daemon_started").count() == 2


def test_a_missing_key_a_recovery_and_a_refused_reload_are_each_told(page, product, card, standins):
    ollama = standins.start(Ollama, card)
    ollama.key = "secret"
    settings = quick(servers=[ollama.entry()])
    daemon = product.start(settings)
    keep_sights(page, every_ms=200)
    page.goto(daemon.url)
    expect(page).to_have_title("ollama down · vrammon")
    (notice,) = texts(page, ".notice")
    assert "api_key_file" in notice
    assert "Start it" not in notice

    ollama.key = None
    expect(page.locator(".event b")).to_have_text(["server up", "server down", "started"])
    expect(page).to_have_title("ok · vrammon")

    product.configure(settings | {"interval": "<b>soon</b>"})
    daemon.process.send_signal(signal.SIGHUP)
    expect(page).to_have_title("reload refused · vrammon")
    (notice,) = texts(page, ".notice")
    assert "the old settings still hold" in notice
    assert "interval" in notice
    assert page.locator(".notice b").count() == 0

    product.configure(settings)
    daemon.process.send_signal(signal.SIGHUP)
    expect(page.locator(".notice")).to_have_count(0)


def test_a_client_that_goes_around_a_gate_is_told_the_address_to_use(page, product, card, standins):
    ollama = standins.start(Ollama, card)
    ollama.offered["chat"] = 6
    daemon = product.start(quick(servers=[ollama.entry(gate="127.0.0.1:0")]))
    eventually(lambda: daemon.status()["servers"][0]["up"])
    assert http(f"{ollama.url}/api/generate", {"model": "chat", "prompt": "hi"})[0] == 200
    daemon.wait_for("loaded")
    page.goto(daemon.url)

    gate = daemon.status()["servers"][0]["gate"]
    expect(page.locator(".notice")).to_contain_text(f"Send its clients to {gate} instead of {ollama.url}")
    assert texts(page, ".notice strong")[0].startswith("A client of ollama bypassed its gate")
    assert "bypassing its gate" in texts(page, ".load")[0]


def test_it_follows_a_real_ollamas_load_from_its_wait_to_its_outcome(page, softgpu):
    machine = softgpu(4096, step_ms=100)
    machine.start_llama("--ctx-size", 4096)
    machine.start_ollama()
    daemon = machine.start_daemon(quick(eviction={"settle": "15s", "turn": "1s"}))
    keep_sights(page, every_ms=50)

    with ThreadPoolExecutor(1) as client:
        with machine.llama.open("quick-2g", tokens=2000):
            page.goto(daemon.url)
            answer = client.submit(machine.ollama.generate, "quick-2g")
            expect(page.locator("#waiting")).to_contain_text(f"at the gate of ollama ({machine.ollama.gate})")
            expect(page.locator("#waiting")).to_contain_text(re.compile(r"has waited ([2-9]|\d\d) s"))
            assert "1 waiting" in page.title()
        assert answer.result().is_whole

    latest = page.locator(".load").first
    expect(latest).to_contain_text("ollama loaded quick-2g:latest")
    expect(latest).to_contain_text("after a wait of")
    expect(latest.locator("b")).to_have_text("whole")
    assert was_seen(page, "Loading now", "quick-2g:latest is loading")
    assert texts(page, "#waiting, #loading") == []
    assert "was asked for at the gate of ollama" in texts(page, ".event.freed")[0]
