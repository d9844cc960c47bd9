"""Statuses, for a terminal."""

import time

from vrammon.cli.activity_view import OUTAGE_EVENTS, age_text, latest_events, loading_text, notices, wait_text
from vrammon.cli.event_view import COLOURS, headline, local_time
from vrammon.cli.screen import Piece, Screen
from vrammon.values.hardware import Pool
from vrammon.values.messages import unowned_name
from vrammon.values.reports import Gpu, Holder, Records, Status, Verdict, timestamp
from vrammon.values.text import LIMITS, MIB, size_text

MOST_PROCESSES = MOST_WAITERS = 5
NOTABLE_BYTES = 64 * MIB
SIZE_WIDTH = 11
MOST_RECENT = 3  # Of each kind, so that one GPU's status still fits a screen.
RECENT_S = 3600
VENDOR_NAMES = {"amd": "AMD", "nvidia": "NVIDIA", "intel": "Intel"}


def show_status(screen: Screen, status: Status) -> None:
    if not status.gpus:
        screen.paragraph("No GPU found. `vrammon doctor` says why, and `vrammon demo` shows a simulated one.", 0)
    has_two_vendors = len({gpu.vendor for gpu in status.gpus}) > 1
    for place, gpu in enumerate(status.gpus):
        if place:
            screen.line()
        show_gpu(screen, gpu, simulated=status.simulated, names_vendor=has_two_vendors)
    if status.unplaced:
        screen.line()
        screen.line(("Other models", "bold"))
        for model in status.unplaced:
            _show_model(screen, model, None)
    if status.loading:
        screen.line()
        screen.line(("Under way", "bold"))
        for load in status.loading:
            _show_row(screen, load.bytes, (load.model, "cyan"), loading_text(load))
    gates = [f"Gate of {server.name}: {server.gate}" for server in status.servers if server.gate]
    if lines := gates + notices(status):
        screen.line()
    for line in lines:
        screen.paragraph(line, 0)


def show_recent(screen: Screen, records: Records) -> None:
    """Shows the last few of each kind, so that none pushes another out. `history` has the rest."""
    outages = [event for event in latest_events(records) if event.event in OUTAGE_EVENTS]
    recent = [*records.loads[-MOST_RECENT:], *records.receipts[-MOST_RECENT:], *outages[:MOST_RECENT]]
    earliest = timestamp(time.time() - RECENT_S)
    recent = sorted((event for event in recent if event.time >= earliest), key=lambda event: event.time)
    if recent:
        screen.line()
        screen.line(("In the last hour", "bold"), ("  `vrammon history --all` has more", "dim"))
    for event in recent:
        screen.paragraph(f"{local_time(event.time, '%H:%M:%S')} {event.message}", 2, headline(event)[1])


def level_text(gpu: Gpu) -> str:
    level = "lost" if gpu.lost else gpu.level if gpu.state == "active" else gpu.state
    return level + ", contended" * bool(gpu.contended)


def device_text(gpu: Gpu) -> str:
    ordinals = gpu.ordinals or ()
    return f"devices {ordinals[0]}-{ordinals[-1]}" if len(ordinals) > 1 else f"device {ordinals[0]}" if ordinals else ""


def origin(holder: Holder) -> str:
    where = (holder.pod and f"pod {holder.pod}") or (holder.container and f"container {holder.container}")
    age = holder.started and f"up {age_text(holder.started)}"
    pid = f"pid {holder.pid}" if holder.pid else None
    # Many servers run as a user of their own name, and saying it twice would push the unit off the line.
    user = f"user {holder.user}" if holder.user not in (None, holder.server) else None
    return ", ".join(filter(None, (holder.server, pid, user, age, holder.unit, where)))


def unowned_parts(gpu: Gpu) -> list[tuple[str, int]]:
    parts = ("driver", gpu.driver), (unowned_name(gpu.holders), (gpu.unowned or 0) - gpu.driver)
    return [(name, size) for name, size in parts if size >= NOTABLE_BYTES]


def show_gpu(screen: Screen, gpu: Gpu, *, simulated: bool = False, names_vendor: bool = False) -> None:
    device = device_text(gpu)
    if device and names_vendor:  # Each vendor counts its devices from 0.
        device = f"{VENDOR_NAMES[gpu.vendor]} {device}"
    name, verdict = gpu.name + " (simulated)" * simulated, level_text(gpu)
    facts = [f"  {fact}" for fact in (gpu.id, device, gpu.gfx, gpu.unified and "unified") if fact]
    while facts[1:] and len("".join([name, *facts, " ", verdict])) > screen.width:
        facts.pop()
    screen.line((name, "bold"), ("".join(facts), "dim"), right=(verdict, f"bold {COLOURS[gpu.level]}"))
    if gpu.pressure is None:
        screen.paragraph(f"Its memory is unknown: {gpu.cause}.", 2)
        if gpu.remedy:
            screen.paragraph(gpu.remedy, 2)
    else:
        marks = "  ".join(f"{name[:4]} {ratio:.0%}" for name, ratio in gpu.thresholds.items())
        screen.line(
            "  ",
            *_bar(screen, gpu, screen.width - len(marks) - 10),
            (f" {gpu.pressure:>4.0%}", "bold"),
            right=(marks, "dim"),
        )
        limit = f", limited by {LIMITS[gpu.limit]}" if gpu.limit else ""
        screen.line("  ", (f"{size_text(gpu.available)} available", "bold"), limit, right=(_one_pool(gpu), "dim"))
        if gpu.combined is not None:
            pools = f"carve-out {_pool(gpu.vram)}, " * bool(gpu.vram and gpu.vram.size)
            pools += f"GTT {_pool(gpu.gtt)}, combined {gpu.combined:.0%}"
            screen.line((f"  {pools}", "dim"))
        if gpu.reserved:
            left = size_text(max(0, (gpu.available or 0) - gpu.reserved))
            screen.line((f"  {size_text(gpu.reserved)} reserved for launches and loads, which leaves {left}", "cyan"))
    _show_holders(screen, gpu)
    if gpu.waiting:
        screen.line(("  Waiting for room:", "yellow"))
    for waiter in gpu.waiting[:MOST_WAITERS]:
        _show_row(screen, waiter.bytes, (waiter.who, "yellow"), f"has waited {wait_text(waiter)}")
        if waiter.reason:
            screen.paragraph(waiter.reason, SIZE_WIDTH + 2, "dim")
    if more := len(gpu.waiting[MOST_WAITERS:]):
        screen.line((f"  {more} more are waiting", "yellow"))


def _bar(screen: Screen, gpu: Gpu, width: int) -> list[Piece]:
    full, empty, mark = "#.|" if screen.is_ascii else "█░│"
    filled = round((gpu.pressure or 0) * width)
    cells: list[Piece] = [(full, COLOURS[gpu.level]) if place < filled else (empty, "dim") for place in range(width)]
    for ratio in gpu.thresholds.values():
        cells[min(width - 1, int(ratio * width))] = mark
    return cells


def _pool(pool: Pool | None) -> str:
    return f"{size_text(pool.used)} of {size_text(pool.size)}" if pool else "unknown"


def _one_pool(gpu: Gpu) -> str:
    return f"{_pool(gpu.vram)} used" if gpu.vram and gpu.combined is None else ""


def _show_holders(screen: Screen, gpu: Gpu) -> None:
    verdicts = {(model.server, model.name): model for model in gpu.models}
    models = set(verdicts)
    others: list[Holder] = []
    for holder in gpu.holders:
        key = holder.server or "", holder.name
        if key in verdicts:
            _show_model(screen, verdicts.pop(key), holder)
        elif key not in models:  # else it is one more process of a model that is shown whole
            others.append(holder)
            if len(others) <= MOST_PROCESSES:
                _show_row(screen, holder.bytes, (holder.name, ""), origin(holder))
    for model in verdicts.values():
        _show_model(screen, model, None)
    if rest := others[MOST_PROCESSES:]:
        sizes = [holder.bytes for holder in rest if holder.bytes is not None]
        _show_row(screen, sum(sizes) if len(sizes) == len(rest) else None, (f"{len(rest)} more", "dim"), "")
    for name, size in unowned_parts(gpu):
        _show_row(screen, size, (name, "dim"), "")


def _show_model(screen: Screen, model: Verdict, holder: Holder | None) -> None:
    _show_row(screen, model.bytes, (model.name, "bold"), origin(holder) if holder else model.server)
    if (model.on_cpu and model.on_cpu != model.bytes) or model.spilled:
        why = ", for want of room when it loaded; `vrammon doctor` has the remedy" * model.spilled
        part = size_text(model.on_cpu) if model.on_cpu else "a part"  # llama.cpp does not say how much.
        words = f"{'spilled: ' * model.spilled}{part} is on the CPU{why}"
        screen.paragraph(words, SIZE_WIDTH + 2, "red" if model.spilled else "dim")
    fate = "next to be evicted; for now, " if model.next else "" if model.state in ("leaving", "stopped") else "stays: "
    screen.paragraph(fate + model.reason, SIZE_WIDTH + 2, "dim")


def _show_row(screen: Screen, size: int | None, name: Piece, details: str) -> None:
    screen.line(f"{size_text(size):>{SIZE_WIDTH}}  ", name, (f"  {details}" if details else "", "dim"))
