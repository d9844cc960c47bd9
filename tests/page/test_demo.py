"""The demo, in its terminal and on its page."""

import json
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.page.looking import is_on_screen, keep_sights, texts, was_seen
from tests.support.product import VRAMMON, http
from vrammon.simulation.llamacpp import ANSWER

# The same story with faster loads and less time to read.
HURRIED = """
from vrammon.cli import demo, main
from vrammon.simulation import halo, ollama, story
story.WAITS.update(min_idle="500ms", priority_idle="2s")
demo.SCENE_S, demo.READING_S_PER_WORD, halo.BYTES_PER_STEP, ollama.UNLOAD_S = 0.3, 0, 2**36, 0.1
main()
"""
JARGON = "carve-out|APU|GTT|VRAM|host RAM|pinned|evict|pressure|contended|receipt|daemon"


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


def test_it_shows_an_eviction_a_wait_a_service_and_a_priority_and_says_how_to_go_on(page, start):
    keep_sights(page, every_ms=500)
    demo, url = start(VRAMMON, "demo")
    page.goto(url)

    story = " ".join(demo.communicate(timeout=120)[0].split())
    steps = ("critical", "freed 22.0 GiB", "has waited", ANSWER, "freed 64.0 GiB", "starts it", "priority", "--keep")
    assert demo.returncode == 0
    assert "Strix Halo (simulated)" in story
    assert re.search(".*".join(map(re.escape, steps)), story), story
    expect(page.locator("#offline .notice.neutral")).to_contain_text(re.compile("The demo has ended.*demo --keep"))
    assert was_seen(page, "Its request waits", "llama-3.3-70b needs 66.0 GiB", "at the gate of simulated-llama.cpp")
    assert was_seen(page, "starts it", "voice-assistant is starting", "priority 100")
    assert was_seen(page, "so the chat waits", "Waiting for voice-assistant, which has a higher priority")
    assert texts(page, "#stopped bdi") == ["voice-assistant"]
    assert "This machine is simulated" in page.inner_text("#demo")
    assert "after a wait of" in texts(page, ".load")[0]
    assert is_on_screen(page, page.locator(".event.freed").first)

    captions = {sight.partition("This machine is simulated")[0] for sight in page.evaluate("[...sights]")}
    assert len(captions) >= 6
    assert not re.search(JARGON, " ".join(captions))


def test_with_keep_the_story_repeats_until_it_is_interrupted(start):
    demo, url = start(sys.executable, "-c", HURRIED, "demo", "--keep")
    for _ in range(2):
        assert any(line.startswith("Once more") for line in demo.stdout)

    receipts = json.loads(http(url + "api/v1/history")[1])["receipts"]
    assert [(each["model"], each["outcome"]) for each in receipts[:8]] == [
        ("qwen3:32b", "freed"),
        ("gpt-oss:120b", "freed"),
        ("llama-3.3-70b", "freed"),
        ("voice-assistant", "freed"),
    ] * 2
    assert re.search(r'vrammon_gate_requests_total\{.*outcome="waited".*\} 4', http(url + "metrics")[1])
    demo.send_signal(signal.SIGINT)
    assert "Traceback" not in demo.communicate(timeout=60)[0] and demo.returncode == 0
