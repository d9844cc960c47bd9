import re
import shutil
import time
from datetime import UTC, datetime

import pytest

from tests.support.product import REPOSITORY
from tests.support.world import World
from vrammon.history import formats
from vrammon.history.store import Store
from vrammon.settings.moments import moment
from vrammon.values.demands import PinOrder
from vrammon.values.reports import EVENTS


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "in_utc"),
    [
        *((typed, "03-29 00:00") for typed in ("1am", "1 A.M.", "01:00", "today 1am", "2026-03-29T01:00")),
        *((typed, "03-28 22:30") for typed in ("11:30pm", "23.30", "yesterday at 23:30", "2026-03-28 11:30 pm")),
        *((typed, "03-28 23:00") for typed in ("today", "midnight", "12am", "2026-03-29", "20260329")),
        *((typed, "03-28 23:00") for typed in ("8h", "8 hours ago", "7h60m")),  # the clocks went forward at 2
        ("3am", "03-29 01:00"),
        ("noon", "03-28 11:00"),
        ("Yesterday", "03-27 23:00"),
        ("3m", "03-29 06:57"),
        ("2026-03-14T10:00:00.000Z", "03-14 10:00"),
    ],
)
def test_a_moment_as_people_type_it(in_berlin, typed, in_utc):
    assert f"{moment(typed, datetime(2026, 3, 29, 9)).astimezone(UTC):%m-%d %H:%M}" == in_utc


@pytest.mark.parametrize(
    "typed", ["", "3", "1.5", "13pm", "25:00", "01/02/2026", "2026-02-30", "1700000000", "9" * 19 + "d"]
)
def test_what_is_no_moment_or_is_ambiguous_is_refused(commands, typed):
    done = commands.run("history", "--since", typed)
    assert done.returncode == 2 and "3am" in done.stderr


@pytest.fixture
def night():
    """A simulated one, that began eight hours ago."""
    world = World(spills=True)
    world.wall_clock_ahead_s = time.time() - 8 * 3600 - 1.8e9 - world.now
    world.add_server("sleeper", needs_restore=True, one_model=True, drains=True)
    world.show("blender", 10)
    world.load("qwen3:14b", 9, "sleeper")
    world.run(60).take("blender", 14)
    world.run(30).take("blender", 0)
    world.run(330).wall_clock_ahead_s += 6.5 * 3600
    world.load("large", 14.5, on_cpu=2**33)
    world.server.failed["larger"] = "a try"
    world.run(30).order(PinOrder("server"))
    world.launch(20, wait_s=10, who="train.py")
    world.run(20).server.answers = False
    world.run(60).cards = ()
    return [event for event in world.run(10).events if event.event != "loaded"]


def keep(folder, events):
    for event in events:
        formats.append_event(folder / "state/vrammon", event)


def test_all_since_tells_the_story_of_a_night(commands, folder, night):
    keep(folder, night)
    story = commands.words("history", "--all", "--since", "9h")
    told = [
        "is at critical: 96% full",
        r"Unloaded qwen3:14b \(9.0 GiB\) because blender took 14.0 GiB",
        "is back to ok",
        "restored .*qwen3:14b",
        "spilled large did not fit",
        "train.py got no room",
        "Server server is down",
        "gpu lost",
    ]
    assert re.search(".*".join(told), story) and "could not load larger" in story, story
    assert all(event.message in story and event.event in EVENTS for event in night)

    whole, late = (commands.json("history", "--all", "--since", since) for since in ("9h", "2h"))
    assert [receipt["demanded_by"] for receipt in whole["receipts"]] == ["blender"]
    assert len(whole["events"]) == len(night) - 1 and late["receipts"] == []
    assert {"spilled", "gpu_lost"} <= {event["event"] for event in late["events"]} and "restored" not in str(late)
    assert commands.json("history") == {"receipts": whole["receipts"]} and "is at" not in commands.out("history")
    assert commands.out("history", "--all", "--since", "1m").startswith("No events since 20")


def test_a_flapping_level_pushes_no_receipt_out(commands, folder, night, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 4096)
    monkeypatch.setattr(formats, "KEPT_EVENTS", 10)
    flaps, store = [event for event in night if event.event in ("ok", "critical")] * 20, Store(None, None)
    keep(folder, night + flaps)
    for event in night + flaps:
        store.record(event)
    kept = commands.json("history", "--all")
    assert len(kept["receipts"]) == len(store.receipts) == 1 and len(kept["events"]) < len(flaps)
    assert "restored" in {event["event"] for event in kept["events"]} & {event.event for event in store.other_events}


def test_an_old_history_opens_whole_and_gains_messages(commands, folder):
    old = shutil.copytree(REPOSITORY / "tests/history/format-1", folder / "state/vrammon") / "history.jsonl"
    receipts = commands.json("history", "--all", "--since", "2000-01-01")["receipts"]
    assert len(receipts) == len(old.read_text().splitlines())
    assert all(each["reason"] in each["message"] and each["message"] in commands.words("history") for each in receipts)
