"""The Prometheus series. One whose value is unknown is absent."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, get_args

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from vrammon.values.hardware import Level, State
from vrammon.values.reports import Gpu, Outcome, Status
from vrammon.values.version import VERSION

MOST_HOLDERS = 8  # for each GPU; the rest are summed as `other`
MAX_LABEL_LENGTH = 128

SERIES = {
    "vrammon_gpu_info": "Always 1. The labels describe the GPU.",
    "vrammon_gpu_state": "1 for the GPU's present state, else 0.",
    "vrammon_pressure_level": "1 for the GPU's present level, else 0.",
    "vrammon_memory_used_bytes": "Bytes in use in a pool.",
    "vrammon_memory_size_bytes": "Size of a pool.",
    "vrammon_memory_available_bytes": "Bytes that a new allocation could have now.",
    "vrammon_pressure_ratio": "How full the memory that the GPU works in is, from 0 to 1.",
    "vrammon_combined_pressure_ratio": "VRAM and GTT used over their total, on an AMD APU.",
    "vrammon_gpu_contended": "1 when the GPU is critical and memory was taken since the last load, or that is waived.",
    "vrammon_evictable_bytes": "The most that the models which may go could free.",
    "vrammon_threshold_ratio": "The pressure at which a level is entered.",
    "vrammon_evictions_total": "Evictions by outcome.",
    "vrammon_evicted_bytes_total": "Bytes that evictions freed, by the GPU's counters.",
    "vrammon_holder_bytes": "Bytes held, by model or process name.",
    "vrammon_server_up": "1 when the server's last list of models succeeded.",
    "vrammon_last_sample_timestamp_seconds": "Unix time of the last reading.",
    "vrammon_config_last_reload_successful": "0 when the last reload was refused.",
    "vrammon_hook_failures_total": "Hooks that failed, timed out or were dropped.",
    "vrammon_build_info": "Always 1. The label gives the version.",
}
STATES, LEVELS, OUTCOMES = get_args(State), get_args(Level), get_args(Outcome)

Point = tuple[str, dict[str, str], float | None]


class Figures(NamedTuple):
    status: Status
    evictions: Mapping[tuple[str, str, Outcome], int]
    evicted_bytes: Mapping[tuple[str, str], int]
    sampled_at: float | None
    reload_ok: bool
    hook_failures: int


class VrammonCollector(Collector):
    def __init__(self, figures: Callable[[], Figures | None]) -> None:
        self._figures = figures

    def describe(self) -> list[Metric]:
        return list(_families().values())

    def collect(self) -> list[Metric]:
        families, figures = _families(), self._figures()
        for name, labels, value in _points(figures) if figures else ():
            if value is not None:
                families[name].samples.append(Sample(name, labels, float(value)))
        return [family for family in families.values() if family.samples]


def _families() -> dict[str, Metric]:
    return {
        name: Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
        for name, text in SERIES.items()
    }


def _points(figures: Figures) -> Iterator[Point]:
    for gpu in figures.status.gpus:
        yield from _gpu_points(gpu)
        for server in figures.status.servers:
            labels = {"gpu": gpu.id, "server": server.name}
            yield "vrammon_evicted_bytes_total", labels, figures.evicted_bytes.get((gpu.id, server.name), 0)
            for outcome in OUTCOMES:
                count = figures.evictions.get((gpu.id, server.name, outcome), 0)
                yield "vrammon_evictions_total", labels | {"outcome": outcome}, count
    for server in figures.status.servers:
        yield "vrammon_server_up", {"server": server.name}, server.up
    yield "vrammon_last_sample_timestamp_seconds", {}, figures.sampled_at
    yield "vrammon_config_last_reload_successful", {}, figures.reload_ok
    yield "vrammon_hook_failures_total", {}, figures.hook_failures
    yield "vrammon_build_info", {"version": VERSION}, 1


def _gpu_points(gpu: Gpu) -> Iterator[Point]:
    own = {"gpu": gpu.id}
    unified = "" if gpu.unified is None else str(gpu.unified).lower()
    yield (
        "vrammon_gpu_info",
        own | {"vendor": gpu.vendor, "name": gpu.name, "gfx": gpu.gfx or "", "unified": unified},
        1,
    )
    for state in STATES:
        yield "vrammon_gpu_state", {"gpu": gpu.id, "state": state}, state == gpu.state
    for level in LEVELS:
        yield "vrammon_pressure_level", {"gpu": gpu.id, "level": level}, level == gpu.level
    for name, pool in (("vram", gpu.vram), ("gtt", gpu.gtt)):
        if pool:
            yield "vrammon_memory_used_bytes", {"gpu": gpu.id, "pool": name}, pool.used
            yield "vrammon_memory_size_bytes", {"gpu": gpu.id, "pool": name}, pool.size
    yield "vrammon_memory_available_bytes", own, gpu.available
    yield "vrammon_pressure_ratio", own, gpu.pressure
    yield "vrammon_combined_pressure_ratio", own, gpu.combined
    yield "vrammon_gpu_contended", own, gpu.contended
    yield "vrammon_evictable_bytes", own, gpu.evictable
    for name, ratio in gpu.thresholds.items():
        yield "vrammon_threshold_ratio", {"gpu": gpu.id, "level": name}, ratio
    for (server, holder), size in _largest_holders(gpu).items():
        yield "vrammon_holder_bytes", {"gpu": gpu.id, "server": server, "holder": holder}, size


def _largest_holders(gpu: Gpu) -> Counter[tuple[str, str]]:
    by_name: Counter[tuple[str, str]] = Counter()
    for holder in gpu.holders:
        if holder.bytes is not None:
            by_name[holder.server or "", holder.name[:MAX_LABEL_LENGTH]] += holder.bytes
    largest = Counter(dict(by_name.most_common(MOST_HOLDERS)))
    if rest := by_name.total() - largest.total():
        largest["", "other"] += rest
    return largest
