"""Runs a service as a Docker or Podman container.

Docker's socket is as good as root, so the system's daemon never runs either program. It starts root-owned one-shot
units instead, each of which runs one fixed command on one container. `vrammon setup` writes those.
"""

import os
import re
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from vrammon.plumbing import children
from vrammon.plumbing.errors import CallError
from vrammon.servers.service.manager import ASK_TIMEOUT_S, STOP_TIMEOUT_S, Manager, RunState, query
from vrammon.servers.service.names import Verb, helper_output, helper_unit, is_daemon_user
from vrammon.servers.service.units import first_line, systemctl

PROGRAMS = ("docker", "podman")
# These choose the engine or its storage, as for rootless Docker.
RUNTIME_VARIABLES = (
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG"),
    *("CONTAINER_HOST", "CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "XDG_CONFIG_HOME", "XDG_DATA_HOME"),
)
# Only these fields are asked for, because a container's environment holds secrets.
STATE_FORMAT = "state {{.Name}} {{.State.Status}} {{.State.Pid}} {{.State.ExitCode}} {{.HostConfig.AutoRemove}}"
STATE = re.compile(r"^state /?(\S+) (\w+) ([0-9]{1,10}) (-?[0-9]{1,10}) (true|false)$", re.MULTILINE)
HOLDS_MEMORY = ("running", "paused", "stopping")
MADE_WITH_RM = (
    "its container was made with --rm, so a stop would delete it; "
    "make it again without --rm or, if a systemd unit makes it, name that in `unit`"
)


def arguments_for(verb: Verb, container: str) -> list[str]:
    """Returns what follows `docker` or `podman`."""
    if verb == "inspect":
        return ["container", "inspect", "--format", STATE_FORMAT, "--", container]
    return [verb, "--", container]


def runtime_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in RUNTIME_VARIABLES if name in os.environ}


class Runtime(ABC):
    """A way to run commands on a container."""

    name: str

    @abstractmethod
    async def run(self, verb: Verb, container: str, timeout_s: float) -> children.Finished: ...


class Program(Runtime):
    """Runs `docker` or `podman` as this user."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def run(self, verb: Verb, container: str, timeout_s: float) -> children.Finished:
        argv = [self.name, *arguments_for(verb, container)]
        if verb == "inspect":
            return await query(argv, runtime_variables())
        return await children.run(argv, timeout_s, variables=runtime_variables(), spare_offspring=True)


class HelperUnits(Runtime):
    """Has systemd run the command as root."""

    name = "its runtime"

    async def run(self, verb: Verb, container: str, timeout_s: float) -> children.Finished:
        unit = helper_unit(verb, container)
        finished = await systemctl("start", unit, timeout_s)
        if finished.status and "Job for" not in finished.output:  # The unit has not run, so its file is an old one.
            raise CallError(f"{first_line(finished.output)}; `sudo vrammon setup` installs it")
        try:
            output = Path(helper_output(verb, container)).read_text(errors="replace")
        except OSError as error:
            raise CallError(f"{unit} left no answer ({error.strerror}); `sudo vrammon setup` rewrites it") from None
        return children.Finished(finished.status, output or f"see `journalctl -u {unit}`")


class Container(Manager):
    def __init__(self, name: str, url: str) -> None:
        super().__init__(url)
        self.name = name
        self.runtime: Runtime | None = None  # This is the one that had the container at the last `ask`.

    async def ask(self) -> RunState:
        complaints = []
        for runtime in self._runtimes():
            finished = await runtime.run("inspect", self.name, ASK_TIMEOUT_S)
            if found := STATE.search(finished.output):
                self.runtime = runtime
                return self._state_of(*found.groups())
            complaints.append(f"{runtime.name} says: {_last_line(finished.output)}")
        if not complaints:
            raise CallError(f"neither docker nor podman is on the PATH; install the one that has {self.name}")
        raise CallError(
            f"the container {self.name} was not found ({'; '.join(complaints)}); "
            "`docker ps -a` or `podman ps -a` shows the names"
        )

    async def still_holds(self, state: RunState) -> bool:
        if not state.is_running:
            return await self.port_is_closed()
        with suppress(OSError):  # Unlike /proc, this call shows other users' processes even under hidepid.
            return state.pid is not None and os.getpgid(state.pid) >= 0
        return False

    async def start(self, timeout_s: float) -> None:
        await self._order("start", timeout_s)

    async def stop(self) -> None:
        await self._order("stop", STOP_TIMEOUT_S)

    async def _order(self, verb: Verb, timeout_s: float) -> None:
        assert self.runtime, "`ask` finds the runtime"
        finished = await self.runtime.run(verb, self.name, timeout_s)
        if finished.status:
            raise CallError(f"{self.runtime.name} could not {verb} {self.name}: {_last_line(finished.output)}")

    def _runtimes(self) -> list[Runtime]:
        """Returns those that may have the container, with the likeliest first."""
        if is_daemon_user():
            return [HelperUnits()]
        installed = [Program(name) for name in PROGRAMS if shutil.which(name)]
        last_used = self.runtime and self.runtime.name
        return sorted(installed, key=lambda runtime: runtime.name != last_used)

    def _state_of(self, name: str, status: str, pid: str, exit_status: str, removes_itself: str) -> RunState:
        if name != self.name:  # A runtime also takes the start of an ID, which Compose changes at every update.
            raise CallError(f"{self.name} is an ID, not a name; write `container: {name}`")
        obstacle = MADE_WITH_RM if removes_itself == "true" else None
        if status in HOLDS_MEMORY:
            return RunState(True, pid, int(pid) or None, obstacle=obstacle)
        if obstacle:  # Once it was started, it would keep the GPU.
            raise CallError(obstacle)
        log = f"`{self.runtime.name} logs {name}`" if isinstance(self.runtime, Program) else "the container's log"
        return RunState(False, failure=f"{name} ended with status {exit_status}; see {log}")


def _last_line(output: str) -> str:
    """Returns a runtime's complaint, which follows its warnings."""
    lines = [line for line in output.strip().splitlines() if "failed to start containers" not in line]
    return lines[-1][-200:] if lines else "nothing"
