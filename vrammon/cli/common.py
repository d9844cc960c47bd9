"""The options that every command takes, and how commands answer and fail."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, get_args

import click
import msgspec

from vrammon.machine.files import Files
from vrammon.settings import ConfigError, Settings, places
from vrammon.values.hardware import Vendor
from vrammon.values.text import printable

NO, WRONG_CALL = 1, 2

Callback = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_option = click.option(
    "--config",
    metavar="FILE",
    help="The configuration. Default: $VRAMMON_CONFIG, else vrammon/vrammon.yaml in ~/.config or /etc.",
)
root_option = click.option(
    "--root", metavar="DIR", type=click.Path(exists=True, file_okay=False), help="Read DIR/sys, DIR/proc and DIR/dev."
)
vendor_option = click.option("--vendor", type=click.Choice(get_args(Vendor), case_sensitive=False))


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


def _name(text: str) -> str:
    if not 0 < len(text.strip()) <= 1000:
        raise ValueError("a name has 1 to 1000 characters")
    return text.encode(errors="replace").decode()


NAME = Typed("name", _name)


def remark(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line), err=True)


def fail(exit_code: int, *lines: str) -> NoReturn:
    remark(*lines)
    raise Failure(exit_code)


def print_json(value: object) -> None:
    import json

    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))  # escapes every control character


def works_here(*, snapshots: bool = False, strict: bool = False) -> Callable[[Callback], Callback]:
    """Adds --config and --root, and --snapshot if the command changes nothing. The callback gets a `Here`.

    A `strict` command does not go on with the defaults where it may not read the daemon's configuration.
    """

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def with_here(config: str | None, root: str | None, snapshot: str | None = None, **options: Any) -> None:
            if root and snapshot:
                fail(WRONG_CALL, "Give --root or --snapshot, not both.")
            try:
                settings = places.load_settings(config, None if strict else remark)
            except ConfigError as error:
                fail(WRONG_CALL, str(error))
            callback(Here(_replay(snapshot) if snapshot else Files(root or "/"), settings, config), **options)

        if snapshots:
            click.option("--snapshot", metavar="FILE", help="Read a file from `vrammon snapshot`, not this machine.")(
                with_here
            )
        return config_option(root_option(with_here))

    return decorate


def _replay(path: str) -> Files:
    from vrammon.machine.snapshot import Replay

    try:
        return Replay(path)
    except ValueError as error:
        fail(WRONG_CALL, str(error))
