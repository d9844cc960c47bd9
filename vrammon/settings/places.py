"""Where the configuration, the state and the socket are when nobody says."""

import os
from pathlib import Path

from vrammon.settings.schema import Settings

SYSTEM_CONFIG = Path("/etc/vrammon/vrammon.yaml")
SYSTEM_STATE = Path("/var/lib/vrammon")
SYSTEM_SOCKET = Path("/run/vrammon/control.sock")


def config_file(given: str | None) -> Path | None:
    named = given or os.environ.get("VRAMMON_CONFIG")
    if named:
        return Path(named)
    return SYSTEM_CONFIG if os.path.lexists(SYSTEM_CONFIG) else None


def user_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "vrammon"


def user_socket() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return (Path(runtime) / "vrammon" if runtime else user_state()) / SYSTEM_SOCKET.name


def daemon_state(settings: Settings) -> Path:
    return settings.state_dir or _from_systemd("STATE_DIRECTORY") or user_state()


def daemon_socket(settings: Settings) -> Path:
    runtime = _from_systemd("RUNTIME_DIRECTORY")
    return settings.control_socket or (runtime / SYSTEM_SOCKET.name if runtime else user_socket())


def sockets_to_try(settings: Settings) -> tuple[Path, ...]:
    return (settings.control_socket,) if settings.control_socket else (SYSTEM_SOCKET, user_socket())


def _from_systemd(variable: str) -> Path | None:
    folders = os.environ.get(variable)
    return Path(folders.split(":")[0]) if folders else None
