"""Resolves the names that llama-swap accepts to the model that will run, in the order that it does itself."""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec import Struct, field

from vrammon.servers.http_adapter import Name
from vrammon.values.models import Load


class Meta(Struct):
    llamaswap: dict[str, Any] = {}  # The user's own metadata is mixed in, so any key may have any shape.


class Offered(Struct):
    """An entry of /v1/models."""

    id: Name
    meta: Meta = field(default_factory=Meta)


class Configured(Struct):
    """An entry of the event stream's `modelStatus`, which also has the unlisted models."""

    id: Name
    aliases: list[str] | None = None
    peer: str = field(name="peerID", default="")


class Selector(Struct):
    targets: list[str]
    prefers_running: bool


class Names:
    def __init__(self, offered: Iterable[Offered]) -> None:
        self.aliases: dict[str, list[str]] = {}  # Every local model is a key.
        self.profile_pins: dict[str, str] = {}
        self._peer_models: set[str] = set()
        self._selectors: dict[str, Selector] = {}
        for entry in offered:
            self._add_offered(entry.id, entry.meta.llamaswap)

    def add_configured(self, models: Iterable[Configured]) -> None:
        for model in models:
            if model.peer:
                self._add_peer_model(model.id, model.peer)
            else:
                self.aliases[model.id] = model.aliases or []

    def load_for(self, name: str, running: Collection[str]) -> Load | None:
        """Returns what a request for this name would load, or None if the name is not known."""
        name = self.profile_pins.get(name, name)
        if selector := self._selectors.get(name):
            name = self._target_of(selector, running)
        if model := self._local_model(name):
            return Load(model, aliases=tuple(self.aliases[model]))
        if name in self._peer_models:
            return Load(name, device="remote")
        return None

    def name_in(self, path: str) -> str | None:
        """Returns the known name with which a path under /upstream/ begins."""
        aliases = [alias for each in self.aliases.values() for alias in each]
        return name_at_start(path, [*self.aliases, *aliases, *self._peer_models, *self.profile_pins])

    def _add_offered(self, name: str, marks: dict[str, Any]) -> None:
        # Older versions mark no type, and list an alias as if it were a model. Their event stream tells them apart.
        match marks.get("type"):
            case "model":
                self.aliases[name] = _texts(marks.get("aliases"))
            case "peer":
                self._add_peer_model(name, str(marks.get("peerID")))
            case "selector" if targets := _texts(marks.get("targets")):
                self._selectors[name] = Selector(targets, prefers_running=marks.get("strategy") != "pin")

    def _add_peer_model(self, name: str, peer: str) -> None:
        """A peer's model answers both to PEER/MODEL and to MODEL."""
        short_name = name.removeprefix(f"{peer}/")
        self._peer_models.update((short_name, f"{peer}/{short_name}"))

    def _local_model(self, name: str) -> str | None:
        if name in self.aliases:
            return name
        return next((model for model, aliases in self.aliases.items() if name in aliases), None)

    def _target_of(self, selector: Selector, running: Collection[str]) -> str:
        if selector.prefers_running:
            for target in selector.targets:
                if self._local_model(target) in running:
                    return target
        return selector.targets[0]


def name_at_start(path: str, names: Iterable[str]) -> str | None:
    """Returns the longest of the names with which the path begins. A name may have slashes of its own."""
    return max((name for name in names if f"{path}/".startswith(f"{name}/")), key=len, default=None)


def _texts(value: object) -> list[str]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, str)]
