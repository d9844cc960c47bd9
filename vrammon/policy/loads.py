"""Tells a model's load from other growth, where its server's list does not.

Rule 4 forgives what a load takes, so a load that goes unnoticed gets the model evicted for its own memory.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import structs

from vrammon.policy.ownership import Ownership
from vrammon.policy.watch import Watch
from vrammon.values.hardware import Process
from vrammon.values.models import Listed, Traits

LOADING_S = 300.0  # a load that takes longer no longer shields the others


class Runners:
    """Ollama's runner holds memory before its model is listed."""

    def __init__(self) -> None:
        self._appeared: dict[str, dict[int, float]] = {}  # by server and pid

    def see(self, ownership: Ownership, earlier: Sequence[Process], now: float) -> None:
        known, before = {process.pid for process in earlier}, self._appeared
        self._appeared = {
            server: {
                process.pid: times.get(process.pid, now)
                for process in served
                if process.pid in times or process.pid not in known
            }
            for server, served in ownership.served.items()
            for times in [before.get(server, {})]
        }

    def load_finished(self, server: str) -> None:
        self._appeared.pop(server, None)

    def is_loading(self, server: Traits, models: Sequence[Listed], ownership: Ownership, gpu: str, now: float) -> bool:
        served, times = ownership.served.get(server.name, []), self._appeared.get(server.name)
        if not server.hides_loading or not times or len(served) <= sum(model.device == "gpu" for model in models):
            return False
        return any(gpu in each.held and now - times[each.pid] < LOADING_S for each in served if each.pid in times)


class EarlyListings:
    """A `command` server's test may be true before it has taken any memory. It is loading until it has."""

    def __init__(self) -> None:
        self._since: dict[str, float | None] = {}  # for a server that is absent (None) or loading

    def correct(
        self, server: Traits, models: Sequence[Listed], watches: Mapping[str, Watch], now: float
    ) -> Sequence[Listed]:
        if server.lists_early and not models:
            self._since[server.name] = None
        if not models or server.name not in self._since:
            return models
        since = self._since[server.name] = self._since[server.name] or now
        its_gpus = (watch for gpu, watch in watches.items() if gpu in (server.gpus or watches))
        if now - since < LOADING_S and not any(watch.notebook.has_filled(watch.gpu) for watch in its_gpus):
            return [structs.replace(model, loading=True, loads=0) for model in models]
        del self._since[server.name]
        return models

    def forget(self, server: str) -> None:
        self._since.pop(server, None)


class Silences:
    """A server that does not answer still holds its models, until their memory is seen to come back."""

    def __init__(self) -> None:
        self._last_answers: dict[str, tuple[float, Collection[str]]] = {}  # when, and the GPUs of its models
        self._silent: set[str] = set()

    def answered(self, server: str, gpus: Collection[str], now: float) -> None:
        self._last_answers[server] = now, gpus
        self._silent.discard(server)

    def fell_silent(self, server: str) -> None:
        if server in self._last_answers:
            self._silent.add(server)

    def forget(self, server: str) -> None:
        self._last_answers.pop(server, None)
        self._silent.discard(server)

    def hold_models_on(self, gpu: str) -> bool:
        return any(gpu in self._last_answers[server][1] for server in self._silent)

    def ended(self, watches: Mapping[str, Watch]) -> list[str]:
        """The silent servers that have let go. What they list next is a new load."""
        return [
            server
            for server in self._silent
            for answered_at, gpus in [self._last_answers[server]]
            if any(watches[gpu].notebook.risen_at > answered_at for gpu in gpus if gpu in watches)
        ]
