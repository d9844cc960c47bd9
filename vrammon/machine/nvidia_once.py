"""One run of nvidia-smi, for commands that ask once."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from vrammon.machine.files import MAX_FILE_BYTES, Printed
from vrammon.plumbing.environment import child_options


def run_nvidia_smi(arguments: Sequence[str], timeout_s: float) -> Printed:
    quiet, deadline, output = subprocess.DEVNULL, time.monotonic() + timeout_s, b""
    try:
        child = subprocess.Popen(
            ["nvidia-smi", *arguments], stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, **child_options()
        )
    except OSError as error:
        return Printed(None, "", f"cannot start nvidia-smi: {error.strerror}")
    assert child.stdout
    try:
        while len(output) < MAX_FILE_BYTES:
            ready = select.select([child.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            if not ready or not (chunk := os.read(child.stdout.fileno(), 65536)):
                break
            output += chunk
        status = child.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return Printed(None, output.decode(errors="replace"), f"nvidia-smi gave no answer in {timeout_s:g} s")
    finally:
        child.stdout.close()
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # stuck in the driver
                child.wait(1)
    return Printed(status, output.decode(errors="replace"))
