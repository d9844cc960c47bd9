"""The demo, in its terminal and on its page."""

import json
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.page.looking import is_on_screen, texts
from tests.support.product import VRAMMON, http
from vrammon.simulation.llamacpp import ANSWER

# The same story with faster loads and less time to read.
HURRIED = """
from vrammon.cli import demo, main
from vrammon.simulation import halo, ollama
demo.SCENE_S, demo.READING_S_PER_WORD, halo.BYTES_PER_STEP, ollama.UNLOAD_S = 0.3, 0, 2**36, 0.1
main()
"""
KEEP_SIGHTS = """() => {
  const main = document.querySelector("main");
  window.sights = [];
  new MutationObserver(() => sights.push(main.textContent)).observe(main, { subtree: true, characterData: true });
}"""


@pytest.fixture
def start(product, folder, monkeypatch):
    def start(*argv):
        started.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        assert "simulated" in started[-1].stdout.readline()
        return started[-1], re.search(r"http://\S+/", started[-1].stdout.readline())[0]

    started = []
    product.configure("this is not valid")
    (folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    yield start
    for demo in started:
        demo.kill()
        demo.communicate()
    assert not any((folder / name).exists() for name in ("state", "run")) and not list((folder / "tmp").iterdir())


def test_it_evicts_then_holds_a_request_makes_room_and_says_how_to_go_on(page, start):
    demo, url = start(VRAMMON, "demo")
    page.goto(url)
    page.evaluate(KEEP_SIGHTS)

    story = " ".join(demo.communicate(timeout=60)[0].split())
    steps = (
        "critical",
        "freed 22.0 GiB qwen3:32b",
        "has waited",
        "makes room",
        ANSWER,
        "freed 64.0 GiB gpt-oss",
        "--keep",
    )
    assert demo.returncode == 0 and "Strix Halo (simulated)" in story
    assert re.search(".*".join(map(re.escape, steps)), story), story
    expect(page.locator("#offline .notice.neutral")).to_contain_text(re.compile("The demo has ended.*demo --keep"))
    assert any("The gate holds" in each and "llama-3.3-70b needs 43.0 GiB" in each for each in page.evaluate("sights"))
    assert ANSWER in page.inner_text("#caption") and "This machine is simulated" in page.inner_text("#demo")
    for_the_request, for_blender = texts(page, ".event.freed")
    assert "llama-3.3-70b was asked for at the gate" in for_the_request and "blender took" in for_blender
    assert is_on_screen(page, page.locator(".event.freed").last)


def test_with_keep_the_story_repeats_until_it_is_interrupted(start):
    demo, url = start(sys.executable, "-c", HURRIED, "demo", "--keep")
    for _ in range(2):
        assert any(line.startswith("Once more") for line in demo.stdout)

    receipts = json.loads(http(url + "api/v1/history")[1])["receipts"]
    assert [(each["model"], each["outcome"]) for each in receipts[:4]] == [
        ("qwen3:32b", "freed"),
        ("gpt-oss:120b", "freed"),
    ] * 2
    assert re.search(r'vrammon_gate_requests_total\{.*outcome="waited".*\} 2', http(url + "metrics")[1])
    demo.send_signal(signal.SIGINT)
    assert "Traceback" not in demo.communicate(timeout=60)[0] and demo.returncode == 0
