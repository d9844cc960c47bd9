import re
import shutil
import time
from datetime import UTC, datetime

import pytest
from msgspec import structs

from tests.support.product import REPOSITORY
from tests.support.world import World
from vrammon.cli.screen import Screen
from vrammon.cli.status_view import show_recent
from vrammon.cli.top_view import frame
from vrammon.control.messages import Done
from vrammon.history import formats
from vrammon.history.store import Store
from vrammon.hooks.dispatcher import MAX_WAITING_EVENTS, Subscriber
from vrammon.settings.moments import moment
from vrammon.values.demands import PinOrder
from vrammon.values.reports import EVENTS, Event, Records, timestamp
from vrammon.values.text import MIB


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


def a_load(time, model, outcome="whole", **fields):
    figures = dict.fromkeys(("previous_level", "pressure", "available", "contended"))
    common = {"event": "loaded", "gpu": "", "level": "ok", "server": "s", "message": f"s loaded {model}", **figures}
    return Event(time=f"2026-03-{time}:00:00.000Z", model=model, outcome=outcome, **common | fields)


def test_loads_push_nothing_else_out_of_the_files_or_memory(commands, folder, night, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 4096)
    monkeypatch.setattr(formats, "KEPT_EVENTS", 10)
    loads = [a_load("01T10", f"model-{number}") for number in range(30)]
    store = Store(None, None)
    keep(folder, night + loads)
    for event in night + loads:
        store.record(event)
    kept = commands.json("history", "--all")
    assert len(kept["receipts"]) + len(kept["events"]) == len(night)
    assert len(store.receipts) + len(store.other_events) == len(night)
    assert store.loads == loads[-10:]
    assert len(kept["loads"]) < len(loads)
    assert kept["loads"][-1]["model"] == "model-29"


def test_loads_push_no_receipt_out_of_a_slow_hooks_queue(night):
    receipt = next(event for event in night if event.event == "evicted")
    subscriber = Subscriber("slow", None, None, None)
    for event in [receipt, *[a_load("01T10", "model")] * 2 * MAX_WAITING_EVENTS]:
        subscriber.offer(event)
    assert (subscriber._waiting[0], len(subscriber._waiting)) == (receipt, MAX_WAITING_EVENTS)


def test_the_summary_counts_only_its_period_and_says_how_far_back_the_records_go(commands, folder):
    loads = [
        a_load("01T10", "old", gated=True, evicted=("a",), waited_s=90.0),
        a_load("10T10", "a", gated=True, evicted=("b",), waited_s=30.0),
        a_load("10T11", "b", "spilled", gated=True, evicted=("a",), waited_s=2.0),
        a_load("10T12", "b", gated=True, evicted=("b",), waited_s=0.1),
        a_load("10T13", "c", gated=False, dropped=("b",)),
    ]
    keep(folder, loads)
    summary = commands.json("history", "--summary", "--since", "2026-03-05")
    assert summary["loads"] == {"whole": 3, "spilled": 1, "cpu": 0, "failed": 0, "unknown": 0}
    assert (summary["gated"], summary["room_made"]["whole"], summary["room_made"]["spilled"]) == (3, 2, 1)
    assert summary["waits"] == {"count": 2, "median_s": 16, "longest_s": 30, "expired": 0}
    assert summary["swaps"] == [{"models": ["a", "b"], "count": 2}, {"models": ["b", "c"], "count": 1}]
    assert (summary["loads_from"], summary["receipts_from"]) == (loads[0].time, None)
    assert "The oldest load on record is from 2026-03-01" in commands.words("history", "--summary")


def test_a_summary_of_no_records_has_no_figures(commands):
    assert commands.json("history", "--summary")["waits"]["median_s"] is None
    words = commands.words("history", "--summary")
    assert "No load is on record" in words
    assert not re.search(r"\d", words)


def test_a_short_receipt_says_so_and_outages_do_not_hide_it(commands, folder, night, capsys):
    receipt = next(event for event in night if event.event == "evicted")
    short = structs.replace(receipt, time=timestamp(), short=True, freed_bytes=102 * MIB)
    outage = next(event for event in night if event.event == "server_down")
    outages = (structs.replace(outage, time=timestamp(time.time() + 1)),) * 20
    keep(folder, [short])
    assert "freed 102 MiB of 9.0 GiB" in commands.words("history")
    overview = Done(receipts=(short,), events=outages)
    assert "freed 102 MiB of 9.0 GiB" in frame(overview, "", 80, 8, True).plain
    show_recent(Screen(), Records([short], outages))
    assert short.message in " ".join(capsys.readouterr().out.split())


def test_an_old_history_opens_whole_and_gains_messages(commands, folder):
    old = shutil.copytree(REPOSITORY / "tests/history/format-1", folder / "state/vrammon") / "history.jsonl"
    receipts = commands.json("history", "--all", "--since", "2000-01-01")["receipts"]
    assert len(receipts) == len(old.read_text().splitlines())
    assert all(each["reason"] in each["message"] and each["message"] in commands.words("history") for each in receipts)
