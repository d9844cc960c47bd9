"""The series for a Prometheus registry."""

from collections.abc import Callable, Iterable

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from vrammon.metrics.series import SERIES, Point, series_of, type_of


class VrammonCollector(Collector):
    def __init__(self, points: Callable[[], Iterable[Point]]) -> None:
        self._points = points

    def describe(self) -> list[Metric]:
        return list(_families().values())

    def collect(self) -> list[Metric]:
        families = _families()
        for name, labels, value in self._points():
            if value is not None:
                families[series_of(name)].samples.append(Sample(name, dict(labels), float(value)))
        return [family for family in families.values() if family.samples]


def _families() -> dict[str, Metric]:
    return {name: Metric(name.removesuffix("_total"), text, type_of(name)) for name, text in SERIES.items()}
