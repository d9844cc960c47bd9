"""The series as the text that /metrics serves.

prometheus_client escapes every label anew at each scrape, which was most of a scrape's cost. Here it writes each
line's start once, and only the values are written again.
"""

from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from vrammon.metrics.series import SERIES, Labels, Point, series_of, type_of

REMEMBERED_LINES = 8192


def exposition(points: Iterable[Point]) -> bytes:
    lines: dict[str, list[str]] = {series: [] for series in SERIES}
    for name, labels, value in points:
        if value is not None:
            series, start = _line(name, labels)
            lines[series].append(f"{start} {value + 0.0}\n")
    return "".join(_heading(series) + "".join(own) for series, own in lines.items() if own).encode(errors="replace")


@lru_cache(REMEMBERED_LINES)
def _line(name: str, labels: Labels) -> tuple[str, str]:
    return series_of(name), _written(series_of(name), name, labels)[2].rpartition(" ")[0]


@lru_cache
def _heading(series: str) -> str:
    return "".join(f"{line}\n" for line in _written(series, series, ())[:2])


def _written(series: str, name: str, labels: Labels) -> list[str]:
    family = Metric(series.removesuffix("_total"), SERIES[series], type_of(series))
    family.add_sample(name, {key: text.encode(errors="replace").decode() for key, text in labels}, 0)
    registry: Any = SimpleNamespace(collect=lambda: [family])
    return generate_latest(registry).decode().split("\n")
