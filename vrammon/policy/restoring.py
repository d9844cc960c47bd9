"""When to bring back a model that does not come back by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vrammon.policy.levels import is_critical
from vrammon.policy.watch import Watch
from vrammon.values.models import Key, Listed
from vrammon.values.saved import Sleeper

NEVER_LEFT_S = 90.0  # a model that is still listed and idle this long after its unload did not go
FIRST_RETRY_S, LAST_RETRY_S = 30.0, 3600.0


@dataclass
class _Sleep:
    sleeper: Sleeper
    asked_at: float
    gone: bool = False
    roomy_since: float | None = None
    not_before: float = 0.0
    retry_s: float = FIRST_RETRY_S


class Sleepers:
    def __init__(self) -> None:
        self._sleeps: dict[Key, _Sleep] = {}

    def all(self) -> tuple[Sleeper, ...]:
        return tuple(sleep.sleeper for sleep in self._sleeps.values())

    def add(self, sleeper: Sleeper, now: float) -> None:
        key = sleeper.server, sleeper.model
        self._sleeps[key] = _Sleep(sleeper, now, gone=key in self._sleeps and self._sleeps[key].gone)

    def see_models(self, server: str, models: Sequence[Listed] | None, now: float) -> None:
        for key, sleep in list(self._sleeps.items()):
            if key[0] != server:
                continue
            if models is None:
                sleep.roomy_since = None
            elif not models:  # these servers hold one model
                sleep.gone = True
            elif sleep.gone or now - sleep.asked_at > NEVER_LEFT_S:
                del self._sleeps[key]
            elif any(model.busy for model in models):
                sleep.asked_at = now

    def see_gpus(self, watches: Mapping[str, Watch], now: float) -> None:
        for sleep in self._sleeps.values():
            if not all(_has_room(watches.get(gpu), size) for gpu, size in sleep.sleeper.bytes.items()):
                sleep.roomy_since = None
            elif sleep.roomy_since is None:
                sleep.roomy_since = now

    def interrupt(self) -> None:
        for sleep in self._sleeps.values():
            sleep.roomy_since = None

    def due(self, restore_after_s: float, now: float) -> list[Sleeper]:
        return [
            sleep.sleeper
            for sleep in self._sleeps.values()
            if sleep.gone
            and sleep.roomy_since is not None
            and now >= max(sleep.roomy_since + restore_after_s, sleep.not_before)
        ]

    def tried(self, sleeper: Sleeper, now: float) -> None:
        """The record goes when the model is listed again. Until then, tries grow rarer."""
        self.interrupt()  # the others may have counted on the same bytes
        if sleep := self._sleeps.get((sleeper.server, sleeper.model)):
            sleep.not_before, sleep.retry_s = now + sleep.retry_s, min(sleep.retry_s * 2, LAST_RETRY_S)


def _has_room(watch: Watch | None, size: int) -> bool:
    if watch is None or watch.gpu.available is None or is_critical(watch.level):
        return False
    return watch.gpu.available + watch.pooled_bytes() >= size
