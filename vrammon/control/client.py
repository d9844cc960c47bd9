"""Finds the daemon, and asks it."""

import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from vrammon.control.messages import Ask, AskRemoval, AskRoom, Done, Greeting, Progress, Refused, Reply
from vrammon.settings import Settings
from vrammon.settings.places import sockets_to_try

PATIENCE_S = 5.0
STATUS_PATIENCE_S = 15.0  # it may be waiting for its first scan


class DaemonError(Exception):
    """There is a daemon, but it cannot be used."""

    consequence = "Nothing was done"

    @property
    def sentence(self) -> str:
        return f"{self.consequence}: {self}."


class DaemonStopped(DaemonError):
    consequence = "It did not finish"


def ask_daemon(
    settings: Settings,
    ask: Ask,
    progress: Callable[[str], None] = lambda _: None,
    on_greeting: Callable[[Greeting], None] = lambda _: None,
) -> Done | None:
    """None if no daemon watches the same root. Any daemon greets."""
    refused: DaemonError | None = None
    for path in sockets_to_try(settings):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE_S)
            try:
                connection.connect(str(path))
            except PermissionError:
                refused = DaemonError(
                    f"{path} is open only to the vrammon group; "
                    "join it with `sudo usermod -aG vrammon $USER`, and log in again"
                )
                continue
            except (BlockingIOError, TimeoutError):
                raise DaemonError(f"the daemon at {path} does not answer") from None
            except OSError:
                continue
            if done := _converse(connection, path, ask, progress, on_greeting):
                return done
    if refused:
        raise refused
    return None


def _converse(
    connection: socket.socket,
    path: Path,
    ask: Ask,
    progress: Callable[[str], None],
    on_greeting: Callable[[Greeting], None],
) -> Done | None:
    decoder = msgspec.json.Decoder(Reply)
    try:
        connection.sendall(msgspec.json.encode(ask) + b"\n")
        with connection.makefile("rb") as lines:
            for line in lines:
                match decoder.decode(line):
                    case Greeting() as greeting:
                        on_greeting(greeting)
                        if greeting.root != ask.root:
                            return None
                        # A demand has a deadline of its own.
                        connection.settimeout(None if isinstance(ask, AskRoom | AskRemoval) else STATUS_PATIENCE_S)
                    case Progress(text=text):
                        progress(text)
                    case Refused(reason=reason):
                        raise DaemonError(f"the daemon at {path} refused: {reason}")
                    case Done() as done:
                        return done
    except TimeoutError:
        raise DaemonError(f"the daemon at {path} does not answer") from None
    except msgspec.DecodeError:
        raise DaemonError(f"the daemon at {path} is of another version; restart it") from None
    except OSError:
        pass
    raise DaemonStopped(f"the daemon at {path} stopped before it answered")
