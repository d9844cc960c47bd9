"""From counters to pressure, available bytes and what limits them. docs/how-it-works/pressure.md has the reasoning."""

from typing import Any, Literal

from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Host, Measure, Pool, Reading
from vrammon.values.text import size_text

Figures = dict[str, Any]
NO_HOST = "/proc/meminfo cannot be read"
ASLEEP = "it is asleep, and its memory has been moved out until it wakes"
# Use is counted before it is checked, so it can pass the size for a moment, GTT's most of all (amdgpu_gtt_mgr.c).
MOST_VRAM = 1.1
MOST_GTT = 1.5
ROUNDING = 0.01  # How far the size that KFD offers may be from the carve-out's, and still mean that pool.
MOST_OFFERED = 1.1  # An offer of more than this share of the larger pool says nothing about either pool.


def measure(reading: Reading, host: Host | None, settings: Settings) -> Measure:
    card = reading.card
    state = reading.state
    vram = _possible(reading.vram, MOST_VRAM)
    gtt = _possible(reading.gtt, MOST_GTT)
    cause = reading.cause or _impossible("VRAM", reading.vram, vram) or _impossible("GTT", reading.gtt, gtt)
    figures = Figures()
    if state == "asleep" and vram:
        figures = _asleep(vram, gtt)
        vram = Pool(None, vram.size)
        gtt = None
        cause = ASLEEP
    elif state == "active" and (vram or not cause):
        if card.unified is None:
            cause = cause or f"{card.evidence}; set gpus.{card.id}.unified"
        figures = _active(card, vram, gtt, host, settings)
        if "pressure" not in figures and (card.unified is not None or reading.cause):
            state = "unreadable"
            cause = cause or (NO_HOST if card.unified and not host else "its size reads 0")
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


def _active(card: Card, vram: Pool | None, gtt: Pool | None, host: Host | None, settings: Settings) -> Figures:
    if card.unified is None:
        return {}
    if not card.unified:
        return _discrete(vram)
    if gtt:
        return _apu(card, vram, gtt, host, settings)
    return _host_memory(host, settings) if host else {}


def _possible(pool: Pool | None, most: float) -> Pool | None:
    """Returns the pool, without its use if that is more than `most` of its size."""
    if pool and pool.used and pool.size and pool.used > most * pool.size:
        return Pool(None, pool.size)
    return pool


def _impossible(name: str, read: Pool | None, kept: Pool | None) -> str | None:
    if read is None or read == kept:
        return None
    return f"its {name} counter reads {size_text(read.used)} of {size_text(read.size)}, which cannot be"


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
    """Returns what will be available on waking, when what was moved out to GTT comes back."""
    in_gtt = gtt.used if gtt else 0
    if not vram.size or vram.used is None or in_gtt is None:
        return {}
    return {"pool": vram.size, "available_on_waking": max(0, vram.size - vram.used - in_gtt)}


def _offered_pool(offered: int | None, vram_size: int, gtt_size: int) -> Literal["vram", "gtt"] | None:
    """Returns the pool that KFD's size means. GTT may be offered only in part, and the carve-out never is."""
    if not offered or offered > MOST_OFFERED * max(vram_size, gtt_size):
        return None
    from_vram = abs(offered - vram_size)
    from_gtt = abs(offered - gtt_size)
    if from_vram > ROUNDING * vram_size or from_gtt < from_vram:
        return "gtt"
    return "vram" if from_vram < from_gtt else None


def _host_memory(host: Host, settings: Settings) -> Figures:
    left = min(host.total, host_left(host, settings))
    used = host.total - left
    figures = {"available": left, "limit": "host", "pool": host.total, "span": host.total, "used": used}
    return figures | {"pressure": _ratio(used, host.total)}


def _in_gtt(used: int, size: int, host: Host, settings: Settings) -> Figures:
    """GTT is host RAM, so the GPU can have only as much of it as the host has left."""
    gtt_room = max(0, size - used)
    ram_room = host_left(host, settings)
    left = min(gtt_room, ram_room)
    return {
        "pressure": _ratio(used, used + left),
        "available": left,
        "limit": "host" if ram_room < gtt_room else "gtt",
        "pool": min(size, host.total),
        "span": used + left,
        "hidden_page_pool": host.gpu_reclaim is None,
    }


def _apu(card: Card, vram: Pool | None, gtt: Pool, host: Host | None, settings: Settings) -> Figures:
    if not vram or vram.used is None or vram.size is None or gtt.used is None or not gtt.size:
        return {}
    pool = overrides_for(settings, card.id).pool
    gtt_end = gtt.size
    if pool is None and settings.pressure == "auto":
        pool = _offered_pool(card.offered, vram.size, gtt.size)
        if pool:
            gtt_end = min(gtt.size, card.offered or 0)
    # Where KFD is silent, the kernel uses the larger pool. Kernels 6.10 to 6.14 use GTT however large the carve-out is.
    works_in_gtt = vram.size < gtt.size or (gtt.used > gtt.size / 2 and gtt.used > vram.used)
    figures: Figures = {}
    if vram.size and (pool == "vram" or (pool is None and not works_in_gtt)):
        figures = _in_vram(vram.used, vram.size)
    elif host:
        figures = _in_gtt(gtt.used, gtt_end, host, settings)
    combined = _ratio(vram.used + gtt.used, vram.size + gtt.size)
    if settings.pressure == "combined":
        figures["pressure"] = combined
    elif figures:
        figures["pressure"] = max(combined, figures["pressure"])
    return figures | {"combined": combined, "used": vram.used + gtt.used}
