"""What each release stored opens whole.

`samples/VERSION` holds files that the release's own daemon and `snapshot` command wrote, on simulated machines.
Never edit or regenerate them. Add a folder for each new release. The daemon that wrote `0.3.0` still gave its version
as 0.2.0.
"""

import json
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from tests.support.product import quick
from tests.support.standins import Lemonade, Vllm
from tests.support.waiting import eventually
from vrammon.history import formats
from vrammon.machine.identity import command_of
from vrammon.values.saved import Saved, Sizes
from vrammon.values.text import GIB, MIB

SAMPLES = Path(__file__).with_name("samples")
GPU = "0000:03:00.0"

# For each GPU: its level, its available MiB, and its holders' MiB.
LOST = ("unknown", None, {})
SNAPSHOTS = {
    "one-gpu-lost": {"0000:18:00.0": LOST, "0000:3b:00.0": ("ok", 11003, {}), "0000:af:00.0": ("critical", 204, {})},
    "lost-card-beside-a-holder": {
        "0000:3b:00.0": ("ok", 11003, {"python": 500}),
        "0000:5e:00.0": LOST,
        "0000:af:00.0": ("critical", 204, {}),
    },
    "halo-one-model": {"0000:c5:00.0": ("ok", 80 * 1024, {"llama-server": 24671})},
    "halo-with-3090": {"0000:65:00.0": ("ok", 24125, {}), "0000:c6:00.0": ("ok", 112537, {})},
    "arc-b580": {GPU: ("critical", 855, {})},
}


def samples(pattern):
    return [pytest.param(path, id=str(path.relative_to(SAMPLES))) for path in sorted(SAMPLES.glob(pattern))]


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def only_what_was_stored(opened, stored):
    """Drops the fields that were added after a release, so that the rest can be compared."""
    if isinstance(stored, dict):
        return {name: only_what_was_stored(opened[name], stored[name]) for name in stored if name != "format"}
    if isinstance(stored, list):
        return [only_what_was_stored(*pair) for pair in zip(opened, stored, strict=True)]
    return opened


def stored_lines(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert {line.pop("format") for line in lines} == {1}
    return lines


@pytest.fixture
def state_of(folder):
    """Copies a release's files to the state directory, since a file that is thought damaged would be moved."""
    return lambda release: shutil.copytree(SAMPLES / release / "state", folder / "state/vrammon")


@pytest.mark.parametrize("path", samples("*/state/*.jsonl"))
def test_every_field_of_every_event_is_read(path):
    stored = stored_lines(path)
    opened = as_json(formats.read_log(path.parent, path.name))
    assert only_what_was_stored(opened, stored) == stored


@pytest.mark.parametrize("path", samples("*/state/*.json"))
def test_every_field_of_a_record_is_read(path, state_of):
    (stored,) = stored_lines(path)
    shape = {"state.json": Saved, "sizes.json": Sizes}[path.name]
    opened = as_json(formats.read_record(state_of(path.parents[1].name), shape))
    assert only_what_was_stored(opened, stored) == stored


@pytest.mark.parametrize(("release", "other_events"), [("0.1.0", []), ("0.2.0", ["critical", "ok", "server_down"])])
def test_the_history_command_shows_everything(product, state_of, release, other_events):
    state_of(release)
    shown = product.json("history", "--all")
    freed = {receipt["model"]: receipt["freed_bytes"] for receipt in shown["receipts"]}
    assert freed == {"qwen3:8b": 6 * GIB, "Qwen/Qwen3-4B": 10 * GIB}
    assert [event["event"] for event in shown["events"]] == other_events


def test_stored_loads_are_listed_and_an_unload_that_a_kill_cut_gets_its_receipt(product, card, state_of):
    state_of("0.3.0")
    loads = product.json("history", "--all")["loads"]
    assert [(load["model"], load["gated"], load["evicted"]) for load in loads] == [
        ("chat", True, []),
        ("coder", True, ["chat"]),
        ("writer", False, []),
    ]
    assert product.start(quick()).wait_for("evicted")["model"] == "writer"


def test_a_daemon_goes_on_with_the_pins_and_sizes_of_0_2_0(product, card, standins, state_of):
    state = state_of("0.2.0")
    server = standins.start(Lemonade, card)
    server.load("embed", 1)
    daemon = product.start(quick(servers=[server.entry()]))
    daemon.wait_for_models(1)
    assert daemon.gpu()["models"][0]["reason"] == "pinned by hand"
    assert daemon.stop() == 0
    sizes = {size.model: size.bytes for size in formats.read_record(state, Sizes).sizes}
    assert sizes["qwen3:8b"] == {GPU: 6 * GIB}


@pytest.mark.parametrize(("release", "reserved"), [("0.1.0", 0), ("0.2.0", 4 * GIB)])
def test_a_launch_of_a_release_counts_until_its_command_ends(product, card, standins, state_of, release, reserved):
    """The sample's command is replaced by one that is running, and its stopped model by the stand-in's."""
    card.machine.put("proc/sys/kernel/random/boot_id", "simulated-boot")
    path = state_of(release) / "state.json"
    vllm = standins.start(Vllm, card)
    vllm.load("Qwen/Qwen3-4B", 10)
    vllm.drop("Qwen/Qwen3-4B")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as launched:
        stored = json.loads(path.read_text())
        for record in (stored, *stored.get("reservations", ())):
            record["commands"] = [as_json(command_of(launched.pid))]
        path.write_text(json.dumps(stored | {"paused_until": None}))
        daemon = product.start(quick(servers=[vllm.entry()], eviction={"restore_after": 0}))
        eventually(lambda: daemon.status()["servers"][0]["up"])
        daemon.wait_for_samples(3)
        assert (daemon.gpu()["reserved"], vllm.models) == (reserved, {})
    assert daemon.wait_for("restored")["model"] == "Qwen/Qwen3-4B"
    assert eventually(lambda: not daemon.gpu()["reserved"])


@pytest.mark.parametrize("path", samples("*/snapshots/*.json"))
def test_a_snapshot_gives_its_figures_and_holders(product, path):
    found = {}
    for gpu in product.json("status", "--snapshot", path)["gpus"]:
        available = None if gpu["available"] is None else gpu["available"] // MIB
        holders = {holder["name"]: holder["bytes"] // MIB for holder in gpu["holders"]}
        found[gpu["id"]] = gpu["level"], available, holders
    assert found == SNAPSHOTS[path.stem]
