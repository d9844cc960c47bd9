import os
from contextlib import suppress
from typing import Any, NoReturn

import click

from vrammon.cli.choosing import Choice, choose, pick_options
from vrammon.cli.common import Failure, Here, fail, remark, works_here
from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import EngineStarted
from vrammon.launch import advice, running
from vrammon.values.launches import Request

OWN_FAILURE, CANNOT_RUN, NOT_FOUND = 125, 126, 127  # as env's, so that 1 and 2 are always the command's


class _Exec(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            raise SystemExit(OWN_FAILURE) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Failure as failure:
            raise SystemExit(failure.code if failure.code in (CANNOT_RUN, NOT_FOUND) else OWN_FAILURE) from None


@click.command("exec", cls=_Exec, context_settings={"allow_interspersed_args": False})
@pick_options
@works_here()
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    here: Here, vendor: str | None, gpu: str, need: int, count: int, engine: str | None, argv: tuple[str, ...]
) -> None:
    """Pick devices, make room on them, and run COMMAND there."""
    try:
        running.check_runnable(argv[0])
    except OSError as error:
        _cannot_run(argv[0], error)
    choice = choose(here, vendor, gpu, Request(need=need, count=count, evict=True, launch=True, engine=engine))
    remark(*advice.before_launch(choice.grants, engine))
    try:
        if engine:
            _relay_vllm(here, argv, choice)
        running.become(argv, os.environ | choice.masks)
    except OSError as error:
        _cannot_run(argv[0], error)


def _cannot_run(program: str, error: OSError) -> NoReturn:
    fail(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN, f"{program}: {error.strerror}")


def _relay_vllm(here: Here, argv: tuple[str, ...], choice: Choice) -> None:
    output = advice.Output()

    def on_output(stream: int, chunk: bytes) -> None:
        was_starting = not output.started
        output.feed(stream, chunk)
        if was_starting and output.started:
            with suppress(DaemonError):
                ask_daemon(here.settings, EngineStarted(here.files.root))

    # Python buffers what it prints into a pipe, and the output is to arrive as it comes.
    status = running.relay(argv, {"PYTHONUNBUFFERED": "1"} | os.environ | choice.masks, on_output)
    if status and output.failure:
        remark("", *(f"vrammon: {line}" for line in advice.after_failure(output.failure, choice.grants)))
    running.exit_like(status)
