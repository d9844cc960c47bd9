"""Checks the names of units and containers, and derives the names of the one-shot units that stand for a container.

A name that passes is safe as an argument, in a unit file and in a polkit rule: it is no option, pattern or path.
"""

import os
import pwd
import re
from contextlib import suppress
from typing import Literal

Verb = Literal["start", "stop", "inspect"]
VERBS: tuple[Verb, ...] = ("start", "stop", "inspect")

DAEMON_USER = "vrammon"
HELPER_PREFIX = "vrammon-container-"
MAX_NAME_LENGTH = 200  # systemd allows 255 characters, of which a helper unit's name needs 34 for itself.
UNIT = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.:@-]|\\x[0-9a-f]{2})*")
CONTAINER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # Docker and Podman both have this rule.
OTHER_UNIT_TYPES = ("target", "socket", "scope", "slice", "timer", "path", "mount", "automount", "swap", "device")


def unit_name(text: str) -> str:
    """Returns the full name of one service unit. Raises ValueError for anything else."""
    name = text.strip()
    if len(name) > MAX_NAME_LENGTH or not UNIT.fullmatch(name):
        raise ValueError("must be the exact name of one unit, such as whisper.service")
    stem = name.removesuffix(".service")
    if "." in name and name.rpartition(".")[2] in OTHER_UNIT_TYPES:
        raise ValueError(f"{name} is not a service; name the .service unit that the server runs in")
    if stem.endswith("@"):
        raise ValueError(f"{name} is a template; name one instance, such as {stem}small.service")
    if stem == "vrammon" or stem.startswith(("user@", HELPER_PREFIX)):
        raise ValueError(f"{name} may not be stopped by vrammon; name the server's own unit")
    return f"{stem}.service"


def container_name(text: str) -> str:
    """Returns the name of one container. Raises ValueError for anything else."""
    name = text.strip().removeprefix("/")  # `docker inspect` shows a slash before it.
    if len(name) > MAX_NAME_LENGTH or not CONTAINER.fullmatch(name):
        raise ValueError("must be the exact name of one container, as `docker ps` or `podman ps` shows it under NAMES")
    return name


def helper_unit(verb: Verb, container: str) -> str:
    """Returns the root-owned one-shot unit through which the system's daemon does this to a container."""
    return f"{HELPER_PREFIX}{verb}-{container}.service"


def helper_output(verb: Verb, container: str) -> str:
    """Returns the file in which a helper unit leaves what its command printed."""
    return f"/run/{HELPER_PREFIX}{verb}-{container}"


def is_daemon_user() -> bool:
    """Whether this process runs as the user of the system's daemon."""
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name == DAEMON_USER
    return False
