"""GPU memory as it really is, and idle models that give way. What is not listed here is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vrammon.library.monitor import Monitor, sample
    from vrammon.library.reserving import reserve
    from vrammon.settings import Settings
    from vrammon.values.models import Model, Server
    from vrammon.values.reports import Event, Gpu

__all__ = ["Event", "Gpu", "Model", "Monitor", "Server", "Settings", "reserve", "sample"]

_HOMES = {
    "Event": "values.reports",
    "Gpu": "values.reports",
    "Model": "values.models",
    "Monitor": "library.monitor",
    "Server": "values.models",
    "Settings": "settings",
    "reserve": "library.reserving",
    "sample": "library.monitor",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a short command does not pay for the daemon's imports.
    if name not in _HOMES:
        raise AttributeError(f"module 'vrammon' has no attribute {name!r}")
    return getattr(import_module(f"vrammon.{_HOMES[name]}"), name)
