"""The trial's households and targets stay as they are, so that its figures can be compared."""

import pytest

from tests.softgpu.trial.household import Household
from tests.softgpu.trial.score import Score


def test_a_seed_always_gives_the_same_household():
    household = Household(7)

    assert (household.card_mib, household.desktop_mib) == (8192, 508)
    assert [household.describe(request) for request in household.candidates] == [
        "llama llama-1b -c 32768 -ctk q8_0 -ctv q8_0",
        "llama gemma3-4b -c 32768 -ctk q8_0 -ctv q8_0",
        "llama llama-3b -c 32768 -ctk q8_0 -ctv q8_0",
        "ollama gemma3-4b",
        "ollama llama-1b",
        "ollama qwen3-06b",
    ]
    assert household.draw_requests(range(6)) == [2, 0, 0, 2, 4, 0, 1, 3, 5, 3, 2, 5, 0, 5]


@pytest.mark.parametrize(
    ("score", "misses"),
    [
        (Score(requests=100, short_gated=["a"], evictions=10, needless=["b"]), 0),
        (Score(requests=14, short_direct=["a"] * 14), 0),
        (Score(requests=99, short_gated=["a"]), 1),
        (Score(requests=14, evictions=9, needless=["b"]), 1),
        (Score(requests=50, short_gated=["a"]) + Score(requests=50), 0),
    ],
)
def test_the_targets_are_one_short_request_in_100_and_one_needless_eviction_in_10(score, misses):
    assert len(score.missed_targets()) == misses
