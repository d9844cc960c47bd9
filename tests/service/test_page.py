"""The page, in headless Chromium."""

import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.machines import DGPU, HOSTILE, add_discrete, add_halo
from tests.support.product import quick
from tests.support.standins import Ollama
from tests.support.waiting import PATIENCE_S, program
from vrammon.simulation.machine import device_folder
from vrammon.values.text import GIB

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    executable = program("chromium")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*OFFLINE, "--disable-gpu", "--no-first-run"])


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
    assert not errors


def evict_one(product, card, standins, names):
    """The first goes, the second is pinned, and the third would be next."""
    ollama = standins.start(Ollama, card)
    for name, size in zip(names, (6, 2, 4), strict=True):
        ollama.load(name, size)
    daemon = product.start(quick(servers=[ollama.entry()], models=[{"match": "pinned*", "pinned": True}]))
    daemon.wait_for_models(3)
    card.hold("game", 11)
    daemon.wait_for("evicted")
    return daemon


def test_it_shows_what_is_left_who_holds_it_and_what_goes_next(page, product, machine, card, standins):
    daemon, fetched = evict_one(product, card, standins, ("old", "pinned", "recent")), []
    machine.add_process(900, "game", {DGPU: (11 * GIB, 0)})
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(daemon.url)

    expect(page.locator(".headline")).to_have_text("7.0 GiB available, limited by VRAM")
    expect(page.locator(".level")).to_have_text("✓ ok")
    expect(page.locator(".holders li")).to_contain_text(["game pid 900", "recent", "pinned", "available"])
    expect(page.locator(".models li")).to_contain_text(["next to gorecent", "stayspinned"])
    expect(page.locator(".receipts li")).to_contain_text(["freed 6.0 GiB"])
    expect(page.locator(".chart .threshold")).to_have_count(2)
    expect(page.locator(".chart .eviction")).to_have_count(1)
    expect(page.locator(".chart .curve")).to_have_count(1)
    widths = [segment.bounding_box()["width"] for segment in page.locator(".stack span").all()]
    assert [24 * width / sum(widths) for width in widths] == pytest.approx([11, 4, 2, 7], abs=0.2)
    assert all(url.startswith(daemon.url) for url in fetched)


def test_names_stay_text_and_fit_a_phone(page, product, machine, card, standins):
    daemon = evict_one(product, card, standins, (f"old{HOSTILE}", f"pinned{HOSTILE}", "x" * 500))
    machine.add_process(900, "<script>", {DGPU: (11 * GIB, 0)})
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(daemon.url)

    expect(page.locator(".holders")).to_contain_text("<script>")
    for part in (".holders", ".models", ".receipts"):
        expect(page.locator(part)).to_contain_text('<img src=x onerror="window.pwned=1">')
    assert page.locator("body img, body script").count() == 0
    assert page.evaluate("window.pwned") is None
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_unreadable_gpu_is_unknown_and_not_empty(page, product, machine):
    add_discrete(machine)
    add_halo(machine)
    machine.put(f"{device_folder(DGPU)}/mem_info_vram_used", "garbage")
    page.goto(product.start().url)

    expect(page.locator(".headline")).to_contain_text(["Unknown because", "120.0 GiB available, limited by free host"])
    expect(page.locator(".level")).to_have_text(["? unreadable", "✓ ok"])
    expect(page.locator(".gpu").first.locator(".curve")).to_have_count(0)


def test_it_follows_the_dark_setting(page, product):
    page.goto(product.start().url)
    expect(page.locator("#notices")).to_contain_text("No GPU found")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")


def test_it_says_when_the_daemon_stops_answering_and_recovers(page, product, card):
    daemon = product.start()
    page.goto(daemon.url)
    expect(page.locator(".headline")).to_be_visible()
    expect(page.locator("#offline")).to_be_hidden()
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#offline")).to_contain_text("not answering")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#offline")).to_be_hidden()
