"""Whether a daemon is running already. A second would evict for the same shortage."""

from typing import NamedTuple

from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import AskStatus, Greeting
from vrammon.machine.files import Files
from vrammon.machine.identity import Identities
from vrammon.settings import Settings


class Running(NamedTuple):
    config: str | None = None  # the file that it reads
    problem: str | None = None  # why it cannot be asked to reload


def running_daemon(files: Files, settings: Settings) -> Running | None:
    greetings: list[Greeting] = []
    try:
        done = ask_daemon(settings, AskStatus(files.root), on_greeting=greetings.append)
    except DaemonError as error:
        return Running(problem=str(error))
    if greetings:
        return Running(greetings[-1].config, None if done else f"it watches {greetings[-1].root}")
    for pid, argv in Identities(files).command_lines():  # another user's has a socket that is not looked for here
        names = [word.rpartition("/")[2] for word in argv[:5]]
        if "vrammon" in names[:-1] and names[names.index("vrammon") + 1] == "run":
            return Running(problem=f"its socket is not one of this user's (pid {pid})")
    return None
