"""The benchmark runs. `make bench` has the whole of it."""

import json
import subprocess
import sys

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
