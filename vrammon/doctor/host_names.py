"""Finds an Ollama that will refuse the clients who reach its gate by a host name."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from vrammon.doctor.examination import Examination
from vrammon.doctor.finding import Finding
from vrammon.plumbing.errors import CallError
from vrammon.plumbing.http import Client
from vrammon.values.addresses import DOCKERS_BRIDGE, is_loopback

STRANGE_HOST = "vrammon.invalid"  # It is only a header's value, and is never looked up.
PATIENCE_S = 3.0  # The same as for a list of models.


def refused_host_names(exam: Examination) -> Iterator[Finding]:
    """Asks the server, because one in a container takes any name although its `url` is on loopback."""
    for server in exam.settings.servers:
        # Containers call the bridge `host.docker.internal`, and Ollama accepts that name.
        has_remote_clients = any(not is_loopback(host) and host != DOCKERS_BRIDGE for host, _ in server.gates)
        is_suspect = exam.is_live and server.kind == "ollama" and has_remote_clients and not server.hosts
        if is_suspect and asyncio.run(_refuses_names(server.url)):
            yield Finding(
                f"server {server.name}",
                "It listens on loopback, so it gives an empty 403 to a client that calls its gate by a host name.",
                "List the names that clients use in its entry, as in `hosts: [gpubox.lan]`.",
            )


async def _refuses_names(url: str) -> bool:
    client = Client()
    try:
        with suppress(CallError):
            reply = await client.request("GET", f"{url}/api/version", PATIENCE_S, headers={"Host": STRANGE_HOST})
            return reply.status == 403 and not reply.body
    finally:
        await client.close()
    return False
