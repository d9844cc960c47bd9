import click

from vrammon.cli.common import NO, Here, fail, remark, works_here


@click.command("snapshot")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@works_here()
def command(here: Here, file: str) -> None:
    """Save this machine's readings for a bug report."""
    from vrammon.doctor.examination import examine
    from vrammon.machine.snapshot import Recorder
    from vrammon.settings import Settings

    recorder = Recorder(here.files.root)
    # With the defaults, so that ignored GPUs are in it and no server is contacted.
    data = recorder.encode(examine(recorder, Settings()).view.processes)
    try:
        with click.open_file(file, "wb") as output:
            output.write(data)
    except OSError as error:
        fail(NO, f"Cannot write {file}: {error.strerror}")
    remark(f"Saved {file}. It names the GPUs' holders and their users, but has no command lines, host names or keys.")
