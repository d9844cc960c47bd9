"""From counters to pressure, available bytes and what limits them. docs/pressure.md has the reasoning."""

from typing import Any

from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Host, Measure, Reading

Figures = dict[str, Any]
NO_HOST = "/proc/meminfo cannot be read"


def measure(reading: Reading, host: Host | None, settings: Settings) -> Measure:
    card, state, figures = reading.card, reading.state, {}
    cause = reading.cause
    if state == "active" and (reading.vram or not cause):
        if card.unified is None:
            cause = cause or f"{card.evidence}; set gpus.{card.id}.unified"
        elif not card.unified:
            figures = _discrete(reading)
        elif card.vendor == "amd":
            figures = _apu(reading, host, settings)
        elif host:
            figures = _host_memory(host, settings)
        if "pressure" not in figures and (card.unified is not None or reading.cause):
            state, cause = "unreadable", cause or (NO_HOST if card.unified and not host else "its size reads 0")
    return Measure(
        card=card,
        at=reading.at,
        state=state,
        vram=reading.vram,
        gtt=reading.gtt,
        reserved=reading.reserved,
        cause=cause,
        **figures,
    )


def host_left(host: Host, settings: Settings) -> int:
    """MemAvailable leaves out the driver's pool of freed pages, and includes CMA, which the GPU cannot have."""
    return max(0, host.available + (host.gpu_reclaim or 0) - host.cma_free - settings.host_reserve)


def _ratio(part: int, whole: int) -> float:
    return min(1.0, part / whole) if whole else 1.0


def _in_vram(used: int, size: int) -> Figures:
    return {
        "pressure": _ratio(used, size),
        "available": max(0, size - used),
        "limit": "vram",
        "pool": size,
        "span": size,
    }


def _discrete(reading: Reading) -> Figures:
    if not reading.vram or reading.vram.used is None or not reading.vram.size:
        return {}
    return _in_vram(reading.vram.used, reading.vram.size) | {"used": reading.vram.used}


def _host_memory(host: Host, settings: Settings) -> Figures:
    left = min(host.total, host_left(host, settings))
    used = host.total - left
    figures = {"available": left, "limit": "host", "pool": host.total, "span": host.total, "used": used}
    return figures | {"pressure": _ratio(used, host.total)}


def _apu(reading: Reading, host: Host | None, settings: Settings) -> Figures:
    vram, gtt = reading.vram, reading.gtt
    if not vram or not gtt or vram.used is None or vram.size is None or gtt.used is None or not gtt.size:
        return {}
    pool = overrides_for(settings, reading.card.id).pool
    # The kernel's rule; and kernels 6.10 to 6.14 use GTT however large the carve-out is.
    works_in_gtt = vram.size < gtt.size or (gtt.used > gtt.size / 2 and gtt.used > vram.used)
    figures: Figures = {}
    if vram.size and (pool == "vram" or (pool is None and not works_in_gtt)):
        figures = _in_vram(vram.used, vram.size)
    elif host:
        gtt_room, ram_room = max(0, gtt.size - gtt.used), host_left(host, settings)
        left = min(gtt_room, ram_room)
        figures = {
            "pressure": _ratio(gtt.used, gtt.used + left),
            "available": left,
            "limit": "host" if ram_room < gtt_room else "gtt",
            "pool": min(gtt.size, host.total),
            "span": gtt.used + left,
            "hidden_page_pool": host.gpu_reclaim is None,
        }
    combined = _ratio(vram.used + gtt.used, vram.size + gtt.size)
    if settings.pressure == "combined":
        figures["pressure"] = combined
    elif figures:
        figures["pressure"] = max(combined, figures["pressure"])
    return figures | {"combined": combined, "used": vram.used + gtt.used}
