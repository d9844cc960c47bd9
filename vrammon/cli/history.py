import click

from vrammon.cli.common import NO, Here, fail, json_option, print_json, remark, works_here
from vrammon.launch import asking


@click.command("history")
@json_option
@works_here(snapshots=True)
def command(here: Here, as_json: bool) -> None:
    """Show past evictions with their receipts."""
    try:
        receipts = asking.history(here.files, here.settings, remark) if here.files.is_live else []
    except OSError as error:
        fail(NO, f"Cannot read the history: {error.filename}: {error.strerror}")
    if as_json:
        print_json({"receipts": receipts})
    elif not receipts:
        click.echo("No evictions so far.")
    else:
        from vrammon.cli.screen import Screen
        from vrammon.cli.status_view import show_receipt

        screen = Screen()
        for receipt in receipts:
            show_receipt(screen, receipt)
