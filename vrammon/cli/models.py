from collections.abc import Sequence

import click

from vrammon.cli.by_hand import report
from vrammon.cli.common import NAME, NO, WRONG_CALL, Here, fail, json_option, print_json, remark, works_here
from vrammon.launch import recalling
from vrammon.values.launches import Answer
from vrammon.values.reports import KnownModel
from vrammon.values.text import printable, size_text

HEADINGS = ("Model", "Server", "State", "Needs", "Source", "Loads in")


@click.command("models")
@click.option("--forget", type=NAME, help="Forget the sizes that were learnt of this model or server.")
@json_option
@works_here()
def command(here: Here, forget: str | None, as_json: bool) -> None:
    """Show every known model, and how much memory it needs."""
    if forget and as_json:
        fail(WRONG_CALL, "Give --forget or --json, not both.")
    if forget:
        _forget(here, forget)
        return
    models = recalling.models(here.files, here.settings, remark)
    if as_json:
        print_json({"models": models})
    elif models:
        _show(models)
    else:
        click.echo("No model is known yet. A model is listed once it has been loaded.")


def _forget(here: Here, name: str) -> None:
    def ask() -> Answer:
        try:
            return recalling.forget(here.files, here.settings, name)
        except OSError as error:
            fail(NO, f"Nothing was forgotten: {error.filename}: {error.strerror}")

    report(ask)


def _show(models: Sequence[KnownModel]) -> None:
    from rich.cells import cell_len, set_cell_size

    rows = [HEADINGS, *map(_row, models)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:  # Nothing is cut, since a name is there to be copied.
        click.echo("  ".join(map(set_cell_size, row, widths)).rstrip())


def _row(model: KnownModel) -> tuple[str, ...]:
    source = "" if model.needs is None else model.source
    load_time = "" if model.load_s is None else f"{model.load_s:.1f} s"
    return printable(model.model), printable(model.server), model.state, size_text(model.needs), source, load_time
