"""Findings about the permission with which the system's daemon starts and stops its services."""

import os
import pwd
import subprocess
from collections.abc import Iterator

from vrammon.discovery.permission import INSTALL_POLKIT, has_polkit, needed_permission
from vrammon.doctor.examination import Examination
from vrammon.doctor.finding import Finding
from vrammon.servers.service.names import DAEMON_USER
from vrammon.servers.service.permission import ACTION
from vrammon.settings import Settings, places

SUBJECT = "permission"
RUN_SETUP = "Run `sudo vrammon setup`, which shows and installs the permission."
PATIENCE_S = 30.0  # polkit may have to be started first.
UNLISTED_UNIT = "vrammon-unlisted.service"  # No rule has a reason to name this.
AUTHORISED, NOT_AUTHORISED, NEEDS_PASSWORD = 0, 1, 2  # These are pkcheck's exit statuses.


def permission(exam: Examination) -> Iterator[Finding]:
    """Only root can read polkit's rules, or ask it about another user."""
    if not exam.is_live or os.geteuid() != 0 or not _is_for_the_service(exam.settings):
        return
    needed = needed_permission(exam.settings)
    if needed.to_write or needed.to_remove:
        problem = "What the user vrammon may start and stop does not match the services in the configuration."
        yield Finding(SUBJECT, problem, RUN_SETUP)
    if not needed.orders:
        return
    if not has_polkit():
        yield Finding(SUBJECT, "Without polkit, vrammon cannot start or stop a service.", INSTALL_POLKIT)
        return
    refused = [order for order in needed.orders if _ask_polkit(*order) in (NOT_AUTHORISED, NEEDS_PASSWORD)]
    if refused and not needed.to_write:
        verb, unit = refused[0]
        remedy = "Look for an earlier rule in /etc/polkit-1/rules.d that refuses it, and at `journalctl -u polkit`."
        yield Finding(SUBJECT, f"polkit does not let the user vrammon {verb} {unit}.", remedy)
    if _ask_polkit("start", UNLISTED_UNIT) == AUTHORISED:
        remedy = "Find the rule in /etc/polkit-1/rules.d that allows this, and make it test the unit and the verb."
        yield Finding(SUBJECT, "polkit lets the user vrammon start any unit, which is as good as root.", remedy)


def _is_for_the_service(settings: Settings) -> bool:
    """Whether the system's daemon is installed, and these are its servers."""
    try:
        pwd.getpwnam(DAEMON_USER)
        return Settings.load(places.system_config()).servers == settings.servers
    except (KeyError, ValueError):
        return False


def _ask_polkit(verb: str, unit: str) -> int | None:
    """Returns pkcheck's verdict on a process of the daemon's user, or None if there is none. No unit is touched."""
    try:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=DAEMON_USER) as subject:
            details = ["--detail", "verb", verb, "--detail", "unit", unit]
            argv = ["pkcheck", "--action-id", ACTION, "--process", str(subject.pid), *details]
            return subprocess.run(argv, capture_output=True, timeout=PATIENCE_S).returncode
    except (OSError, subprocess.TimeoutExpired):
        return None
