"""Where the configuration, the state and the socket are when nobody says."""

import os
from collections.abc import Callable
from pathlib import Path

from vrammon.settings.schema import Settings

CONFIG_NAME, SOCKET_NAME = "vrammon.yaml", "control.sock"


def system(path: str) -> Path:
    """The variable is for the tests, which must not reach this machine's daemon."""
    return Path(os.environ.get("VRAMMON_TEST_SYSTEM", "/"), path)


def system_config() -> Path:
    return system("etc/vrammon") / CONFIG_NAME


def system_state() -> Path:
    return system("var/lib/vrammon")


def system_socket() -> Path:
    return system("run/vrammon") / SOCKET_NAME


def named_config(given: str | None) -> Path | None:
    named = given or os.environ.get("VRAMMON_CONFIG")
    return Path(named) if named else None


def config_file(given: str | None) -> Path | None:
    usual = (path for path in (user_config(), system_config()) if os.path.lexists(path))
    return named_config(given) or next(usual, None)


def user_config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def user_config() -> Path:
    return user_config_home() / "vrammon" / CONFIG_NAME


def load_settings(given: str | None, remark: Callable[[str], None] | None = None) -> Settings:
    """With `remark`, a service's file that is not for this user to read gives the defaults."""
    path = config_file(given)
    if remark and path and not named_config(given) and path == system_config() and not os.access(path, os.R_OK):
        remark(f"{path} is open only to the vrammon group, so the defaults apply here.")
        return Settings()
    return Settings.load(path) if path else Settings()


def user_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "vrammon"


def user_socket() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return (Path(runtime) / "vrammon" if runtime else user_state()) / SOCKET_NAME


def daemon_state(settings: Settings) -> Path:
    return settings.state_dir or _from_systemd("STATE_DIRECTORY") or user_state()


def daemon_socket(settings: Settings) -> Path:
    runtime = _from_systemd("RUNTIME_DIRECTORY")
    return settings.control_socket or (runtime / SOCKET_NAME if runtime else user_socket())


def sockets_to_try(settings: Settings) -> tuple[Path, ...]:
    return (settings.control_socket,) if settings.control_socket else (system_socket(), user_socket())


def _from_systemd(variable: str) -> Path | None:
    folders = os.environ.get(variable)
    return Path(folders.split(":")[0]) if folders else None
