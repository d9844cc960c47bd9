"""Statuses and receipts, for a terminal."""

from contextlib import suppress
from datetime import datetime

from vrammon.cli.screen import Piece, Screen
from vrammon.values.hardware import Pool
from vrammon.values.reports import Event, Gpu, Holder, Status, Verdict
from vrammon.values.text import LIMITS, MIB, size_text

COLOURS = {"ok": "green", "warning": "yellow", "critical": "red", "emergency": "magenta", "unknown": "dim"}
MOST_PROCESSES = 5
NOTABLE_BYTES = 64 * MIB
SIZE_WIDTH = 11


def show_status(screen: Screen, status: Status) -> None:
    if not status.gpus:
        screen.paragraph("No GPU found. `vrammon doctor` says why, and `vrammon demo` shows a simulated one.", 0)
    for place, gpu in enumerate(status.gpus):
        if place:
            screen.line()
        show_gpu(screen, gpu, simulated=status.simulated)
    if status.unplaced:
        screen.line()
        screen.line(("Other models", "bold"))
        for model in status.unplaced:
            _show_model(screen, model, None)
    notices = [f"Server {server.name} is down: {server.cause}." for server in status.servers if server.up is False]
    if status.dry_run:
        notices.append("This is a dry run: evictions are reported, but nothing is unloaded.")
    if status.gpus and not status.servers and status.daemon:
        notices.append("No servers are configured, so vrammon only watches.")
    if notices:
        screen.line()
    for notice in notices:
        screen.paragraph(notice, 0)


def show_gpu(screen: Screen, gpu: Gpu, *, simulated: bool = False) -> None:
    level = gpu.level if gpu.state == "active" else gpu.state
    ordinals = gpu.ordinals or ()
    device = f"devices {ordinals[0]}-{ordinals[-1]}" if len(ordinals) > 1 else ordinals and f"device {ordinals[0]}"
    name, verdict = gpu.name + " (simulated)" * simulated, level + ", contended" * bool(gpu.contended)
    facts = [f"  {fact}" for fact in (gpu.id, device, gpu.gfx, gpu.unified and "unified") if fact]
    while facts[1:] and len("".join([name, *facts, " ", verdict])) > screen.width:
        facts.pop()
    screen.line((name, "bold"), ("".join(facts), "dim"), right=(verdict, f"bold {COLOURS[gpu.level]}"))
    if gpu.pressure is None:
        screen.paragraph(f"Its memory is unknown: {gpu.cause}.", 2)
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
            pools = f"carve-out {_pool(gpu.vram)}, GTT {_pool(gpu.gtt)}, combined {gpu.combined:.0%}"
            screen.line((f"  {pools}", "dim"))
    _show_holders(screen, gpu)


def show_receipt(screen: Screen, receipt: Event) -> None:
    when = receipt.time
    with suppress(ValueError):
        when = f"{datetime.fromisoformat(when).astimezone():%Y-%m-%d %H:%M:%S}"
    freed, expected = size_text(receipt.freed_bytes), size_text(receipt.expected_bytes)
    outcome = {
        "freed": (f"freed {freed}", "green"),
        "no_effect": ("effect unknown" if receipt.freed_bytes is None else "freed nothing", "yellow"),
        "dry_run": ("dry run", "dim"),
    }.get(receipt.outcome or "", ("failed", "red"))
    screen.line(when, (f"  {receipt.gpu}  {receipt.server}", "dim"), right=outcome)
    screen.paragraph(
        f"{receipt.model} ({expected} expected)" if receipt.expected_bytes else f"{receipt.model}", 2, "bold"
    )
    screen.paragraph(receipt.reason or "", 2)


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
                _show_row(screen, holder.bytes, (holder.name, ""), _origin(holder))
    for model in verdicts.values():
        _show_model(screen, model, None)
    if rest := others[MOST_PROCESSES:]:
        _show_row(screen, sum(holder.bytes or 0 for holder in rest), (f"{len(rest)} more", "dim"), "")
    if (gpu.unowned or 0) >= NOTABLE_BYTES:
        _show_row(screen, gpu.unowned, ("no known process", "dim"), "")


def _show_model(screen: Screen, model: Verdict, holder: Holder | None) -> None:
    _show_row(screen, model.bytes, (model.name, "bold"), _origin(holder) if holder else model.server)
    fate = f"next to go; for now, {model.reason}" if model.next else f"stays: {model.reason}"
    screen.paragraph(fate, SIZE_WIDTH + 2, "yellow" if model.next else "dim")


def _show_row(screen: Screen, size: int | None, name: Piece, origin: str) -> None:
    screen.line(f"{size_text(size):>{SIZE_WIDTH}}  ", name, (f"  {origin}" if origin else "", "dim"))


def _origin(holder: Holder) -> str:
    container = holder.container and f"container {holder.container}"
    return ", ".join(filter(None, (holder.server, f"pid {holder.pid}" if holder.pid else None, holder.unit, container)))
