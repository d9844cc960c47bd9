"""`setup` and `doctor` say which gates must be told their GPUs."""

import pytest

from tests.machine.asking import doctor
from tests.support.machines import DGPU, DGPU2, add_discrete
from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, Ollama

CANNOT_TELL = "cannot tell which GPU"


@pytest.mark.parametrize(
    ("kind", "cards", "keys", "is_told"),
    [
        (ComfyUi, 2, {}, True),
        (ComfyUi, 1, {}, False),
        (ComfyUi, 2, {"gpus": [DGPU]}, False),
        (Ollama, 2, {}, False),
        (LlamaCpp, 2, {}, False),
    ],
)
def test_only_a_server_with_fixed_gpus_needs_the_key(host, standins, kind, cards, keys, is_told):
    for gpu in (DGPU, DGPU2)[:cards]:
        add_discrete(host.machine, gpu)
    entry = standins.start(kind).entry(gate="127.0.0.1:0", **keys)
    host.write(f"servers: [{entry}]")
    problems = " ".join(finding.problem for finding in doctor(host.machine, servers=[entry]).findings)
    assert (CANNOT_TELL in host.run("setup", "--print").stderr, CANNOT_TELL in problems) == (is_told, is_told)


def test_setup_says_it_of_a_server_that_it_has_just_found(host, standins):
    for gpu in (DGPU, DGPU2):
        add_discrete(host.machine, gpu)
    host.add(100, "lemond", standins.start(Lemonade).port)
    assert CANNOT_TELL not in host.run("setup", "--print", "--no-gates").stderr
    assert f"lemonade: Its gate {CANNOT_TELL}" in host.setup()
