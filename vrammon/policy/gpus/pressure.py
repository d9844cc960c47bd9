"""From counters to pressure, available bytes and what limits them. docs/pressure.md has the reasoning."""

from typing import Any, Literal

from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Host, Measure, Pool, Reading
from vrammon.values.text import size_text

Figures = dict[str, Any]
NO_HOST = "/proc/meminfo cannot be read"
ASLEEP = "it is asleep, and its memory has been moved out until it wakes"
# Use is counted before it is checked, so it can pass the size for a moment, GTT's most of all (amdgpu_gtt_mgr.c).
MOST_VRAM, MOST_GTT = 1.1, 1.5
ROUNDING = 0.01  # how far the size that KFD offers may be from the carve-out's, and still mean that pool
MOST_OFFERED = 1.1  # of the larger pool; a size beyond that says nothing about either


def measure(reading: Reading, host: Host | None, settings: Settings) -> Measure:
    card, state, cause, figures = reading.card, reading.state, reading.cause, Figures()
    vram, gtt = _possible(reading.vram, MOST_VRAM), _possible(reading.gtt, MOST_GTT)
    for name, read, kept in (("VRAM", reading.vram, vram), ("GTT", reading.gtt, gtt)):
        if read and read != kept:
            cause = (
                cause or f"its {name} counter reads {size_text(read.used)} of {size_text(read.size)}, which cannot be"
            )
    if state == "asleep" and vram:
        figures = _asleep(vram, gtt)
        vram, gtt, cause = Pool(None, vram.size), None, ASLEEP
    elif state == "active" and (vram or not cause):
        if card.unified is None:
            cause = cause or f"{card.evidence}; set gpus.{card.id}.unified"
        elif not card.unified:
            figures = _discrete(vram)
        elif gtt:
            figures = _apu(card, vram, gtt, host, settings)
        elif host:
            figures = _host_memory(host, settings)
        if "pressure" not in figures and (card.unified is not None or reading.cause):
            state, cause = "unreadable", cause or (NO_HOST if card.unified and not host else "its size reads 0")
    return Measure(
        card=card,
        at=reading.at,
        state=state,
        vram=vram,
        gtt=gtt,
        driver_bytes=reading.driver_bytes,
        cause=cause,
        expected_gap=reading.expected_gap or state == "asleep",
        **figures,
    )


def _possible(pool: Pool | None, most: float) -> Pool | None:
    return Pool(None, pool.size) if pool and pool.used and pool.size and pool.used > most * pool.size else pool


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


def _discrete(vram: Pool | None) -> Figures:
    if not vram or vram.used is None or not vram.size:
        return {}
    return _in_vram(vram.used, vram.size) | {"used": vram.used}


def _asleep(vram: Pool, gtt: Pool | None) -> Figures:
    """What it has moved out to GTT comes back."""
    in_gtt = gtt.used if gtt else 0
    if not vram.size or vram.used is None or in_gtt is None:
        return {}
    return {"pool": vram.size, "available_on_waking": max(0, vram.size - vram.used - in_gtt)}


def _offered_pool(offered: int | None, vram_size: int, gtt_size: int) -> Literal["vram", "gtt"] | None:
    """The pool that KFD's size means. GTT may be offered only in part, and the carve-out never is."""
    if not offered or offered > MOST_OFFERED * max(vram_size, gtt_size):
        return None
    from_vram, from_gtt = abs(offered - vram_size), abs(offered - gtt_size)
    if from_vram > ROUNDING * vram_size or from_gtt < from_vram:
        return "gtt"
    return "vram" if from_vram < from_gtt else None


def _host_memory(host: Host, settings: Settings) -> Figures:
    left = min(host.total, host_left(host, settings))
    used = host.total - left
    figures = {"available": left, "limit": "host", "pool": host.total, "span": host.total, "used": used}
    return figures | {"pressure": _ratio(used, host.total)}


def _apu(card: Card, vram: Pool | None, gtt: Pool, host: Host | None, settings: Settings) -> Figures:
    if not vram or vram.used is None or vram.size is None or gtt.used is None or not gtt.size:
        return {}
    pool, gtt_end = overrides_for(settings, card.id).pool, gtt.size
    if pool is None and settings.pressure == "auto" and (pool := _offered_pool(card.offered, vram.size, gtt.size)):
        gtt_end = min(gtt.size, card.offered or 0)
    # Where KFD is silent: the kernel's rule; and kernels 6.10 to 6.14 use GTT however large the carve-out is.
    works_in_gtt = vram.size < gtt.size or (gtt.used > gtt.size / 2 and gtt.used > vram.used)
    figures: Figures = {}
    if vram.size and (pool == "vram" or (pool is None and not works_in_gtt)):
        figures = _in_vram(vram.used, vram.size)
    elif host:
        gtt_room, ram_room = max(0, gtt_end - gtt.used), host_left(host, settings)
        left = min(gtt_room, ram_room)
        figures = {
            "pressure": _ratio(gtt.used, gtt.used + left),
            "available": left,
            "limit": "host" if ram_room < gtt_room else "gtt",
            "pool": min(gtt_end, host.total),
            "span": gtt.used + left,
            "hidden_page_pool": host.gpu_reclaim is None,
        }
    combined = _ratio(vram.used + gtt.used, vram.size + gtt.size)
    if settings.pressure == "combined":
        figures["pressure"] = combined
    elif figures:
        figures["pressure"] = max(combined, figures["pressure"])
    return figures | {"combined": combined, "used": vram.used + gtt.used}
