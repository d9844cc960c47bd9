"""Whether a daemon is running already. A second would evict for the same shortage."""

from itertools import pairwise
from typing import NamedTuple

from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import AskOverview, Greeting
from vrammon.machine.files import Files
from vrammon.machine.identity import Identities
from vrammon.settings import Settings

WORDS_UP_TO_RUN = 5  # as in `python -I -m vrammon run`


class Running(NamedTuple):
    why: str  # ends the sentence "a daemon is running already, and"
    configs: tuple[str, ...] = ()  # that a reload from here would have it read


def running_daemon(files: Files, settings: Settings) -> Running | None:
    greetings: list[Greeting] = []
    try:
        done = ask_daemon(settings, AskOverview(files.root), on_greeting=greetings.append)
    except DaemonError as error:
        return Running(f"cannot be used from here: {error}")
    if done:
        return Running(f"reads {greetings[-1].configs[-1]}", greetings[-1].configs)
    if greetings:
        return Running(f"watches {greetings[-1].root}")
    for pid, argv in Identities(files).command_lines():  # another user's has a socket that is not looked for here
        if ("vrammon", "run") in pairwise(word.rpartition("/")[2] for word in argv[:WORDS_UP_TO_RUN]):
            return Running(f"its socket is not this user's (pid {pid})")
    return None
