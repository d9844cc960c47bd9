"""The manual says what the code does, and its examples run."""

import os
import re
import subprocess
import sys
import weakref

import click
import pytest
from msgspec import structs

import vrammon
from tests.ship.transcripts import Step
from tests.support.machines import DGPU2, add_discrete
from tests.support.product import REPOSITORY, VRAMMON
from tests.support.standins import ComfyUi, Ollama
from tests.support.waiting import eventually
from vrammon import cli
from vrammon.machine.drivers import chips
from vrammon.metrics.series import SERIES, series_of
from vrammon.servers import KINDS
from vrammon.settings import entries, schema, thresholds
from vrammon.values.text import GIB

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def code_in(text):
    """Returns the commands and the code spans of a page, one to a line, without its prose and its shown output."""
    prompted = re.findall(r"^\$ .*", text, re.MULTILINE)
    spans = re.findall(r"`[^`\n]+`", text)
    return "\n".join([*prompted, *spans, *blocks(text, "sh"), *blocks(text, "text")])


def section(page, heading):
    text = next(path for path in PAGES if path.name == page).read_text()
    return re.split(r"\n#+ ", text.partition(f"# {heading}\n")[2])[0]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def rows(text):
    return [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("| `")]


def named(text):
    """What the first column of its tables has in backticks."""
    return {name for row in rows(text) for name in re.findall("`(.*?)`", row[0])}


@pytest.mark.parametrize(
    ("heading", "keys"),
    [
        ("Top level", schema.KEYS),
        ("thresholds", (*thresholds.KEYS, *thresholds.LEVEL_KEYS)),
        ("eviction", schema.EVICTION_KEYS),
        ("servers", entries.ALL_SERVER_KEYS),
        ("models", entries.MODEL_KEYS),
        ("hooks", entries.HOOK_KEYS),
        ("gpus", schema.GPU_KEYS),
    ],
)
def test_the_configuration_page_has_every_key_and_no_other(heading, keys):
    assert named(section("configuration.md", heading)) == set(keys)


def test_the_defaults_that_it_shows_are_the_defaults(folder):
    (folder / "shown.yaml").write_text(blocks(section("configuration.md", "Configuration"), "yaml")[0])
    assert vrammon.Settings.load(folder / "shown.yaml") == vrammon.Settings()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page.read_text(), "yaml")], ids=name_of)
def test_every_yaml_example_is_a_valid_configuration(page, folder):
    for example in blocks(page.read_text(), "yaml"):
        (folder / "example.yaml").write_text(example)
        assert isinstance(vrammon.Settings.load(folder / "example.yaml"), vrammon.Settings)


@pytest.mark.parametrize("guide", GUIDES, ids=name_of)
def test_a_guide_uses_only_commands_and_options_that_exist(guide):
    calls = re.findall(r"(?:^|`|\$ |sudo |bin/)vrammon ([a-z-]+)([^`\n]*)", code_in(guide.read_text()), re.MULTILINE)
    assert calls
    for name, arguments in calls:
        assert name in cli.COMMANDS
        known = {option for parameter in cli.main.get_command(None, name).params for option in parameter.opts}
        own_arguments = arguments.partition(" -- ")[0]
        assert set(re.findall(r"--[a-z-]+", own_arguments)) <= known


@pytest.mark.parametrize(
    ("real_output", "is_shown"),
    [
        ("NAME\nchat   5.9 GB  100% GPU\n  at port 11434", True),
        ("NAME\nchat   5.7 GB  54% GPU\n  at port 11434", False),
        ("NAME\nchat   5.7 GB  100% GPU\n  at port 11435", False),
        ("NAME\nchat   5.7 GB  100% GPU\n  at port 11434\nError", False),
    ],
)
def test_a_guides_output_may_differ_only_in_unstable_figures_and_what_it_leaves_out(real_output, is_shown):
    assert Step("ollama ps", "...\nchat 5.7 GB 100% GPU at port 11434\n").shows(real_output) == is_shown


def test_every_event_field_kind_and_apu_is_named():
    assert named(section("configuration.md", "Events")) == set(entries.EVENTS)
    assert all(f"`{field.name}`" in section("configuration.md", "Events") for field in structs.fields(vrammon.Event))
    assert named(section("commands.md", "JSON")) == {field.name for field in structs.fields(vrammon.Gpu)}
    ports = {row[0].strip(" `"): row[1].strip() for row in rows(section("servers.md", "Servers"))[1:]}
    assert ports == {kind: str(adapter.port or "") for kind, adapter in KINDS.items()}
    listed = set(re.findall(r"gfx\w+", section("pressure.md", "Which chips are unified")))
    assert listed >= set(map(chips.gfx_name, chips.APU_BY_GFX))


def test_the_metrics_page_has_every_series_with_its_labels_and_every_alert(product, machine, standins):
    machine.add_amd(DGPU2, 0x1586, 110501, (0, GIB), (GIB, 32 * GIB))
    machine.add_process(500, "game", {DGPU2: (0, GIB)})
    daemon = product.start({"servers": [standins.start(Ollama).entry(gate="127.0.0.1:0")]})
    product.out("status")  # which waits for a list and a scan
    served = {
        series_of(sample.name): set(sample.labels) - {"le"}
        for sample in daemon.samples()
        if sample.name.startswith("vrammon")
    }
    documented = {row[0].strip(" `"): set(re.findall(r"\w+", row[1])) for row in rows(section("metrics.md", "Series"))}
    assert documented == served and documented.keys() == SERIES.keys()
    alerts = re.findall(r"alert: (\w+)", (REPOSITORY / "config/prometheus/alerts.yml").read_text())
    assert named(section("metrics.md", "Alerts")) == set(alerts)


def test_the_commands_page_has_every_option():
    usages = {usage.split()[0]: usage for usage in named(section("commands.md", "Commands"))}
    assert usages.keys() == set(cli.COMMANDS)
    for name, usage in usages.items():
        parameters = cli.main.get_command(None, name).params
        options = {parameter.opts[0] for parameter in parameters if isinstance(parameter, click.Option)}
        assert set(re.findall(r"--[a-z-]+", usage)) == options - {"--config", "--root", "--snapshot"}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings}, path


async def test_the_librarys_example_runs(card, capsys):
    example = {}
    exec(blocks((REPOSITORY / "docs/reference/library.md").read_text(), "python")[0], example)

    def load_weights(name):
        weights = set()  # anything that can be finalized
        card.hold(name, example["SIZES"][name] / GIB)
        weakref.finalize(weights, card.hold, name, 0).atexit = False
        return weights

    await example["main"](load_weights, card.machine.root)
    printed = set(capsys.readouterr().out.splitlines())
    assert printed == {f"speech freed {6 * GIB}", *(f"answered with {name}" for name in ("speech", "chat", "image"))}


class TestRecipes:
    """torchrun, vllm and the game are scripts that print what they were given."""

    @pytest.fixture
    def ollama(self, folder, product, card, standins):
        scripts = dict.fromkeys(("torchrun", "vllm", "game"), 'echo "$HIP_VISIBLE_DEVICES $*"')
        scripts["vrammon"] = f'command=$1; shift; exec "{VRAMMON}" "$command" --root "{product.root}" "$@"'
        (folder / "bin").mkdir()
        for name, script in scripts.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / name).chmod(0o755)
        server = standins.start(Ollama, card)
        server.load("older", 8)
        server.load("newer", 8)
        product.start({"servers": [server.entry(gpus=[card.id])]}).wait_for_models(2)
        return server

    def run(self, heading):
        script = blocks(section("launching.md", heading), "sh")[0].replace("%command%", "game")
        return subprocess.run(["sh", "-c", script], capture_output=True, text=True)

    def test_two_gpus(self, ollama, machine, product):
        assert (self.run("Two GPUs").returncode, ollama.unloaded) == (1, [])
        add_discrete(machine, DGPU2)
        eventually(lambda: len(product.json("status")["gpus"]) == 2)
        assert (self.run("Two GPUs").stdout, len(ollama.unloaded)) == ("0,1 --nproc-per-node 2 train.py\n", 2)

    def test_vllm_on_a_shared_gpu(self, ollama):
        done = self.run("vLLM on a shared GPU")
        assert (done.stdout, ollama.unloaded) == ("0 serve Qwen/Qwen3-4B --gpu-memory-utilization 0.6\n", ["older"])
        assert "--gpu-memory-utilization 0.66" in done.stderr

    def test_a_game(self, ollama):
        assert (self.run("A game beside Ollama").stdout, sorted(ollama.unloaded)) == ("0 \n", ["newer", "older"])

    def test_each_comfyui_job(self, ollama, folder, card, standins):
        comfyui = standins.start(ComfyUi, card)
        script = blocks(section("launching.md", "Each ComfyUI job beside Ollama"), "python")[0]
        (folder / "workflow.json").write_text('{"1": {}}')
        argv = [sys.executable, "-c", script.replace("http://127.0.0.1:8188", comfyui.url), folder / "workflow.json"]
        for _ in range(2):
            subprocess.run(argv, check=True, env=os.environ | {"no_proxy": "*"})
            comfyui.load("checkpoint", 13)
        assert ollama.unloaded == ["older"]
        assert [each.body for each in comfyui.requests if each.method == "POST"] == [{"prompt": {"1": {}}}] * 2
