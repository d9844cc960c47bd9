"""Runs a program to its end or its deadline. No shell is involved."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Literal, NamedTuple

from vrammon.plumbing.environment import child_options
from vrammon.plumbing.errors import CallError, CallTimeout

KEPT_OUTPUT_BYTES = 2**20
GROUP_POLL_S = 0.05
REAP_S = 1.0  # a process stuck in the kernel outlives SIGKILL


class Finished(NamedTuple):
    status: int
    output: str

    def failure(self) -> str:
        last_line = self.output.strip().rpartition("\n")[2][-200:]
        return f"exited with status {self.status}" + (f": {last_line}" if last_line else "")


class _Child(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = bytearray()
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self.output += data
        del self.output[:-KEPT_OUTPUT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


def signal_group(leader: int, number: int) -> bool:
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


async def run(
    argv: Sequence[str],
    timeout_s: float,
    *,
    capture: Literal["stdout", "stderr"] | None = "stderr",
    stdin: bytes | None = None,
    variables: Mapping[str, str] | None = None,
    spare_offspring: bool = False,
) -> Finished:
    """What the program leaves running is killed at the deadline, unless it is to be spared."""
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            _Child,
            *argv,
            stdin=DEVNULL if stdin is None else PIPE,
            stdout=PIPE if capture == "stdout" else DEVNULL,
            stderr=PIPE if capture == "stderr" else DEVNULL,
            **child_options(variables),
        )
    except OSError as error:
        raise CallError(f"cannot start {argv[0]}: {error.strerror}") from None
    leader, ended = transport.get_pid(), False
    try:
        if isinstance(pipe := transport.get_pipe_transport(0), asyncio.WriteTransport):
            pipe.write(stdin or b"")
            pipe.write_eof()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await child.exited.wait()
                while not spare_offspring and signal_group(leader, 0):
                    await asyncio.sleep(GROUP_POLL_S)
                ended = True
                await child.drained.wait()
        status = transport.get_returncode()
    finally:
        if not ended:
            signal_group(leader, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.exited.wait(), REAP_S)
        transport.close()
    if status is None:
        raise CallTimeout(f"{argv[0]} did not finish in {timeout_s:g} s")
    return Finished(status, child.output.decode(errors="replace"))
