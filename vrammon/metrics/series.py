"""The series and their values. One whose value is unknown is absent."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

from vrammon.monitor.watcher import LOAD_BUCKETS_S, WAIT_BUCKETS_S, GateTally, LoadTally, Watcher
from vrammon.values.hardware import Level, State
from vrammon.values.reports import Gpu, LoadOutcome, Outcome, Status
from vrammon.values.version import VERSION

MOST_HOLDERS = 8  # for each GPU; the rest are summed as `other`
MAX_LABEL_LENGTH = 128

SERIES = {
    "vrammon_gpu_info": "Always 1. The labels describe the GPU.",
    "vrammon_gpu_state": "1 for the GPU's present state, else 0.",
    "vrammon_gpu_lost": "1 when a GPU that the daemon has seen has disappeared.",
    "vrammon_pressure_level": "1 for the GPU's present level, else 0.",
    "vrammon_memory_used_bytes": "Bytes in use in a pool.",
    "vrammon_memory_size_bytes": "Size of a pool.",
    "vrammon_memory_available_bytes": "Bytes that a new allocation could have now.",
    "vrammon_pressure_ratio": "How full the memory that the GPU works in is, from 0 to 1.",
    "vrammon_combined_pressure_ratio": "VRAM and GTT used over their total, on an AMD APU.",
    "vrammon_gpu_contended": "1 when the GPU is short of memory and the pressure may evict a model.",
    "vrammon_evictable_bytes": "The most bytes that evicting every evictable model could free.",
    "vrammon_reserved_bytes": "Bytes granted to launches and loads that have not taken them yet.",
    "vrammon_threshold_ratio": "The pressure at which a level is entered.",
    "vrammon_evictions_total": "Evictions by outcome.",
    "vrammon_evicted_bytes_total": "Bytes that evictions freed, by the GPU's counters.",
    "vrammon_holder_bytes": "Bytes held, by model or process name.",
    "vrammon_server_up": "1 when the server's last list of models succeeded.",
    "vrammon_spilled_bytes": "Bytes of the server's models that are on the CPU for want of room.",
    "vrammon_load_failures_total": "Loads and jobs that were seen to fail.",
    "vrammon_loads_total": "Loads that were seen, by outcome and by whether they came through a gate.",
    "vrammon_load_seconds": "How long loads took, from the grant of their room.",
    "vrammon_gate_up": "1 while the gate listens.",
    "vrammon_gate_requests_total": "Requests at a gate, by outcome.",
    "vrammon_gate_wait_seconds": "How long requests were held at a gate.",
    "vrammon_gate_waiting": "Requests that are being held at a gate.",
    "vrammon_paused": "1 while eviction is paused.",
    "vrammon_last_sample_timestamp_seconds": "Unix time of the last reading.",
    "vrammon_config_last_reload_successful": "0 when the last reload was refused.",
    "vrammon_policy_faults_total": "Internal errors after which the daemon continued from its saved state.",
    "vrammon_hook_failures_total": "Hooks that failed, timed out or were dropped.",
    "vrammon_build_info": "Always 1. The label gives the version.",
}
HISTOGRAMS = ("vrammon_gate_wait_seconds", "vrammon_load_seconds")
LOAD_OUTCOMES = get_args(LoadOutcome)
STATES, LEVELS, OUTCOMES = get_args(State), get_args(Level), get_args(Outcome)
GATE_OUTCOMES = ("passed", "waited", "expired", "abandoned")

Labels = tuple[tuple[str, str], ...]
Point = tuple[str, Labels, float | None]  # a histogram's names end in _bucket, _count or _sum


def type_of(series: str) -> str:
    if series in HISTOGRAMS:
        return "histogram"
    return "counter" if series.endswith("_total") else "gauge"


def series_of(name: str) -> str:
    return next((series for series in HISTOGRAMS if name.startswith(series)), name)


def points(watcher: Watcher, status: Status) -> Iterator[Point]:
    for gpu in status.gpus:
        yield from _gpu_points(gpu)
        for server in status.servers:
            labels = ("gpu", gpu.id), ("server", server.name)
            yield "vrammon_evicted_bytes_total", labels, watcher.evicted_bytes[gpu.id, server.name]
            for outcome in OUTCOMES:
                count = watcher.evictions[gpu.id, server.name, outcome]
                yield "vrammon_evictions_total", (*labels, ("outcome", outcome)), count
    models = (*(model for gpu in status.gpus for model in gpu.models), *status.unplaced)
    spilled = {(model.server, model.name): model.on_cpu or 0 for model in models if model.spilled}
    for server in status.servers:
        own = (("server", server.name),)
        yield "vrammon_server_up", own, server.up
        on_cpu = sum(size for (name, _), size in spilled.items() if name == server.name)
        yield "vrammon_spilled_bytes", own, on_cpu if server.up else None
        yield "vrammon_load_failures_total", own, watcher.load_failures[server.name]
        yield from _load_points(own, watcher.loads[server.name])
        if server.name in watcher.gates:
            yield from _gate_points(own, watcher.gates[server.name])
    yield "vrammon_paused", (), status.paused_until is not None
    yield "vrammon_last_sample_timestamp_seconds", (), watcher.read_at
    yield "vrammon_config_last_reload_successful", (), watcher.reload_refused is None
    yield "vrammon_policy_faults_total", (), watcher.supervisor.faults
    yield "vrammon_hook_failures_total", (), watcher.hooks.failures
    yield "vrammon_build_info", (("version", VERSION),), 1


def _gpu_points(gpu: Gpu) -> Iterator[Point]:
    which, unified = ("gpu", gpu.id), "" if gpu.unified is None else str(gpu.unified).lower()
    own = (which,)
    facts = ("vendor", gpu.vendor), ("name", gpu.name), ("gfx", gpu.gfx or ""), ("unified", unified)
    yield "vrammon_gpu_info", (which, *facts), 1
    for state in STATES:
        yield "vrammon_gpu_state", (which, ("state", state)), state == gpu.state
    for level in LEVELS:
        yield "vrammon_pressure_level", (which, ("level", level)), level == gpu.level
    for name, pool in (("vram", gpu.vram), ("gtt", gpu.gtt)):
        if pool:
            yield "vrammon_memory_used_bytes", (which, ("pool", name)), pool.used
            yield "vrammon_memory_size_bytes", (which, ("pool", name)), pool.size
    yield "vrammon_gpu_lost", own, gpu.lost
    yield "vrammon_memory_available_bytes", own, gpu.available
    yield "vrammon_pressure_ratio", own, gpu.pressure
    yield "vrammon_combined_pressure_ratio", own, gpu.combined
    yield "vrammon_gpu_contended", own, gpu.contended
    yield "vrammon_evictable_bytes", own, gpu.evictable
    yield "vrammon_reserved_bytes", own, gpu.reserved
    for name, ratio in gpu.thresholds.items():
        yield "vrammon_threshold_ratio", (which, ("level", name)), ratio
    for (server, holder), size in _largest_holders(gpu).items():
        yield "vrammon_holder_bytes", (which, ("server", server), ("holder", holder)), size


def _gate_points(own: Labels, gate: GateTally) -> Iterator[Point]:
    yield "vrammon_gate_up", own, gate.url is not None
    yield "vrammon_gate_waiting", own, gate.waiting
    for outcome in GATE_OUTCOMES:
        yield "vrammon_gate_requests_total", (*own, ("outcome", outcome)), gate.outcomes[outcome]
    yield from _histogram("vrammon_gate_wait_seconds", own, WAIT_BUCKETS_S, gate.waits, gate.waited_s)


def _load_points(own: Labels, loads: LoadTally) -> Iterator[Point]:
    for outcome in LOAD_OUTCOMES:
        for gated, label in ((True, "true"), (False, "false")):
            yield "vrammon_loads_total", (*own, ("outcome", outcome), ("gated", label)), loads.outcomes[outcome, gated]
    yield from _histogram("vrammon_load_seconds", own, LOAD_BUCKETS_S, loads.times, loads.total_s)


def _histogram(
    name: str, own: Labels, bounds: Sequence[float], counts: Counter[float], total: float
) -> Iterator[Point]:
    for bound, count in zip(bounds, accumulate(counts[each] for each in bounds), strict=True):
        yield f"{name}_bucket", (*own, ("le", str(bound).replace("inf", "+Inf"))), count
    yield f"{name}_count", own, counts.total()
    yield f"{name}_sum", own, total


def _largest_holders(gpu: Gpu) -> dict[tuple[str, str], int]:
    by_name: dict[tuple[str, str], int] = {}
    for holder in gpu.holders:
        if holder.bytes is not None:
            key = holder.server or "", holder.name[:MAX_LABEL_LENGTH]
            by_name[key] = by_name.get(key, 0) + holder.bytes
    if len(by_name) <= MOST_HOLDERS:
        return by_name
    largest = Counter(dict(Counter(by_name).most_common(MOST_HOLDERS)))
    largest["", "other"] += sum(by_name.values()) - largest.total()
    return largest
