"""Compares the permission that the system's daemon needs for its services with the one that is installed."""

import asyncio
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from vrammon.plumbing.errors import CallError
from vrammon.servers.service.containers import Container
from vrammon.servers.service.manager import query
from vrammon.servers.service.permission import HELPER_PATTERN, RULE_FILE, UNIT_FOLDER, allowed_orders, permission_files
from vrammon.servers.service.units import Unit
from vrammon.settings import Settings, places

FIRST_POLKIT_WITH_RULES = 106  # polkit's versions were 0.105, 0.106 and so on up to 0.120, and then 121.
INSTALL_POLKIT = "Install polkit 0.106 or later: on Debian, `apt install polkitd`."


class Permission(NamedTuple):
    orders: list[tuple[str, str]]  # Each is a verb and a unit.
    to_write: dict[Path, str]
    to_remove: list[Path]
    left_out: dict[str, str]  # Why a service gets no permission, by the service's name.


NO_PERMISSION = Permission([], {}, [], {})


def needed_permission(settings: Settings) -> Permission:
    """Works out what has to change. Only root can ask this."""
    units, runtimes, left_out = asyncio.run(_existing_services(settings))
    wanted = {places.system(path): text for path, text in permission_files(units, runtimes).items()}
    rule = places.system(RULE_FILE)
    installed = [*rule.parent.glob(rule.name), *sorted(places.system(UNIT_FOLDER).glob(HELPER_PATTERN))]
    return Permission(
        orders=allowed_orders(units, runtimes),
        to_write={path: text for path, text in wanted.items() if path not in installed or path.read_text() != text},
        to_remove=[path for path in installed if path not in wanted],
        left_out=left_out,
    )


def has_polkit() -> bool:
    """Whether a polkit is installed that reads rules in JavaScript."""
    try:
        answer = asyncio.run(query(["pkaction", "--version"]))
    except CallError:
        return False
    version = re.search(r"version (?:0\.)?([0-9]{1,4})", answer.output)
    return bool(version and int(version[1]) >= FIRST_POLKIT_WITH_RULES)


async def _existing_services(settings: Settings) -> tuple[set[str], dict[str, str], dict[str, str]]:
    """Returns the units, the runtime's path for each container, and why each other service is left out."""
    units = set()
    runtimes = {}
    left_out = {}
    for server in settings.servers:
        if server.kind != "service":
            continue
        manager = Container(server.container, server.url) if server.container else Unit(server.unit or "", server.url)
        try:
            obstacle = (await manager.ask()).obstacle
        except CallError as error:
            left_out[server.name] = str(error)
            continue
        if isinstance(manager, Container):
            # One that was made with --rm is included, so that the daemon can see it and say why it stays.
            assert manager.runtime
            runtimes[manager.name] = shutil.which(manager.runtime.name) or manager.runtime.name
        elif obstacle:
            left_out[server.name] = obstacle
        else:
            units.add(manager.name)
    return units, runtimes, left_out
