"""The benchmark runs. `make bench` has the whole of it."""

import json
import subprocess
import sys

from tests.judgement import scores
from tests.judgement.spec import Gpu, Model, Scenario, once
from tests.support.product import REPOSITORY

SCENARIOS = """
from spec import Gpu, Model, Scenario, chat, once
MODELS = [Model("ollama", 14, once(5)), Model("llama.cpp", 16, chat(99))]
SCENARIOS = {"refused": lambda u: Scenario(Gpu("nvidia", 24), MODELS)}
"""


def test_a_load_that_fails_beside_an_idle_model_is_prevented_only_by_the_gate(folder):
    (folder / "scenarios.py").write_text(SCENARIOS)
    options = ["--json", "--seeds", "1", "--scenarios", folder / "scenarios.py"]
    rows = json.loads(subprocess.check_output([sys.executable, "-m", "tests.judgement", *options], cwd=REPOSITORY))
    blocked = {driver: row["blocked"] for driver, row in rows.items()}
    assert blocked == {"none": 1, "lemonade": 1, "default": 1, "running_out": 1, "gate": 0}
    assert rows["gate"]["served"] > rows["none"]["served"] and rows["gate"]["refused"] == 0


def test_a_warm_model_is_back_after_a_render_only_where_the_configuration_says_so():
    voice = Model("ollama", 8, once(5) + once(300), priority=100, warm=True)
    scenario = Scenario(Gpu("nvidia", 24), [voice, Model("comfyui", 17, once(100), grows=3)])

    runs = scores.play_one("voice", 0, scenario, ["unranked", "gate"])

    rows = [scores.score_classes([run])["warm"] for run in runs]
    assert [(row["resident"], row["after_render"]) for row in rows] == [(0, 1), (1, 1)]
