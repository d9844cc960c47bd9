"""The options that every command takes, and how commands answer and fail."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import click
import msgspec

from vrammon.machine.files import Files
from vrammon.settings import ConfigError, Settings, places
from vrammon.values.text import printable

NO, WRONG_CALL = 1, 2

Callback = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
vendor_option = click.option("--vendor", type=click.Choice(["amd", "nvidia"], case_sensitive=False))


class Failure(SystemExit):
    """vrammon's own failure, which has been explained on stderr."""


class Here(NamedTuple):
    """The machine and the settings that a command works on."""

    files: Files
    settings: Settings
    config: str | None  # as given


class Typed(click.ParamType[Any]):
    """A value in the form that the configuration takes."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def remark(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line), err=True)


def fail(exit_code: int, *lines: str) -> NoReturn:
    remark(*lines)
    raise Failure(exit_code)


def print_json(value: object) -> None:
    import json

    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))  # escapes every control character


def load_settings(config: str | None) -> Settings:
    path = places.config_file(config)
    return Settings.load(path) if path else Settings()


def works_here(*, snapshots: bool = False) -> Callable[[Callback], Callback]:
    """Adds --config and --root, and --snapshot if the command changes nothing. The callback gets a `Here`."""

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def with_here(config: str | None, root: str | None, snapshot: str | None = None, **options: Any) -> None:
            if root and snapshot:
                fail(WRONG_CALL, "Give --root or --snapshot, not both.")
            try:
                settings = load_settings(config)
            except ConfigError as error:
                fail(WRONG_CALL, str(error))
            callback(Here(_replay(snapshot) if snapshot else Files(root or "/"), settings, config), **options)

        if snapshots:
            click.option("--snapshot", metavar="FILE", help="Read a saved machine.")(with_here)
        folder = click.Path(exists=True, file_okay=False)
        click.option("--root", metavar="DIR", type=folder, help="Read DIR/sys, DIR/proc and DIR/dev.")(with_here)
        where = "The configuration. Default: $VRAMMON_CONFIG, else /etc/vrammon/vrammon.yaml."
        return click.option("--config", metavar="FILE", help=where)(with_here)

    return decorate


def _replay(path: str) -> Files:
    from vrammon.machine.snapshot import Replay

    try:
        return Replay(path)
    except ValueError as error:
        fail(WRONG_CALL, str(error))
