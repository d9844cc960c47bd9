from datetime import datetime

import click

from vrammon.cli.common import NO, Here, Typed, fail, json_option, print_json, remark, works_here
from vrammon.launch import asking
from vrammon.settings.moments import moment
from vrammon.values.reports import timestamp


@click.command("history")
@click.option("--since", type=Typed("when", moment), help="Such as 3am, 2h, yesterday or 2026-03-14.")
@click.option("--all", "everything", is_flag=True, help="Add changes of level and the other events.")
@json_option
@works_here(snapshots=True)
def command(here: Here, since: datetime | None, everything: bool, as_json: bool) -> None:
    """Show past evictions with their receipts."""
    try:
        kept = asking.history(here.files, here.settings, remark) if here.files.is_live else ([], [])
    except OSError as error:
        fail(NO, f"Cannot read the history: {error.filename}: {error.strerror}")
    earliest = timestamp(max(0, since.timestamp())) if since else ""
    receipts, events = ([event for event in each if event.time >= earliest] for each in kept)
    story = sorted(events + receipts, key=lambda event: event.time) if everything else receipts
    if as_json:
        print_json({"receipts": receipts} | ({"events": events} if everything else {}))
    elif not story:
        click.echo(
            f"No {'events' if everything else 'evictions'} {f'since {since:%Y-%m-%d %H:%M}' if since else 'so far'}."
        )
    else:
        from vrammon.cli.event_view import show_event
        from vrammon.cli.screen import Screen

        screen = Screen()
        for event in story:
            show_event(screen, event)
