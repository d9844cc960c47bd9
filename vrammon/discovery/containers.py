"""Asks Docker or Podman about the container that a process runs in."""

import asyncio
import shutil
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from vrammon.plumbing.errors import CallError
from vrammon.servers.service.containers import PROGRAMS, runtime_variables
from vrammon.servers.service.manager import query
from vrammon.values.addresses import Address

# Only these fields are asked for, because a container's environment holds secrets.
FORMAT = (
    '{"name": {{json .Name}}, "removes_itself": {{json .HostConfig.AutoRemove}},'
    ' "labels": {{json .Config.Labels}}, "ports": {{json .NetworkSettings.Ports}} }'
)


class Binding(Struct):
    host: str = field(name="HostIp")
    port: int = field(name="HostPort")


class ContainerFacts(Struct):
    name: str
    removes_itself: bool
    labels: dict[str, str] | None
    ports: dict[str, list[Binding] | None] | None  # By the port inside, such as "8880/tcp".

    def __post_init__(self) -> None:
        self.name = self.name.removeprefix("/")

    @property
    def published(self) -> list[Address]:
        """The addresses of this machine that lead to its TCP ports."""
        tcp = (bindings or [] for port, bindings in (self.ports or {}).items() if port.endswith("/tcp"))
        return [(binding.host or "0.0.0.0", binding.port) for bindings in tcp for binding in bindings]

    @property
    def unit(self) -> str | None:
        """The unit that makes it anew at each start, as a Quadlet's does."""
        return (self.labels or {}).get("PODMAN_SYSTEMD_UNIT") if self.removes_itself else None


def describe_container(container_id: str) -> ContainerFacts | None:
    """Returns None if no runtime that this user can reach has it."""
    for program in filter(shutil.which, PROGRAMS):
        with suppress(CallError, msgspec.DecodeError):
            argv = [program, "container", "inspect", "--format", FORMAT, "--", container_id]
            answer = asyncio.run(query(argv, runtime_variables()))
            return msgspec.json.decode(answer.output, type=ContainerFacts, strict=False)
    return None
