import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from tests.support.product import quick
from tests.support.standins import Vllm
from tests.support.waiting import eventually
from vrammon.history import formats
from vrammon.values.reports import Event
from vrammon.values.saved import Baseline, Command, Saved, Stopped
from vrammon.values.text import MIB

FORMAT_1 = Path(__file__).with_name("format-1")  # written by version 0.1.0, on a simulated machine
# Format 1, as it was released. These two texts must open in every later version.
RECEIPT_1 = (
    '{"format":1,"event":"evicted","time":"2026-12-25T17:40:52.120Z","gpu":"0000:c5:00.0","level":"critical",'
    '"previous_level":"critical","pressure":0.93,"available":8,"contended":true,"server":"ollama","model":"qwen3:32b",'
    '"outcome":"freed","expected_bytes":22,"freed_bytes":21,"reason":"critical"}\n'
)
STATE_1 = (
    '{"format":1,"boot_id":"b","models":[["ollama","m"]],"notes":{"0000:03:00.0":{"available":5,"spilled":1}},'
    '"sleepers":[{"server":"vllm","model":"v","bytes":{"0000:03:00.0":9}}],"commands":[{"pid":7,"started":8}]}\n'
)
RECEIPT = Event(
    event="evicted",
    time="2026-12-25T17:40:52.120Z",
    gpu="0000:c5:00.0",
    level="critical",
    previous_level="critical",
    pressure=0.93,
    available=8,
    contended=True,
    server="ollama",
    model="qwen3:32b",
    outcome="freed",
    expected_bytes=22,
    freed_bytes=21,
    reason="critical",
    message="Unloaded qwen3:32b (0 MiB): critical",
)


def test_format_1_opens_whole(folder):
    (folder / "history.jsonl").write_text(RECEIPT_1)
    (folder / "state.json").write_text(STATE_1)
    assert formats.read_log(folder, formats.RECEIPTS) == [RECEIPT]
    assert formats.read_record(folder, Saved) == Saved(
        boot_id="b",
        models=frozenset({("ollama", "m")}),
        baselines={"0000:03:00.0": Baseline(5, 1)},
        stopped=(Stopped("vllm", "v", {"0000:03:00.0": 9}),),
        commands=(Command(7, 8),),
    )


def test_what_the_first_release_wrote_opens_whole_in_the_commands_and_the_daemon(product, card, standins, folder):
    shutil.copytree(FORMAT_1, folder / "state/vrammon")
    stored = [json.loads(line) for line in (FORMAT_1 / "history.jsonl").read_text().splitlines()]
    shown = product.json("history")["receipts"]
    assert all(old.items() - {("format", 1)} <= new.items() for old, new in zip(stored, shown, strict=True))

    (sleeper,) = json.loads((FORMAT_1 / "state.json").read_text())["sleepers"]
    vllm = standins.start(Vllm, card)
    vllm.load(sleeper["model"], 10)
    vllm.drop(sleeper["model"])
    card.machine.put("proc/sys/kernel/random/boot_id", "simulated-boot")
    daemon = product.start(quick(servers=[vllm.entry()], eviction={"restore_after": 0}))
    assert eventually(lambda: list(vllm.models)) == [sleeper["model"]] and daemon.receipts()[:3] == shown


def test_a_snapshot_of_the_first_release_gives_its_gpus_and_holders(product):
    gpus = product.json("status", "--snapshot", FORMAT_1 / "simulated-snapshot.json")["gpus"]
    assert {gpu["name"]: (gpu["available"] // MIB, [each["name"] for each in gpu["holders"]]) for gpu in gpus} == {
        "Strix Halo": (50 * 1024, ["llama-server"]),
        "NVIDIA GeForce RTX 4080": (14468, ["app"]),
    }


@pytest.mark.parametrize("name", ["state.json", "sizes.json"])
def test_a_damaged_record_is_logged_and_kept_aside(product, card, folder, name):
    (folder / "state/vrammon").mkdir(parents=True)
    (folder / "state/vrammon" / name).write_text(STATE_1[:40])
    (line,) = [each for each in product.start().logged() if "damaged" in each["event"]]
    assert Path(line["kept_as"]).read_text() == STATE_1[:40]


@given(st.integers(0, len(RECEIPT_1) - 2), st.binary(max_size=4))
def test_a_write_cut_anywhere_loses_only_itself(folder, length, rubbish):
    (folder / "history.jsonl").write_bytes((RECEIPT_1 + RECEIPT_1[:length]).encode() + b"\0" + rubbish)
    later = structs.replace(RECEIPT, model="later\n\u2028")
    formats.append_event(folder, later)
    assert formats.read_log(folder, formats.RECEIPTS) == [RECEIPT, later]


def test_a_line_of_a_later_format_is_skipped_and_kept(folder):
    (folder / "history.jsonl").write_text(RECEIPT_1.replace('"format":1', '"format":2'))
    formats.append_event(folder, RECEIPT)
    assert (
        formats.read_log(folder, formats.RECEIPTS) == [RECEIPT]
        and '"format":2' in (folder / "history.jsonl").read_text()
    )


def test_the_file_is_bounded_and_keeps_the_latest(folder):
    (folder / "history.jsonl").write_text(RECEIPT_1 * (formats.MAX_FILE_BYTES // len(RECEIPT_1)))
    formats.append_event(folder, structs.replace(RECEIPT, model="newest"))
    assert len((folder / "history.jsonl").read_text().splitlines()) == formats.KEPT_EVENTS
    assert formats.read_log(folder, formats.RECEIPTS)[-1].model == "newest"


def test_long_events_are_cut_to_size_and_stay_whole(folder):
    names = [f"{number}-{'x' * 30_000}" for number in range(40)]
    for name in names:
        formats.append_event(folder, structs.replace(RECEIPT, model=name))
    stored = (folder / "history.jsonl").read_text()
    kept = [json.loads(line)["model"] for line in stored.splitlines()]
    assert formats.MAX_FILE_BYTES // 2 < len(stored) <= formats.MAX_FILE_BYTES
    assert kept == names[-len(kept) :]
