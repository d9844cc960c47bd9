from datetime import datetime

import click

from vrammon.cli.common import NO, WRONG_CALL, Here, Typed, fail, json_option, print_json, remark, works_here
from vrammon.history.summary import summarise
from vrammon.launch import recalling
from vrammon.settings.moments import moment
from vrammon.values.reports import Records, record_fields, timestamp


@click.command("history")
@click.option(
    "--since", type=Typed("when", moment), help="The earliest time, such as 3am, 2h, yesterday or 2026-03-14."
)
@click.option("--all", "everything", is_flag=True, help="Add loads, changes of level and the other events.")
@click.option("--summary", is_flag=True, help="Add up loads, waits, evictions and swaps.")
@json_option
@works_here(snapshots=True)
def command(here: Here, since: datetime | None, everything: bool, summary: bool, as_json: bool) -> None:
    """Show past evictions with their receipts."""
    if everything and summary:
        fail(WRONG_CALL, "Give --all or --summary, not both.")
    try:
        stored = recalling.history(here.files, here.settings, remark) if here.files.is_live else Records()
    except OSError as error:
        fail(NO, f"Cannot read the history: {error.filename}: {error.strerror}")
    earliest = timestamp(max(0, since.timestamp())) if since else None
    if summary:
        _summarise(stored, earliest, as_json=as_json)
        return
    records = stored.since(earliest)
    logs = records._asdict() if everything else {"receipts": records.receipts}
    story = sorted((event for log in logs.values() for event in log), key=lambda event: event.time)
    if as_json:
        print_json({name: [record_fields(event) for event in log] for name, log in logs.items()})
    elif not story:
        period = f"since {since:%Y-%m-%d %H:%M}" if since else "so far"
        click.echo(f"No {'events' if everything else 'evictions'} {period}.")
    else:
        from vrammon.cli.event_view import show_event
        from vrammon.cli.screen import Screen

        screen = Screen()
        for event in story:
            show_event(screen, event)


def _summarise(stored: Records, earliest: str | None, *, as_json: bool) -> None:
    summary = summarise(stored, earliest)
    if as_json:
        print_json(summary)
        return
    from vrammon.cli.screen import Screen
    from vrammon.cli.summary_view import show_summary

    show_summary(Screen(), summary)
