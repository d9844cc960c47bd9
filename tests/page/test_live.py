"""The page, from a real daemon."""

import json
import shutil
import signal

import pytest
from playwright.sync_api import expect

from tests.page.looking import texts
from tests.page.staging import event, receipt
from tests.support.machines import DGPU, DGPU2, add_discrete, add_halo, gib
from tests.support.product import quick
from tests.support.standins import Ollama
from vrammon.history.formats import append_event
from vrammon.simulation.machine import device_folder
from vrammon.values.messages import SERVER_DOWN_REMEDY
from vrammon.values.text import GIB


def test_it_shows_what_is_left_who_holds_it_what_went_and_what_goes_next(page, product, machine, card, standins):
    ollama, fetched = standins.start(Ollama, card), []
    for name, size in (("old", 6), ("pinned", 2), ("recent", 4)):
        ollama.load(name, size)
    daemon = product.start(quick(servers=[ollama.entry()], models=[{"match": "pinned", "pinned": True}]))
    daemon.wait_for_models(3)
    machine.add_process(900, "game", {DGPU: (11 * GIB, 0)})
    card.hold("game", 11)
    daemon.wait_for("evicted")
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(daemon.url)

    expect(page.locator(".headline")).to_have_text("7.0 GiB available, limited by VRAM")
    expect(page).to_have_title("ok · vrammon")
    expect(page.locator(".holders li")).to_contain_text(["game pid 900", "recent", "pinned", "available"])
    expect(page.locator(".models .fate")).to_have_text(["first in line", "stays"])
    expect(page.locator(".event.freed .message")).to_have_text(daemon.receipts()[0]["message"])
    assert [page.locator(f".chart .{part}").count() for part in ("threshold", "mark.freed", "curve")] == [2, 1, 1]
    widths = [segment.bounding_box()["width"] for segment in page.locator(".stack span").all()]
    assert [24 * width / sum(widths) for width in widths] == pytest.approx([11, 4, 2, 7], abs=0.2)
    assert all(url.startswith(daemon.url) for url in fetched)


def test_it_is_plain_about_gpus_and_servers_that_cannot_be_read(page, product, machine, standins):
    add_discrete(machine, DGPU)
    add_discrete(machine, DGPU2)
    add_halo(machine)
    machine.add_amd("0001:02:00.0", 0x74A0, 90402, None, gib(100, 250))  # an MI300A, which has no carve-out
    machine.put(f"{device_folder(DGPU)}/mem_info_vram_used", "garbage")
    ollama = standins.start(Ollama)
    daemon = product.start(quick(servers=[ollama.entry()]))
    ollama.close()
    (machine.root / f"sys/bus/pci/drivers/amdgpu/{DGPU2}").unlink()
    shutil.rmtree(machine.root / device_folder(DGPU2))
    daemon.wait_for("GPU is gone")
    daemon.wait_for("server is down")
    page.goto(daemon.url)

    expect(page.locator(".tile .level")).to_have_text(["? unreadable", "✓ ok", "✓ ok", "⊘ lost"])
    expect(page.locator(".headline")).to_contain_text(["Unknown because", "120.0 GiB available", "Gone because"])
    assert page.locator(".gpu").first.locator(".curve, .stack").count() == 0
    assert texts(page, ".gpu:nth-child(2) dt") == ["Pressure", "Carve-out", "GTT", "Combined"]
    assert texts(page, ".gpu:nth-child(3) dt") == ["Pressure", "GTT"]
    (down,) = texts(page, ".notice")
    assert down.startswith(f"Server ollama is down at {ollama.url}:") and SERVER_DOWN_REMEDY.replace("`", "") in down
    remedies = [finding["remedy"].replace("`", "") for finding in product.json("doctor")["findings"]]
    unreadable, gone = texts(page, ".remedy")
    assert {unreadable, gone} <= set(remedies)
    assert "If it was removed, reload vrammon" in gone
    assert {"server down", "GPU lost"} <= set(texts(page, ".event b"))


def test_it_says_when_the_daemon_stops_answering_and_recovers(page, product, card):
    daemon = product.start()
    page.goto(daemon.url)
    expect(page.locator(".notice")).to_have_text(
        "No servers are configured, so vrammon only watches. vrammon setup finds them."
    )
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#offline")).to_contain_text("not answering")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#offline")).to_be_hidden()
    expect(page).to_have_title("ok · vrammon")


def test_a_long_history_is_cut_by_kind_and_the_rest_is_counted(product, folder):
    (folder / "kept").mkdir()
    append_event(folder / "kept", event("restored", 1000, "Restored whisper"))
    for age in range(103, 0, -1):
        append_event(folder / "kept", receipt("freed", age, f"{age} s ago"))
        append_event(folder / "kept", event("critical", age, "flap"))
    daemon = product.start({"state_dir": str(folder / "kept")})

    data = json.loads(daemon.get("/page/data.json")[1])
    assert (len(data["receipts"]), len(data["events"]), data["older"]) == (100, 102, 6)
    assert data["receipts"][-1]["message"] == "1 s ago"
    assert {each["event"] for each in data["events"]} == {"critical", "restored", "daemon_started"}
