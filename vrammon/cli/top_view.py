"""One frame of `top`. Every GPU has a line; the rest share what is left of the screen."""

from rich.text import Text

from vrammon.cli.event_view import COLOURS, headline, local_time
from vrammon.cli.screen import Piece, fitted, styled
from vrammon.cli.status_view import device_text, level_text, notices, origin, waiter_text
from vrammon.control.messages import Done
from vrammon.values.reports import Gpu, Status
from vrammon.values.text import size_text

BLOCKS, ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
FIGURES_WIDTH = 43  # all of a GPU's line but its name and its trend
SHORTEST_TREND, LONGEST_TREND, LONGEST_NAME = 8, 60, 26

Line = list[Piece]


def frame(overview: Done, notice: str, width: int, height: int, is_ascii: bool) -> Text:
    status = overview.status or Status(gpus=())
    name_width = max(
        1,
        min(
            LONGEST_NAME, width - FIGURES_WIDTH - SHORTEST_TREND, max((len(gpu.name) for gpu in status.gpus), default=0)
        ),
    )
    trend_width = max(0, min(LONGEST_TREND, width - FIGURES_WIDTH - name_width))
    blocks = ASCII_BLOCKS if is_ascii else BLOCKS
    gpus = [
        _gpu_line(gpu, name_width, _trend(overview.trends.get(gpu.id, []), trend_width, blocks)) for gpu in status.gpus
    ]
    events = sorted((*overview.receipts, *overview.events), key=lambda event: event.time, reverse=True)
    warnings = [notice] * bool(notice) + notices(status) + ["No GPU found; `vrammon doctor` says why."] * (not gpus)
    sections: dict[str, list[Line]] = {
        "": [[(words, "yellow")] for words in warnings],
        "Waiting": [[f"{_label(gpu)} ", waiter_text(each)] for gpu in status.gpus for each in gpu.waiting],
        "Holders": _holders(status),
        "Events": [[(local_time(each.time, "%H:%M:%S "), "dim"), (each.message, headline(each)[1])] for each in events],
    }
    lines = [*_cut(gpus, height - 1), *_shared(sections, height - 1 - len(gpus))]
    title = fitted(
        width, is_ascii, ("vrammon", "bold"), f"  {local_time(status.time, '%H:%M:%S')}", right=("q leaves", "dim")
    )
    return Text("\n", no_wrap=True).join([title, *(fitted(width, is_ascii, *line) for line in lines)][:height])


def _label(gpu: Gpu) -> str:
    return f"{device_text(gpu).partition(' ')[2] or '-':>3}"


def _gpu_line(gpu: Gpu, name_width: int, trend: str) -> Line:
    name = styled(gpu.name.removeprefix("NVIDIA ").removeprefix("AMD ") if len(gpu.name) > name_width else gpu.name)
    name.truncate(name_width, overflow="crop", pad=True)
    figures = "unknown" if gpu.pressure is None else f"{gpu.pressure:>4.0%} {size_text(gpu.available):>9} free"
    colour = COLOURS[gpu.level]
    return [
        f"{_label(gpu)} ",
        (name.plain, "bold"),
        (f" {trend}", colour),
        f" {figures:>19} ",
        (level_text(gpu).replace(", contended", "!"), colour),
    ]


def _trend(points: list[tuple[float, float | None]], width: int, blocks: str) -> str:
    pressures = [pressure for _, pressure in points][-width:] if width else []
    return "".join(
        " " if each is None else blocks[min(len(blocks) - 1, int(each * len(blocks)))] for each in pressures
    ).rjust(width)


def _holders(status: Status) -> list[Line]:
    rows: list[tuple[int, Line]] = []
    for gpu in status.gpus:
        fates = {(model.server, model.name): "next to go" if model.next else model.reason for model in gpu.models}
        for holder in gpu.holders:
            details = "; ".join(filter(None, (origin(holder), fates.get((holder.server or "", holder.name)))))
            rows.append(
                (
                    holder.bytes or 0,
                    [f"{_label(gpu)} {size_text(holder.bytes):>9}  {holder.name}", (f"  {details}", "dim")],
                )
            )
        if gpu.reserved:
            rows.append((gpu.reserved, [f"{_label(gpu)} {size_text(gpu.reserved):>9}  ", ("reserved", "cyan")]))
    return [line for _, line in sorted(rows, key=lambda row: -row[0])]


def _cut(lines: list[Line], most: int) -> list[Line]:
    return (
        lines
        if len(lines) <= most
        else [*lines[: max(0, most - 1)], [(f"    and {len(lines) - most + 1} more", "dim")]]
    )


def _shared(sections: dict[str, list[Line]], height: int) -> list[Line]:
    """A line to each in turn, until the screen is full."""
    shown = {title: 0 for title, lines in sections.items() if lines}
    left = height - sum(map(bool, shown))
    while left > 0 and (hungry := [title for title in shown if shown[title] < len(sections[title])]):
        for title in hungry[:left]:
            shown[title], left = shown[title] + 1, left - 1
    lines: list[Line] = []
    for title, count in shown.items():
        more = len(sections[title]) - count if title != "Events" else 0
        lines += [[(title, "bold underline"), (f"  and {more} more" * bool(more), "dim")]] * bool(title and count)
        lines += sections[title][:count]
    return lines
