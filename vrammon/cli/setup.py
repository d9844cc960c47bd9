import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vrammon.cli.common import NO, WRONG_CALL, config_option, fail, remark, root_option
from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import AskReload
from vrammon.machine.files import Files
from vrammon.settings import ConfigError, Settings, places
from vrammon.values.text import printable

if TYPE_CHECKING:
    from vrammon.setup.units import Service

INSTALL = "In a clone, `sudo make install` puts it where the service can run it. Or run `vrammon setup` as a user."


@click.command("setup")
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--print", "only_print", is_flag=True, help="Only print the configuration that it would write.")
@click.option("--no-gates", is_flag=True, help="Give the servers no gates.")
@config_option
@root_option
def command(yes: bool, only_print: bool, no_gates: bool, config: str | None, root: str | None) -> None:
    """Find the servers, write the configuration, and start the service."""
    from vrammon.discovery.entries import flow_text
    from vrammon.setup import editing, proposal, units
    from vrammon.setup.running import running_daemon

    files, named = Files(root or "/"), places.named_config(config)
    path = (named or (places.system_config() if os.geteuid() == 0 else places.user_config())).absolute()
    arguments = [*(["--config", str(path)] if named else []), *(["--root", files.root] if root else [])]
    try:
        settings = Settings.load(path) if path.exists() else Settings()
        proposed = proposal.propose(files, settings, path, gates=not no_gates)
    except (ConfigError, OSError) as error:
        fail(WRONG_CALL, *str(error).splitlines())
    if only_print:
        remark(*proposal.findings(proposed, settings))
        click.echo(proposed.text, nl=False)
        return
    _say(*proposal.findings(proposed, settings))

    service, running = units.Service(arguments), running_daemon(files, settings)
    is_its_file = running and not running.problem and (running.config == str(path) or not (running.config or named))
    if running and not is_its_file and not named:
        reason = running.problem or f"it reads {running.config}"
        fail(
            NO,
            f"Nothing was done: a daemon is running already, and {reason}.",
            "For the system's service, run `sudo vrammon setup`.",
        )
    installs = not running and service.is_possible()
    obstacle = _obstacle(path) if service.is_system and not running else None
    if installs and obstacle:
        fail(NO, f"Nothing was done: {obstacle}.", INSTALL)

    if proposed.entries or not path.exists():
        _say(
            f"This goes into {path}:",
            *([f"  - {flow_text(entry)}" for entry in proposed.entries] or ["  (no servers)"]),
        )
    if installs:
        _say(
            f"The service will be installed as {service.path}, and started."
            if service.unit_to_write()
            else "The service will be started."
        )
        _say(*[f"{service.member} will join the {units.GROUP} group."] * bool(service.is_system and service.member))
    if not yes and not _confirmed():
        fail(NO, "Nothing was done. `--yes` goes on without asking.")

    try:
        if installs:
            service.add_user()
        editing.write_privately(path, proposed.text, _group(service))
        if installs:
            service.start()
        elif is_its_file:
            _reload(files, settings)
    except (OSError, units.ServiceError, DaemonError) as error:
        fail(NO, f"It did not finish: {error}", *[f"See `{service.systemctl} status vrammon`."] * installs)
    if installs:
        _say("vrammon is running. `vrammon status` and `vrammon top` show what it sees.", *_afterwards(service))
    elif running:
        _say(
            "The running daemon has reloaded it."
            if is_its_file
            else "Another daemon is running, so none was started for this file."
        )
    else:
        _say(
            "There is no systemd here to run it. Start it with:",
            f"  {shlex.join([*units.program(), 'run', *arguments])}",
        )
        _say(*[f"It could not be the system's service, because {obstacle}. {INSTALL}"] * bool(obstacle))
    _say(*proposal.next_steps(proposed, path, for_the_service=service.is_system))


def _say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def _confirmed() -> bool:
    try:
        return click.confirm("Go on?", default=True)
    except click.Abort:
        return False


def _obstacle(config: Path) -> str | None:
    from vrammon.setup import units

    hidden = config != places.system_config() and units.is_hidden_from_the_service(config)
    return units.why_root_may_not_run_it() or (f"the service cannot see {config}" if hidden else None)


def _group(service: "Service") -> str | None:
    import grp

    from vrammon.setup.units import GROUP

    return GROUP if service.is_system and any(group.gr_name == GROUP for group in grp.getgrall()) else None


def _reload(files: Files, settings: Settings) -> None:
    done = ask_daemon(settings, AskReload(files.root))
    if done is None or done.answer.refusal:
        raise DaemonError(" ".join(done.answer.refusal) if done else "the daemon has stopped")


def _afterwards(service: "Service") -> list[str]:
    if not service.is_system:
        return ["It stops when you log out. To have it run from boot, turn lingering on: `loginctl enable-linger`"]
    joined = (
        f"{service.member} may from the next login" if service.member else "`sudo usermod -aG vrammon USER` lets a user"
    )
    return [f"Only the vrammon group may unload and make room; {joined}."]
