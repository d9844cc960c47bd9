"""The command line. Each command is one file, which is imported only when it runs."""

import atexit
import errno
import gc
import sys
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import click

from vrammon.values.version import VERSION

COMMANDS = (
    *("setup", "status", "top", "history", "models", "doctor"),
    *("load", "unload", "pause", "resume", "pin", "unpin"),
    *("count", "pick", "make-room", "exec"),
    *("run", "check-config", "snapshot", "demo"),
)
RARELY = 100_000


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # A short command is mostly imports, which leave no garbage, and looking for some is a quarter of its time.
        gc.set_threshold(RARELY)
        atexit.register(gc.freeze)
        command: click.Command = import_module(f"vrammon.cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            with suppress(OSError):
                sys.stdout.close()  # else Python tries what is left again as it exits
            raise click.ClickException(f"Cannot write: {error.strerror}") from None


@click.group("vrammon", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="vrammon", message="%(prog)s %(version)s")
def main() -> None:
    """Watch GPU memory, evict idle models before it runs out, and make room for each load."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
