"""The files that let the system's daemon start and stop exactly its configured units and containers."""

import json
from collections.abc import Collection, Mapping

from vrammon.servers.service.containers import arguments_for
from vrammon.servers.service.names import DAEMON_USER, HELPER_PREFIX, VERBS, Verb, helper_output, helper_unit

ACTION = "org.freedesktop.systemd1.manage-units"
# The paths are relative to the root. The Makefile and the Debian package remove the same files.
RULE_FILE = "etc/polkit-1/rules.d/50-vrammon-services.rules"
UNIT_FOLDER = "etc/systemd/system"
HELPER_PATTERN = f"{HELPER_PREFIX}*.service"

RULE = """\
// Written by `vrammon setup`, which rewrites it from vrammon's configuration.
polkit.addRule(function (action, subject) {{
    var allowed = [
{allowed}
    ];
    var asked = action.lookup("verb") + " " + action.lookup("unit");
    // A transient unit runs any command, and could take the name of a unit that has been deleted.
    var isTransient = /transient/.test(action.lookup("polkit.message"));
    if (subject.user == "{user}" && action.id == "{action}" &&
            allowed.indexOf(asked) >= 0 && !isTransient) {{
        return polkit.Result.YES;
    }}
}});
"""

# Podman leaves the container's monitor in the calling unit if it sees INVOCATION_ID, or if it manages cgroups itself.
HELPER = """\
# Written by `vrammon setup`, which rewrites it from vrammon's configuration.
[Unit]
Description=vrammon: {verb} the container {container}
StartLimitIntervalSec=0
CollectMode=inactive-or-failed

[Service]
Type=oneshot
ExecStart={command}
TimeoutStartSec=5min
StandardOutput=truncate:{output}
StandardError=inherit
UnsetEnvironment=INVOCATION_ID
KillMode=process
"""


def allowed_orders(units: Collection[str], containers: Collection[str]) -> list[tuple[str, str]]:
    """Returns each verb and unit that the daemon needs to be allowed."""
    orders = [(verb, unit) for unit in sorted(units) for verb in ("start", "stop")]
    orders += [("start", helper_unit(verb, container)) for container in sorted(containers) for verb in VERBS]
    return orders


def permission_files(units: Collection[str], runtimes: Mapping[str, str]) -> dict[str, str]:
    """Returns each file's text by its path. `runtimes` has, for each container, the path of docker or podman."""
    orders = allowed_orders(units, runtimes)
    if not orders:
        return {}
    files = {
        f"{UNIT_FOLDER}/{helper_unit(verb, container)}": _helper(verb, container, program)
        for container, program in sorted(runtimes.items())
        for verb in VERBS
    }
    allowed = ",\n".join(f"        {json.dumps(f'{verb} {unit}')}" for verb, unit in orders)
    return files | {RULE_FILE: RULE.format(allowed=allowed, user=DAEMON_USER, action=ACTION)}


def _helper(verb: Verb, container: str, program: str) -> str:
    # JSON's quotes are also systemd's. No argument has a $ or a %, which systemd would expand.
    words = [program.replace("%", "%%"), *arguments_for(verb, container)]
    command = " ".join(json.dumps(word, ensure_ascii=False) if " " in word else word for word in words)
    return HELPER.format(verb=verb, container=container, command=command, output=helper_output(verb, container))
