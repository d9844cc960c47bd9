"""Follows Ollama's runners from one list to the next, for what a single list does not show."""

import math
import time
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct, field

from vrammon.servers.ollama import options
from vrammon.servers.ollama.options import Options
from vrammon.servers.ollama.replies import Entry
from vrammon.values.models import Load

# Seconds after which a request that was examined is taken to have been given up. It may wait, and then load.
EXPECTATION_S = 600.0
MOST_EXPECTED = 16  # The requests that are kept for one model. Clients seldom use more than two sets of options.


class Known(Struct):
    """What has been learnt of a loaded model."""

    shape: object = None  # A change shows a reload, which may fall between two lists.
    loads: int = 0
    expires_at: datetime | None = None
    deadline: float = math.inf  # The same on the monotonic clock, which is the one that Ollama's timer follows.
    requested: Options = field(default_factory=dict)  # The options of the request that loaded it, if a gate saw that.
    names: list[str] | None = None  # This is None until its copies have been looked for.
    names_cause: str | None = None
    pins: tuple[str, ...] = ()  # The patterns that `names` was searched with.

    def held_options(self, entry: Entry) -> Options:
        """Returns the options that the model is known to have, other than those of its Modelfile."""
        if entry.context_length is None:
            return self.requested
        return self.requested | {"num_ctx": entry.context_length}


class Expected(NamedTuple):
    """What a request at the gate is about to ask of a runner."""

    options: Options
    has_default_context: bool  # Nothing that vrammon can see sets num_ctx, so the one in `options` is a guess.
    at: float


class Runners:
    def __init__(self) -> None:
        self.loaded: list[tuple[Entry, Known]] = []
        self.default_context: int | None = None  # What a request without num_ctx was seen to get.
        self._expected: dict[str, list[Expected]] = {}

    def follow(self, entries: list[Entry], date: str) -> None:
        """Takes in a list, and the Date header of its reply."""
        earlier = {entry.name: known for entry, known in self.loaded}
        self.loaded = [(entry, earlier.get(entry.name) or Known()) for entry in entries]
        for entry, known in self.loaded:
            shape = entry.digest, entry.size, entry.size_vram, entry.context_length
            if shape != known.shape:
                known.shape = shape
                known.loads += 1
                known.requested = {}
                self._match_load(entry, known)
            elif entry.expires_at != known.expires_at and entry.size == entry.size_vram:
                # A reload for an option such as num_thread shows only as a use.
                self._match_context(entry, known)
            if entry.expires_at != known.expires_at:
                known.expires_at = entry.expires_at
                known.deadline = _deadline(entry.expires_at, date)

    def expect(self, load: Load, *, has_default_context: bool) -> None:
        """Notes a request that was examined. One that seems to need no reload counts too, as that may be wrong."""
        expected = Expected(options.from_text(load.options), has_default_context, time.monotonic())
        others = [each for each in self._pending(load.model) if each.options != expected.options]
        self._expected[load.model] = [*others[-MOST_EXPECTED:], expected]

    def _pending(self, name: str) -> list[Expected]:
        return [each for each in self._expected.get(name, ()) if time.monotonic() - each.at < EXPECTATION_S]

    def _match_load(self, entry: Entry, known: Known) -> None:
        if self._match_context(entry, known):
            return
        # No request asked for this context, so it is the server's default, which was guessed wrongly.
        guess = next((each for each in self._pending(entry.name) if each.has_default_context), None)
        if guess:
            self.default_context = entry.context_length
            self._fulfil(entry, known, guess)

    def _match_context(self, entry: Entry, known: Known) -> bool:
        """Takes the runner for that of the earliest request with its context, and returns whether there is one."""
        for expected in self._pending(entry.name):
            if entry.context_length in (None, expected.options["num_ctx"]):
                self._fulfil(entry, known, expected)
                return True
        return False

    def _fulfil(self, entry: Entry, known: Known, expected: Expected) -> None:
        known.requested = expected.options
        self._expected[entry.name].remove(expected)


def unix_time(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment and moment.year > 1 else None


def _deadline(expires_at: datetime | None, date: str) -> float:
    """Converts a time on the server's clock, which may not be this one, to the monotonic clock."""
    from email.utils import parsedate_to_datetime

    expires = unix_time(expires_at)
    if expires is None:
        return math.inf
    try:
        # The header has whole seconds.
        now = parsedate_to_datetime(date).timestamp() + 1
    except ValueError:
        now = time.time()
    return time.monotonic() + expires - now
