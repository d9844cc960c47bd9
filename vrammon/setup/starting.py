"""How the configuration comes into force: by a new daemon, by one that runs already, or by hand."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import AskReload
from vrammon.machine.files import Files
from vrammon.settings import Settings, places
from vrammon.setup import units
from vrammon.setup.running import running_daemon
from vrammon.setup.units import Service, ServiceError

INSTALL = "In a clone, `sudo make install` puts it where the daemon can run it. Or run `vrammon setup` as a user."
LOOK = "`vrammon status` shows what it sees, and `vrammon doctor` what is still wrong."


class Start(NamedTuple):
    plan: Sequence[str]  # said before the question
    result: Sequence[str]  # said afterwards
    before_writing: Callable[[], None] = lambda: None
    after_writing: Callable[[], None] = lambda: None
    is_systems_service: bool = False  # The file is that service's, so its services need a permission.


def start_for(files: Files, settings: Settings, path: Path, *, is_named: bool) -> Start:
    """Changes nothing. Raises ServiceError if `setup` must not go on, as do the steps of what it returns."""
    arguments = [*["--config", str(path)] * is_named, *["--root", files.root] * (files.root != "/")]
    service = Service(arguments)
    if running := running_daemon(files, settings):
        if str(path) in running.configs:
            plan, result = "The daemon that is running will reload it.", "The running daemon has reloaded it."
            is_systems = service.is_system and (path == places.system_config() or service.is_installed())
            reload = partial(_reload, files, settings)
            return Start(
                [plan], [result, LOOK], after_writing=reload, is_systems_service=is_systems and service.is_possible()
            )
        if is_named:
            return Start(
                [], [f"No daemon was started for this file, because another is running already, and {running.why}."]
            )
        raise ServiceError(
            f"a daemon is running already, and {running.why}.\n"
            "Stop it, or run `vrammon setup` as whoever started it: with sudo, for the system's daemon."
        )
    obstacle = _obstacle(path, files.root) if service.is_system else None
    if not service.is_possible():
        command = shlex.join([*units.program(), "run", *arguments])
        remarks = [f"It could not be the system's daemon, because {obstacle}.", INSTALL] * bool(obstacle)
        return Start([], ["There is no systemd here to run it. Start it with:", f"  {command}", *remarks])
    if obstacle:
        raise ServiceError(f"{obstacle}.\n{INSTALL}")
    return _with(service)


def _with(service: Service) -> Start:
    plan = [f"The daemon's systemd unit will be installed as {service.path}."] * bool(service.unit_to_write())
    plan.append("The daemon will be enabled and started.")
    if not service.is_system:
        notes = ["It stops when you log out, unless you run `loginctl enable-linger` once."]
    elif service.member:
        plan.append(f"It runs as the user vrammon, whose group {service.member} will join.")
        notes = [f"Only the vrammon group may unload and make room; {service.member} may from the next login."]
    else:
        plan.append("It runs as the user vrammon.")
        notes = ["Only the vrammon group may unload and make room; `sudo usermod -aG vrammon USER` adds a user."]
    return Start(plan, ["vrammon is running.", *notes, LOOK], service.add_user, service.start, service.is_system)


def _obstacle(config: Path, root: str) -> str | None:
    needed = (path for path in (config, Path(root)) if path != places.system_config())
    hidden = next(filter(units.is_hidden_from_the_service, needed), None)
    return units.why_root_may_not_run_it() or (f"the daemon cannot see {hidden}" if hidden else None)


def _reload(files: Files, settings: Settings) -> None:
    try:
        done = ask_daemon(settings, AskReload(files.root))
    except DaemonError as error:
        raise ServiceError(str(error)) from None
    if done is None or done.answer.refusal:
        raise ServiceError(f"the daemon refused it: {done.answer.refusal[0]}" if done else "the daemon has stopped")
