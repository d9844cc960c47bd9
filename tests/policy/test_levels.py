import pytest

from vrammon.policy.gpus.levels import Levels, threshold_ratios
from vrammon.settings import Settings
from vrammon.values.hardware import Card, Measure
from vrammon.values.text import GIB

CARD = Card(id="0000:03:00.0", vendor="amd", name="")


def gpu(used, limit="vram", at=0):
    """100 GiB, so that GiB are percent."""
    if used is None:
        return Measure(card=CARD, at=at)
    size = 100 * GIB
    return Measure(
        card=CARD, at=at, pressure=used / 100, available=int(size - used * GIB), limit=limit, pool=size, span=size
    )


def levels_over(readings, limit="vram", **thresholds):
    """One reading a second; each level by its first letter."""
    levels, settings, seen = Levels(), Settings.from_dict({"thresholds": thresholds}), ""
    for second, used in enumerate(readings):
        levels.update(settings.thresholds, gpu(used, limit, second))
        seen += levels.level[0]
    return seen


def test_a_level_is_entered_after_its_time_and_others_can_be_skipped():
    assert levels_over([10, 95, 95]) == "ooc"
    assert levels_over([85, 95, 95, 95], critical={"for": "2s"}) == "owwc"


def test_a_dip_starts_the_time_anew():
    assert levels_over([95, 95, 70, 95, 95, 95], warning="off", critical={"for": "2s"}) == "oooooc"


def test_a_level_is_left_only_when_hysteresis_clear():
    assert levels_over([95, 95, 88, 86.9, 89, 78, 76.9]) == "occwwwo"


def test_for_bytes_hysteresis_is_that_share_of_the_pool():
    assert levels_over([96, 96, 92.5, 91.5], warning="off", critical={"available_below": "5GiB"}) == "occo"


def test_either_condition_enters_a_level():
    both = {"above": "99%", "available_below": "5GiB", "for": 0}
    assert levels_over([96], critical=both) == "c"


def test_the_host_floor_is_critical_at_once_and_only_where_the_limit_is_host():
    late = {"for": "1h"}
    assert levels_over([99.5, 97, 95], "host", warning=late, critical=late) == "cco"
    assert levels_over([99.5], "gtt", warning=late, critical=late) == "o"


def test_a_moment_of_blindness_does_not_end_in_a_false_ok():
    assert levels_over([95, 95, None, 95, None, 10]) == "ocucuo"


def test_a_limit_larger_than_the_pool_is_ignored():
    assert levels_over([10, 10], critical={"available_below": "200GiB"}) == "oo"


@pytest.mark.parametrize(("used", "seconds"), [(0, 10), (76, 0.5), (79.9, 0.1), (86, 0.5), (95, float("inf"))])
def test_the_sleep_is_the_distance_to_the_next_level_at_8_gib_a_second(used, seconds):
    levels, thresholds = Levels(), Settings().thresholds
    for second in (0, 5):
        levels.update(thresholds, gpu(used, at=second))
    assert levels.seconds_to_next(thresholds, gpu(used)) == pytest.approx(seconds)


def test_a_limit_in_bytes_is_shown_as_its_ratio():
    settings = Settings.from_dict({"thresholds": {"critical": {"available_below": "5GiB"}}})
    assert threshold_ratios(settings.thresholds, gpu(10)) == {"warning": 0.8, "critical": 0.95}


def test_a_level_is_left_at_once_when_its_threshold_is_raised_over_the_reading():
    levels, seen = Levels(), []
    for above in ("90%", "94%", "97%"):
        levels.update(Settings.from_dict({"thresholds": {"critical": {"above": above, "for": 0}}}).thresholds, gpu(95))
        seen.append(levels.level)
    assert seen == ["critical", "critical", "ok"]
