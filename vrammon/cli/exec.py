import os
import signal
from contextlib import suppress
from typing import Any, NoReturn

import click

from vrammon.cli.choosing import choose, needing, pick_options
from vrammon.cli.common import Failure, Here, Typed, fail, remark, works_here
from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import GiveOrder
from vrammon.launch import advice, running
from vrammon.launch.granting import Granted
from vrammon.settings.section import duration_between
from vrammon.values.demands import Amend
from vrammon.values.launches import Request
from vrammon.values.saved import Command
from vrammon.values.text import printable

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
@pick_options(evicts=True)
@click.option(
    "--wait",
    type=Typed("duration", duration_between("0s", "365d")),
    default="0",
    help="Wait in the queue for room for up to this long.",
)
@click.option("--hold", is_flag=True, help="Reserve all of --need for as long as COMMAND runs.")
@works_here()
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    here: Here,
    vendor: str | None,
    gpu: tuple[str, ...],
    need: int | str,
    count: int,
    engine: str | None,
    wait: float,
    hold: bool,
    argv: tuple[str, ...],
) -> None:
    """Pick devices, make room on them, and run COMMAND there."""
    try:
        running.check_runnable(argv[0])
    except OSError as error:
        _cannot_run(argv[0], error)
    if hold and not need:
        fail(OWN_FAILURE, "--hold reserves what --need asks for, so add --need 12GiB or --need all.")
    who = printable(os.path.basename(argv[0]))[:200]
    request = Request(count=count, evict=True, launch=True, hold=hold, wait_s=wait, engine=engine, who=who)
    try:
        choice = choose(here, vendor, gpu, needing(request, need))
    except KeyboardInterrupt:  # as the command would have died of it, so that a shell's loop stops too
        running.exit_like(-signal.SIGINT)
    remark(*advice.before_launch(choice.grants, engine))
    try:
        if engine:
            _relay_vllm(here, argv, choice)
        running.become(argv, os.environ | choice.masks)
    except OSError as error:
        _cannot_run(argv[0], error)


def _cannot_run(program: str, error: OSError) -> NoReturn:
    fail(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN, f"{program}: {error.strerror}")


def _relay_vllm(here: Here, argv: tuple[str, ...], choice: Granted) -> None:
    output = advice.Output()

    def tell_daemon(**news: Any) -> None:
        if choice.reservation:
            with suppress(DaemonError):
                ask_daemon(here.settings, GiveOrder(here.files.root, Amend(choice.reservation, **news)))

    def on_output(stream: int, chunk: bytes) -> None:
        was_starting = not output.started
        output.feed(stream, chunk)
        if was_starting and output.started:
            tell_daemon(engine_started=True)

    # Python buffers what it prints into a pipe, and the output is to arrive as it comes.
    environment = {"PYTHONUNBUFFERED": "1"} | os.environ | choice.masks
    status = running.relay(argv, environment, lambda pid: tell_daemon(child=Command(pid, 0)), on_output)
    if status and output.failure:
        remark("", *(f"vrammon: {line}" for line in advice.after_failure(output.failure, choice.grants)))
    running.exit_like(status)
