"""Runs a service as a systemd unit, of the system or of this user."""

import os
import re
from contextlib import suppress
from typing import Literal

from vrammon.plumbing import children
from vrammon.plumbing.errors import CallError
from vrammon.servers.service.manager import STOP_TIMEOUT_S, Manager, NotPermitted, RunState, query
from vrammon.servers.service.names import is_daemon_user

PROPERTIES = "Id,LoadState,ActiveState,SubState,Result,ExecMainStatus,MainPID,InvocationID,Transient"
# systemd's words when polkit says no, when it would ask for a password, and when it is not installed.
REFUSAL = re.compile(r"access denied|authentication required|permission denied|PolicyKit1", re.IGNORECASE)
TRANSIENT = "its unit is transient, so a stop would delete it; give it a unit file"


class Unit(Manager):
    def __init__(self, name: str, url: str) -> None:
        super().__init__(url)
        self.name = name
        self.is_users_own = False  # This is known after `ask`.

    async def ask(self) -> RunState:
        shown = await self._find()
        if shown["LoadState"] == "not-found":
            raise CallError(f"systemd has no unit {self.name}; `systemctl list-unit-files` shows the names")
        if shown["LoadState"] != "loaded":
            raise CallError(f"{self.name} is not usable ({shown['LoadState']}); see `{self._command('status')}`")
        if shown["Id"] != self.name:  # polkit is told only the unit's own name.
            raise CallError(f"{self.name} is an alias; write `unit: {shown['Id']}`")
        # A unit that waits to be restarted counts as activating, but has no process.
        if shown["ActiveState"] in ("inactive", "failed") or shown["SubState"].startswith("auto-restart"):
            ending = f"{shown['Result']}, status {shown['ExecMainStatus']}"
            return RunState(False, failure=f"{self.name} ended ({ending}); {self._where_its_log_is}")
        obstacle = TRANSIENT if shown["Transient"] == "yes" else None
        return RunState(True, shown["InvocationID"], int(shown["MainPID"] or 0) or None, obstacle=obstacle)

    async def still_holds(self, state: RunState) -> bool:
        # For its journal, systemd keeps a link from each active unit to the ID of its run (unit_export_state_files).
        runtime_folder = os.environ.get("XDG_RUNTIME_DIR", "") if self.is_users_own else "/run"
        links = f"{runtime_folder}/systemd/units"
        with suppress(OSError):
            return os.readlink(f"{links}/invocation:{self.name}") == state.run
        if state.is_running:
            return False
        # The port is the second choice, because a connection starts a unit that has a socket unit.
        return os.path.isdir(links) or await self.port_is_closed()

    async def start(self, timeout_s: float) -> None:
        await self._order("start", timeout_s)

    async def stop(self) -> None:
        await self._order("stop", STOP_TIMEOUT_S)

    async def _order(self, verb: Literal["start", "stop"], timeout_s: float) -> None:
        finished = await systemctl(verb, self.name, timeout_s, is_users_own=self.is_users_own)
        if finished.status:
            raise CallError(f"`{self._command(verb)}` failed: {first_line(finished.output)}; {self._where_its_log_is}")

    async def _find(self) -> dict[str, str]:
        """Returns the unit's properties. A user's own unit comes before the system's of the same name."""
        if os.geteuid() != 0 and not is_daemon_user():
            with suppress(CallError):  # This user may have no systemd of their own.
                shown = await _show(self.name, "--user")
                if shown["LoadState"] != "not-found":
                    self.is_users_own = True
                    return shown
        self.is_users_own = False
        return await _show(self.name)

    @property
    def _where_its_log_is(self) -> str:
        return f"see `journalctl{' --user' * self.is_users_own} -u {self.name}`"

    def _command(self, verb: str) -> str:
        return f"systemctl{' --user' * self.is_users_own} {verb} {self.name}"


async def systemctl(
    verb: Literal["start", "stop"], unit: str, timeout_s: float, *, is_users_own: bool = False
) -> children.Finished:
    """Has systemd start or stop a unit. Raises NotPermitted if polkit refuses that."""
    scope = ["--user"] if is_users_own else []
    argv = ["systemctl", *scope, "--no-ask-password", verb, "--", unit]
    finished = await children.run(argv, timeout_s, spare_offspring=True)
    if finished.status and REFUSAL.search(finished.output):
        remedy = "run vrammon as the system's daemon, or allow this user that unit in polkit"
        if is_daemon_user():
            remedy = "`sudo vrammon setup` installs the permission, which needs polkit"
        raise NotPermitted(f"vrammon is not permitted to {verb} {unit}; {remedy}")
    return finished


def first_line(output: str) -> str:
    """Returns systemctl's complaint, without the lines of advice that follow it."""
    return output.strip().partition("\n")[0].rstrip(".")[:200]


async def _show(unit: str, *scope: str) -> dict[str, str]:
    finished = await query(["systemctl", *scope, "show", f"--property={PROPERTIES}", "--", unit])
    shown = dict(re.findall(r"^(\w+)=(.*)$", finished.output, re.MULTILINE))
    if finished.status or "LoadState" not in shown:
        raise CallError(f"systemd cannot be asked ({first_line(finished.output)}); without it, use `kind: command`")
    return dict.fromkeys(PROPERTIES.split(","), "") | shown
