"""One frame of `top`. Every GPU has a line; the rest share what is left of the screen."""

import textwrap
from collections.abc import Sequence

from rich.text import Text

from vrammon.cli.activity_view import latest_events, loading_text, notices, wait_text
from vrammon.cli.event_view import COLOURS, headline, local_time
from vrammon.cli.screen import Piece, fitted, styled
from vrammon.cli.status_view import device_text, level_text, origin, unowned_parts
from vrammon.control.messages import Done
from vrammon.values.reports import Event, Gpu, Records, Status, Verdict, Waiter
from vrammon.values.text import printable, size_text

BLOCKS, ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
FIGURES_WIDTH = 34  # all of a GPU's line but its label, its name and its trend
SHORTEST_TREND, LONGEST_TREND = 8, 60
SHORTEST_NAME, LONGEST_NAME = 4, 26

Line = list[Piece]
Labels = dict[str, str]  # by GPU id, and all of one width


def frame(overview: Done, notice: str, width: int, height: int, is_ascii: bool) -> Text:
    status = overview.status or Status(gpus=())
    labels = _labels(status)
    gpus = _gpu_lines(overview, status, labels, width, ASCII_BLOCKS if is_ascii else BLOCKS)
    records = Records(overview.receipts, overview.events, overview.loads)
    warnings = [notice] * bool(notice) + notices(status) + ["No GPU found; `vrammon doctor` says why."] * (not gpus)
    warnings += [f"{labels[gpu.id].strip()}: {gpu.cause}. {gpu.remedy}" for gpu in status.gpus if gpu.remedy]
    sections: dict[str, list[Line]] = {
        "": [[(row, "yellow")] for words in warnings for row in textwrap.wrap(printable(words), width)],
        "Waiting": _waiters(status, labels),
        "Under way": _loading(status, labels),
        "Holders": _holders(status, labels),
        "Stopped": _stopped(status, labels),
        "Loads": [_event_line(load) for load in reversed(records.loads)],
        "Events": [_event_line(event) for event in latest_events(records)],
    }
    lines = [*_cut(gpus, height - 1), *_shared(sections, height - 1 - len(gpus))]
    clock = local_time(status.time, "  %H:%M:%S")
    title = fitted(width, is_ascii, ("vrammon", "bold"), clock, right=("q leaves", "dim"))
    return Text("\n", no_wrap=True).join([title, *(fitted(width, is_ascii, *line) for line in lines)][:height])


def _labels(status: Status) -> Labels:
    """Its devices' numbers, which each vendor counts from 0; or its address, where it has none."""
    has_two_vendors = len({gpu.vendor for gpu in status.gpus}) > 1
    labels = {
        gpu.id: f"{gpu.vendor} " * has_two_vendors + device_text(gpu).partition(" ")[2] if gpu.ordinals else gpu.id[5:]
        for gpu in status.gpus
    }
    width = max(map(len, labels.values()), default=0)
    return {gpu: label.rjust(max(2, width)) for gpu, label in labels.items()}


def _gpu_lines(overview: Done, status: Status, labels: Labels, width: int, blocks: str) -> list[Line]:
    spare = width - FIGURES_WIDTH - max(map(len, labels.values()), default=0)
    longest_name = max((len(gpu.name) for gpu in status.gpus), default=0)
    name_width = max(SHORTEST_NAME, min(longest_name, LONGEST_NAME, spare - SHORTEST_TREND))
    trend_width = max(0, min(LONGEST_TREND, spare - name_width))
    return [
        _gpu_line(gpu, labels[gpu.id], name_width, _trend(overview.trends.get(gpu.id, []), trend_width, blocks))
        for gpu in status.gpus
    ]


def _gpu_line(gpu: Gpu, label: str, name_width: int, trend: str) -> Line:
    name = styled(gpu.name.removeprefix("NVIDIA ").removeprefix("AMD ") if len(gpu.name) > name_width else gpu.name)
    name.truncate(name_width, overflow="crop", pad=True)
    figures = "unknown" if gpu.pressure is None else f"{gpu.pressure:>4.0%} {size_text(gpu.available):>9} free"
    colour, level = COLOURS[gpu.level], level_text(gpu).replace(", contended", "!")
    return [f"{label} ", (name.plain, "bold"), (f" {trend}", colour), f" {figures:>19} ", (level, colour)]


def _trend(points: list[tuple[float, float | None]], width: int, blocks: str) -> str:
    pressures = [pressure for _, pressure in points][-width:] if width else []
    steps = (" " if each is None else blocks[min(len(blocks) - 1, int(each * len(blocks)))] for each in pressures)
    return "".join(steps).rjust(width)


def _waiters(status: Status, labels: Labels) -> list[Line]:
    """Oldest first. One that would take any of eight GPUs has one line."""
    places: dict[Waiter, str] = {}
    for gpu in status.gpus:
        for waiter in gpu.waiting:
            places[waiter] = "*".rjust(len(labels[gpu.id])) if waiter in places else labels[gpu.id]
    return [
        _row(places[waiter], waiter.bytes, waiter.who, wait_text(waiter), waiter.reason)
        for waiter in sorted(places, key=lambda waiter: waiter.since)
    ]


def _loading(status: Status, labels: Labels) -> list[Line]:
    return [_row(_label_of(load.gpus, labels), load.bytes, load.model, loading_text(load)) for load in status.loading]


def _stopped(status: Status, labels: Labels) -> list[Line]:
    stopped = (model for model in status.unplaced if model.state == "stopped")
    return [_row(_label_of((), labels), model.bytes, model.name, model.reason) for model in stopped]


def _label_of(gpus: Sequence[str], labels: Labels) -> str:
    """Returns the GPU's label, `*` for several GPUs, or a blank for none."""
    if len(gpus) == 1 and gpus[0] in labels:
        return labels[gpus[0]]
    return ("*" if gpus else "").rjust(max(map(len, labels.values()), default=0))


def _event_line(event: Event) -> Line:
    words, colour = headline(event)
    # The message of a short receipt ends in its figures, which a narrow screen would cut off.
    lead = f"{words}: " if event.short else ""
    return [(local_time(event.time, "%H:%M:%S "), "dim"), (lead + event.message, colour)]


def _holders(status: Status, labels: Labels) -> list[Line]:
    """The largest first."""
    rows: list[tuple[str, int | None, str, str, str]] = []
    for gpu in status.gpus:
        label, fates = labels[gpu.id], {(model.server, model.name): _fate(model) for model in gpu.models}
        for each in gpu.holders:
            rows.append((label, each.bytes, each.name, origin(each), fates.get((each.server or "", each.name), "")))
        rows += [
            (label, size, name, "", "") for name, size in (*unowned_parts(gpu), ("reserved", gpu.reserved)) if size
        ]
    return [_row(*row) for row in sorted(rows, key=lambda row: -(row[1] or 0))]


def _fate(model: Verdict) -> str:
    return "spilled; " * model.spilled + ("next to be evicted" if model.next else model.reason)


def _row(label: str, size: int | None, name: str, *details: str) -> Line:
    return [f"{label} {size_text(size):>9}  {name}", (f"  {'; '.join(filter(None, details))}", "dim")]


def _cut(lines: list[Line], most: int) -> list[Line]:
    if len(lines) <= most:
        return lines
    kept = lines[: max(0, most - 1)]
    return [*kept, [(f"   and {len(lines) - len(kept)} more", "dim")]]


def _shared(sections: dict[str, list[Line]], height: int) -> list[Line]:
    """A line to each in turn, until the screen is full."""
    shown = {title: 0 for title, lines in sections.items() if lines}
    left = height - sum(map(bool, shown))
    while left > 0 and (hungry := [title for title in shown if shown[title] < len(sections[title])]):
        for title in hungry[:left]:
            shown[title], left = shown[title] + 1, left - 1
    lines: list[Line] = []
    for title, count in shown.items():
        more = len(sections[title]) - count if title not in ("Loads", "Events") else 0
        lines += [[(title, "bold underline"), (f"  and {more} more" * bool(more), "dim")]] * bool(title and count)
        lines += sections[title][:count]
    return lines
