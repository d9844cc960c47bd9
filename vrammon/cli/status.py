import click

from vrammon.cli.common import Here, json_option, print_json, remark, works_here
from vrammon.launch import asking


@click.command("status")
@json_option
@works_here(snapshots=True)
def command(here: Here, as_json: bool) -> None:
    """Show each GPU's memory and holders. This includes which model would be evicted next."""
    obstacles: list[str] = []
    status, records = asking.status_and_records(here.files, here.settings, obstacles.append)
    for obstacle in obstacles:
        remark(obstacle)
    if as_json:
        print_json(status)
    else:
        from vrammon.cli.screen import Screen
        from vrammon.cli.status_view import show_recent, show_status

        screen = Screen()
        show_status(screen, status)
        show_recent(screen, records)
        if status.gpus and not (status.daemon or obstacles) and here.files.is_live:
            remark("No daemon is watching this machine, so this is one reading, and nothing is evicted.")
