"""Starts the user's command, so that its signals, terminal and exit status are as if vrammon were not there."""

import errno
import os
import pty
import resource
import select
import shutil
import signal
import subprocess
import termios
import threading
import tty
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

STDOUT, STDERR = 1, 2
RELAYED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
EXIT_POLL_S = 0.2
MAX_READS_AFTER_EXIT = 64  # a worker that outlives the command may go on printing


def check_runnable(program: str) -> None:
    """Raises what exec would, but before anything has been evicted for it."""
    if not shutil.which(program):
        exists = os.path.exists(program) if "/" in program else shutil.which(program, os.F_OK)
        number = errno.EACCES if exists else errno.ENOENT
        raise OSError(number, os.strerror(number))


def become(argv: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], list(argv), environment)


def relay(
    argv: Sequence[str],
    environment: Mapping[str, str],
    on_start: Callable[[int], None],
    on_output: Callable[[int, bytes], None],
) -> int:
    """Run it with its output passing through here. Returns its status, negative for a signal."""
    outputs: dict[int, int] = {}
    child_ends: list[int] = []
    for stream in (STDOUT, STDERR):
        if stream == STDERR and os.path.sameopenfile(STDOUT, STDERR):  # one channel keeps the two in order
            child_ends.append(child_ends[0])
            break
        ours, theirs = _terminal_like(stream) if os.isatty(stream) else os.pipe()
        outputs[ours] = stream
        child_ends.append(theirs)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*RELAYED, signal.SIGWINCH})
    child = subprocess.Popen(
        argv,
        env=environment,
        stdout=child_ends[0],
        stderr=child_ends[1],
        close_fds=False,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
    )
    for end in set(child_ends):
        os.close(end)
    on_start(child.pid)
    threading.Thread(target=_relay_signals, args=(child, dict(outputs)), daemon=True).start()
    _copy(child, outputs, on_output)
    return child.wait()


def exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    raise SystemExit(status if status >= 0 else 128 - status)


def _terminal_like(stream: int) -> tuple[int, int]:
    ours, theirs = pty.openpty()
    tty.setraw(theirs)  # the real terminal does the line endings
    termios.tcsetwinsize(ours, termios.tcgetwinsize(stream))
    return ours, theirs


def _relay_signals(child: subprocess.Popen[bytes], outputs: Mapping[int, int]) -> None:
    while True:
        received = signal.sigwaitinfo({*RELAYED, signal.SIGWINCH})
        if received.si_signo == signal.SIGWINCH:
            for ours, stream in outputs.items():
                with suppress(termios.error):
                    termios.tcsetwinsize(ours, termios.tcgetwinsize(stream))
        # The terminal's Ctrl-C has no sender, and reaches the whole process group by itself.
        elif received.si_pid or received.si_signo not in (signal.SIGINT, signal.SIGQUIT):
            child.send_signal(received.si_signo)


def _copy(child: subprocess.Popen[bytes], outputs: dict[int, int], on_output: Callable[[int, bytes], None]) -> None:
    reads_left = MAX_READS_AFTER_EXIT
    while outputs and reads_left:
        ended = child.poll() is not None
        ready = select.select(list(outputs), [], [], 0 if ended else EXIT_POLL_S)[0]
        if ended and not ready:
            return
        reads_left -= ended
        for ours in ready:
            try:
                chunk = rest = os.read(ours, 65536)  # a terminal gives EIO at its end
                on_output(outputs[ours], chunk)
                while rest:
                    select.select([], [outputs[ours]], [])
                    rest = rest[os.write(outputs[ours], rest) :]
            except OSError:
                chunk = b""  # if our reader has gone, closing tells the command so
            if not chunk:
                os.close(ours)
                del outputs[ours]
