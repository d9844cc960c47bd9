"""When each model was last used, and whether it keeps coming back (rules 3 and 7)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from vrammon.settings.entries import ModelRule
from vrammon.values.models import Key, Listed
from vrammon.values.saved import Note

RETURN_WINDOW_S = 600.0
MAX_DOUBLINGS = 16
MAX_REMEMBERED_EVICTIONS = 1000
FIRST_ROUND_S = 4.0  # models found at the start are equally idle, whichever server answers first
ORDER_STEP_S = 1e-6  # uses seen in one listing keep their order


class Pause(NamedTuple):
    until: float
    reason: str
    setting: str | None = None
    for_being_busy: bool = False


@dataclass
class Use:
    """What has been seen of one listed model."""

    listed: Listed
    rule: ModelRule
    last_used: float
    known: bool  # False until a use is seen, for a model that was there before vrammon
    loading_since: float | None = None
    doublings: int = 0
    pause: Pause | None = None
    failures: int = 0


@dataclass
class _Eviction:
    at: float
    doublings: int
    notes: dict[str, Note] = field(default_factory=dict)


class Load(NamedTuple):
    key: Key
    evicted_under: dict[str, Note]  # by GPU, if this is a return


def rule_for(model: Listed, rules: Sequence[ModelRule]) -> ModelRule:
    names = [name.lower() for name in (model.name, *model.aliases)]
    for rule in rules:
        pattern = rule.match.lower()
        if any(name == pattern or fnmatchcase(name, pattern) for name in names):
            return rule
    return ModelRule("*")


class Usage:
    def __init__(self, now: float) -> None:
        self._started = now
        self._servers: dict[str, dict[str, Use]] = {}
        self._evictions: dict[Key, _Eviction] = {}

    def get(self, key: Key) -> Use | None:
        return self._servers.get(key[0], {}).get(key[1])

    def apply(self, rules: Sequence[ModelRule]) -> None:
        for uses in self._servers.values():
            for use in uses.values():
                use.rule = rule_for(use.listed, rules)

    def forget(self, server: str) -> None:
        self._servers.pop(server, None)

    def see(self, server: str, models: Sequence[Listed], rules: Sequence[ModelRule], now: float) -> list[Load]:
        """Returns the loads that have just finished."""
        at_start = server not in self._servers
        before = self._servers.get(server, {})
        uses = self._servers[server] = {}
        newest_first = sorted({model.activity for model in models if model.activity is not None}, reverse=True)
        lag = {activity: place * ORDER_STEP_S for place, activity in enumerate(newest_first)}
        first_seen = self._started if at_start and now - self._started < FIRST_ROUND_S else now
        loads = []
        for model in models:
            key, use = (server, model.name), before.get(model.name)
            moment = first_seen - lag.get(model.activity or 0, 0.0)
            if model.loads > (use.listed.loads if use else 0):
                eviction = self._evictions.pop(key, None)
                loads.append(Load(key, eviction.notes if eviction else {}))
            else:
                eviction = None
            if use is None:
                use = Use(model, rule_for(model, rules), moment, known=not at_start)
                if model.last_used is not None:
                    use.last_used, use.known = min(model.last_used, now), True
            elif model.activity != use.listed.activity or model.loads > use.listed.loads:
                use.last_used, use.known = moment, True
            if model.aliases != use.listed.aliases:
                use.rule = rule_for(model, rules)
            if eviction:
                soon = now - eviction.at <= RETURN_WINDOW_S
                use.doublings = min(eviction.doublings + 1, MAX_DOUBLINGS) if soon else 0
            if model.busy or model.loading:
                use.last_used, use.known = now, True
            elif model.last_used is not None and use.last_used < model.last_used:
                use.last_used = min(model.last_used, now)
            use.loading_since = (use.loading_since or now) if model.loading else None
            use.listed, uses[model.name] = model, use
        return loads

    def evicting(self, key: Key, notes: dict[str, Note], now: float) -> None:
        use = self.get(key)
        self._evictions.pop(key, None)
        self._evictions[key] = _Eviction(now, use.doublings if use else 0, notes)
        if len(self._evictions) > MAX_REMEMBERED_EVICTIONS:
            del self._evictions[next(iter(self._evictions))]

    def not_evicted(self, key: Key) -> None:
        self._evictions.pop(key, None)
